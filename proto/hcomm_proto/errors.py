"""The exceptions that hcomm raises, and their form on the wire.

Messages are for people. Code that must tell failures apart uses an error's type, `ranks` and `cause`, never its text.
"""

from collections.abc import Iterable
from enum import Enum
from typing import Any, ClassVar, NamedTuple, Self

from hcomm_proto.v1 import common_pb2

_LISTED_RUNS_MAX = 16
# An error that is read from the wire is passed on, and must fit in gRPC's metadata and in a client's ring.
_CULPRITS_MAX = 8
_HOST_NAME_CHARS_MAX = 255


class Cause(Enum):
    """What went wrong, where an error's type alone does not say enough. It mirrors `Error.Cause` in common.proto."""

    UNSPECIFIED = 0
    # The ranks in the error's `culprits` destroyed the communicator while another rank still needed them.
    PEER_LEFT = 1


class RankIdentity(NamedTuple):
    """A rank and its process. Unlike a bare rank number, it can be checked against any communicator."""

    rank: int
    host_name: str
    pid: int


class HcommError(Exception):
    """The base class of every error that hcomm raises.

    Errors keep their type and attributes when they are pickled or copied, and when they come from a separate daemon.

    Attributes:
        ranks: The ranks at fault, in ascending order. Empty if no particular rank is.
        code: The number that HCCL returns for this kind of failure. Several error types may share one. It is 4 for
            an internal error, which is raised as a plain `HcommError`.
    """

    code: ClassVar[int] = 4
    # These two are for hcomm's own use, in deciding which rank to blame.
    cause: Cause = Cause.UNSPECIFIED
    culprits: tuple[RankIdentity, ...] = ()

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: tuple[int, ...] = tuple(sorted(set(ranks)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.ranks), self.__dict__

    def __copy__(self) -> Self:
        # A stored error is raised as a copy, so that calls and threads do not grow one shared traceback.
        return self.with_message(str(self))

    def with_message(self, message: str) -> Self:
        """Makes a copy of this error that has another message.

        Args:
            message: The text of the copy.

        Returns:
            An error of the same type, ranks and cause, with no traceback.
        """
        error = type(self)(message, self.ranks)
        error.cause, error.culprits = self.cause, self.culprits
        return error


class InvalidArgumentError(HcommError, ValueError):
    """An argument or a setting is wrong. This is also a `ValueError`, and its `code` is 1.

    Examples are an `out` array of the wrong size, damaged root info, and a rank that is out of range or already
    claimed. The message says what to change.

    The call did nothing. But a refused collective still counts as one of this rank's calls, so other ranks that did
    make it get a `MismatchError`, and are not matched with this rank's next call.
    """

    code = 1


class NotSupportedError(HcommError):
    """The request makes sense, but hcomm does not implement it. Its `code` is 5.

    Examples are an object dtype, a masked array, a reduction that the dtype lacks, and a snapshot from a newer
    release. As with `InvalidArgumentError`, the call did nothing. A
    `recv_object` drops the object that it has no memory for.
    """

    code = 5


class NotFoundError(HcommError):
    """Something that was asked for does not exist. Its `code` is 6.

    No communicator has that name, the daemon keeps no place to attach to, or a window has been deregistered. Existing
    communicators are unaffected.
    """

    code = 6


class ClosedError(HcommError):
    """The communicator can no longer be used in this process. Its `code` is 7.

    This rank destroyed or aborted it, `shrink` or `grow` replaced it, or this process is a forked child of the one
    that owns it. Use the communicator that `shrink` or `grow` returned, or create a new one.
    """

    code = 7


class ConnectError(HcommError):
    """An address could not be listened on or reached. Its `code` is 11.

    A port is in use, no daemon answers, root info has been used up, or two running ranks cannot open a link to each
    other. `ranks` has the rank that could not be reached, if that is known.

    Check the addresses and the firewall. If a link failed, the communicator is broken: once the network is mended,
    call `resume` on every rank, or create a new communicator.
    """

    code = 11


class AuthError(HcommError):
    """A secret, token or TLS certificate is missing or wrong. Its `code` is 11.

    Only the caller is turned away: ranks that have joined, or are waiting to, are unaffected. Give every rank the same
    root info or token, and with TLS, certificates from the same CA.

    The exception is a certificate that is refused in a running job, as when it has expired and a connection must be
    made again. That breaks the communicator, and `ranks` has the rank whose certificate it is.
    """

    code = 11


class MismatchError(HcommError):
    """Ranks made different calls, or joined with different settings. Its `code` is 1.

    Calls differ if their operation, dtype, count, reduction, root or label does, or if a receive does not fit its
    send. The message shows what each group of ranks did. `ranks` has those that differ from the largest group, or all
    that are involved if no group is the largest.

    The join has failed, or the communicator is broken and later calls raise this error again. It usually means a bug
    in the program.
    """

    code = 1


class PeerLostError(HcommError):
    """Another rank is gone. Its `code` is 21.

    The ranks in `ranks` died, aborted, were silent for `liveness_timeout`, or left while they were still needed. The
    communicator is broken, and later calls raise this error again. To go on without those ranks, call `shrink` on all
    the others. The exception is a send or receive with a rank that left in good order: only that transfer fails.

    From `shrink` itself, it means that no majority is left, or that the others have gone on without this rank.
    """

    code = 21


class DaemonLostError(HcommError):
    """This rank's own separate daemon has stopped, died or fallen silent. Its `code` is 7.

    Every communicator that used the daemon is lost to this process, and other ranks get a `PeerLostError`. See the
    daemon's log, start it again, and then join again.
    """

    code = 7


class SuspendedError(HcommError):
    """The communicator is suspended. Its `code` is 22.

    `ranks` has the rank that called `suspend`. Running calls were ended, and new ones are refused. Call `resume` on
    every rank to go on.
    """

    code = 22


class CommTimeoutError(HcommError, TimeoutError):
    """Some ranks did not arrive in time. This is also a `TimeoutError`, and its `code` is 9.

    `ranks` has those that did not come to a join within `connect_timeout`, or to a call within `timeout`. Find out
    what held them up, or raise the limit.

    A collective that times out breaks the communicator on every rank. A receive that no send has matched, or a wait
    for a notification, fails alone, and the communicator still works.
    """

    code = 9


class ResourceError(HcommError):
    """A rank has run out of file descriptors, threads or memory. Its `code` is 7.

    `ranks` has that rank, and is empty if the process has no rank yet. The message names the limit to raise. Other
    ranks and the network are not at fault.

    If other ranks were waiting for it, the communicator is broken, and every rank gets this error. Once the shortage is
    over, call `resume` on every rank to go on. Otherwise, as in `empty` or `stream`, the call did nothing. A
    `recv_object` drops the object that it has no memory for.
    """

    code = 7


_TYPES = {error_type.__name__: error_type for error_type in HcommError.__subclasses__()}
_CAUSES = {cause.value: cause for cause in Cause}


def peer_left_error(message: str, *leavers: RankIdentity) -> PeerLostError:
    """The error for ranks that left in good order while they were still needed."""
    error = PeerLostError(message, (leaver.rank for leaver in leavers))
    error.cause, error.culprits = Cause.PEER_LEFT, leavers
    return error


def error_to_proto(error: HcommError) -> common_pb2.Error:
    """The error's form on the wire."""
    return common_pb2.Error(
        type=type(error).__name__,
        message=printable(str(error), keep="\n"),
        ranks=error.ranks,
        cause=error.cause.name,
        culprits=[common_pb2.RankIdentity(**culprit._asdict()) for culprit in error.culprits],
    )


def error_from_proto(message: common_pb2.Error) -> HcommError:
    """The error that `message` describes. A type or cause that this release does not know becomes the general one."""
    error = _TYPES.get(message.type, HcommError)(message.message, message.ranks)
    error.cause = _CAUSES.get(message.cause, Cause.UNSPECIFIED)
    error.culprits = tuple(
        RankIdentity(each.rank, each.host_name[:_HOST_NAME_CHARS_MAX], each.pid)
        for each in message.culprits[:_CULPRITS_MAX]
    )
    return error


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
