"""Why a daemon stops serving a client in mid-call. Other ranks see the `repr`, after "it was interrupted by"."""


class ClientGoneError(Exception):
    def __repr__(self) -> str:
        return "the end of its client, which exited or was killed"


class ClientSilentError(ClientGoneError):
    def __init__(self, silence_s: float) -> None:
        super().__init__(f"was silent for {silence_s:g} s (the daemon's liveness_timeout): its host is down or cut off")

    def __repr__(self) -> str:
        return f"the loss of its client, which {self}"


class BadClientError(ClientGoneError):
    def __repr__(self) -> str:
        return f"its client, which broke the protocol of their shared ring: {self}"
