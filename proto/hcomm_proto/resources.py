"""Telling when this process has run out of something, so that it does not blame a peer or the network.

A *shortage* is described by what ran out and the limit to raise, in words that follow "it has". An empty description
means that there is no shortage.
"""

import errno
import os
import resource
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hcomm_proto import clock
from hcomm_proto.errors import ResourceError

# What dialling one peer may need.
_SPARE_DESCRIPTORS = 4
_FIRST_PAUSE_S = 0.01
# gRPC ends the process if it runs out of descriptors as it starts. No join needs fewer than this.
STARTING_DESCRIPTORS = 16


def current_shortage() -> str:
    """What this process has run out of, and the limit to raise, to follow "it has". Empty if there is no shortage."""
    try:
        check_descriptors()
    except OSError as error:
        return shortage_behind(error)
    return ""


def check_descriptors(count: int = _SPARE_DESCRIPTORS) -> None:
    """Raises OSError unless that many more descriptors can be opened."""
    with ExitStack() as opened:
        for _ in range(count):
            opened.callback(os.close, os.eventfd(0))


def shortage_behind(error: BaseException | None) -> str:
    """The shortage that `error` shows, or that the exception which it was raised from does."""
    match error:
        case None:
            return ""
        # The second is for descriptors that have been sent and not yet received, which count against the same limit.
        case OSError(errno=errno.EMFILE | errno.ETOOMANYREFS):
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            return f"run out of file descriptors; raise `ulimit -n` from {limit}, or close some files"
        case OSError(errno=errno.ENFILE):
            return "run out of file descriptors, as has its whole host; raise the sysctl fs.file-max"
        case MemoryError() | OSError(errno=errno.ENOMEM | errno.ENOBUFS):
            return f"run out of memory; raise {_memory_limits()}the cgroup's memory limit or vm.max_map_count"
        case RuntimeError(args=("can't start new thread",)):  # Python does not keep the errno.
            limits = f"{_memory_limits()}`ulimit -u` or the cgroup's pids.max"
            return f"run out of threads, or of memory for their stacks; raise {limits}"
    return shortage_behind(error.__cause__)


def resource_error(shortage: str, rank: int | None, name: str = "") -> ResourceError:
    """The error for a shortage on `rank`, whose full name is `name`. Without a rank, it is this process's."""
    if rank is None:
        return ResourceError(f"{name or f'process {os.getpid()}'} has {shortage}")
    return ResourceError(f"{name or f'rank {rank}'} has {shortage}", [rank])


@contextmanager
def reporting_shortage(rank: int | None, name: str = "") -> Iterator[None]:
    """Turns an exception that shows a shortage into a ResourceError."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, ResourceError) and (shortage := shortage_behind(error)):
            raise resource_error(shortage, rank, name) from error
        raise


def retry_pauses_s(patience_s: float) -> Iterator[float]:
    """How long to sleep before each new attempt, while a shortage has `patience_s` to pass."""
    deadline_s, pause_s = clock.running_s() + patience_s, _FIRST_PAUSE_S
    while (left_s := deadline_s - clock.running_s()) > 0:
        yield min(pause_s, left_s)
        pause_s = min(2 * pause_s, clock.TICK_S)


def _memory_limits() -> str:
    """The process's own limits on memory that are set, as the start of a list."""
    limits = {"-v": resource.getrlimit(resource.RLIMIT_AS)[0], "-d": resource.getrlimit(resource.RLIMIT_DATA)[0]}
    return "".join(
        f"`ulimit {flag}` from {limit_bytes >> 10}, "
        for flag, limit_bytes in limits.items()
        if limit_bytes != resource.RLIM_INFINITY
    )
