"""Why a daemon cannot serve a client's call. Other ranks see a `repr` from here after "it was interrupted by"."""

from hcomm_proto.errors import HcommError, InvalidArgumentError, ResourceError
from hcomm_proto.resources import check_descriptors, reporting_shortage


def unmapped_error(rank: int | None = None) -> HcommError:
    """The error for shared memory that the daemon does not have. Linux drops a descriptor that it has no room for."""
    try:
        with reporting_shortage(rank, "the daemon" if rank is None else f"the daemon of rank {rank}"):
            check_descriptors()
    except ResourceError as error:
        return error
    return InvalidArgumentError("the daemon could not map the client's shared memory (see `ulimit -n` there)")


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
