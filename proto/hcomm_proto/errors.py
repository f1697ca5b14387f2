"""The exceptions, and their form on the wire."""

from collections.abc import Iterable
from typing import Any, ClassVar, Self

from hcomm_proto.v1 import common_pb2

_LISTED_RUNS_MAX = 16


class HcommError(Exception):
    """Any failure of hcomm. `code` is HCCL's result number, and `ranks` are the ranks at fault, if any are."""

    code: ClassVar[int] = 4

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: tuple[int, ...] = tuple(sorted(set(ranks)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.ranks), self.__dict__

    def __copy__(self) -> Self:
        # A stored error is raised as a copy, so that calls and threads do not grow one shared traceback.
        return type(self)(str(self), self.ranks)


class InvalidArgumentError(HcommError, ValueError):
    """An argument or a setting is wrong."""

    code = 1


class NotSupportedError(HcommError):
    """The request makes sense, but hcomm does not do it."""

    code = 5


class NotFoundError(HcommError):
    """Nothing goes by that name."""

    code = 6


class ClosedError(HcommError):
    """The communicator was destroyed or aborted here, or belongs to the parent of this forked process."""

    code = 7


class ConnectError(HcommError):
    """An address could not be bound or reached."""

    code = 11


class AuthError(HcommError):
    """A secret is missing or wrong."""

    code = 11


class MismatchError(HcommError):
    """Ranks made different calls, or joined with different settings."""

    code = 1


class PeerLostError(HcommError):
    """A rank died, fell silent, aborted, or left while it was still needed."""

    code = 21


class DaemonLostError(HcommError):
    """This client's own daemon is gone."""

    code = 7


class SuspendedError(HcommError):
    """The communicator is suspended."""

    code = 22


class CommTimeoutError(HcommError, TimeoutError):
    """Some ranks did not arrive in time."""

    code = 9


_TYPES = {error_type.__name__: error_type for error_type in HcommError.__subclasses__()}


def error_to_proto(error: HcommError) -> common_pb2.Error:
    return common_pb2.Error(type=type(error).__name__, message=printable(str(error), keep="\n"), ranks=error.ranks)


def error_from_proto(message: common_pb2.Error) -> HcommError:
    return _TYPES.get(message.type, HcommError)(message.message, message.ranks)


def printable(text: str, keep: str = "") -> str:
    """`text` with control characters escaped, so that it cannot forge a log line or drive a terminal."""
    return "".join(char if char.isprintable() or char in keep else repr(char)[1:-1] for char in text)


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0, 2-5"."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    words = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:_LISTED_RUNS_MAX]]
    if len(runs) > _LISTED_RUNS_MAX:
        words.append(f"... ({len(ordered)} in all)")
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(words)}"
