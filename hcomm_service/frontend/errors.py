"""Why a daemon stops serving a client in mid-call. Other ranks see the `repr`, after "it was interrupted by"."""


class ClientGoneError(Exception):
    def __repr__(self) -> str:
        return "the end of its client, which exited or was killed"


class BadClientError(ClientGoneError):
    def __repr__(self) -> str:
        return f"its client, which broke the protocol of their shared ring: {self}"
