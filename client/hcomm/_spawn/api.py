"""`spawn` itself: it sends the function, and makes results or one error of the ranks' outcomes."""

import contextlib
import inspect
import pickle
import signal
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

from hcomm._ops.arrays import checked_integer
from hcomm._spawn import rank as ranks
from hcomm._spawn.calls import pickle_call
from hcomm._spawn.job import Job
from hcomm._spawn.messages import Failure
from hcomm_proto.config.settings import Config, Settings
from hcomm_proto.errors import HcommError, InvalidArgumentError, PeerLostError
from hcomm_proto.limits import check_place
from hcomm_proto.resources import reporting_shortage

T = TypeVar("T")


def spawn(function: Callable[..., T], n_ranks: int, *args: Any, config: Config | None = None) -> list[T]:
    """Runs `function(comm, *args)` on each rank of a new communicator, in new processes on this machine.

    It needs no launcher and no `__main__` guard, and the function may be a lambda, a closure or from a notebook's
    cell. What ranks print goes to this process's `sys.stdout` and `sys.stderr`, with the rank before each line. Ctrl-C,
    or the death of this process, kills them all.

    Args:
        function: What each rank runs. It is pickled, with the variables that it uses.
        n_ranks: The number of ranks.
        *args: Further arguments. Each rank gets its own copy.
        config: Settings. Those that it leaves out come from the environment, or are the defaults.

    Returns:
        What the function returned on each rank, in order.

    Raises:
        Exception: The first that a rank raised of its own accord, with a note that has the rank and its traceback. The
            other ranks have 2 s to end, and are then killed.
        PeerLostError: A rank's process ended without an exception, as when it is killed.
        InvalidArgumentError: An argument or a setting is wrong, or the function, an argument or a result cannot be
            pickled.
    """
    if not callable(function):
        raise InvalidArgumentError(f"function must be callable, not {type(function).__name__}; it comes before n_ranks")
    if inspect.iscoroutinefunction(function):
        raise InvalidArgumentError("function is an `async def`; pass a plain one, which may call asyncio.run")
    size = checked_integer(n_ranks, "n_ranks")
    check_place(0, size)
    Settings.resolve(config)
    if ranks.is_loading:
        raise InvalidArgumentError(
            "spawn was called by a module that a spawned rank has to import, so ranks would start without end; "
            "move the call into a function, or the ranks' function into another module"
        )
    pickled_call = pickle_call(function, args)
    with contextlib.ExitStack() as held:
        with reporting_shortage(None):
            job = Job(size, held)
            job.run(pickled_call, config)
        if any(map(job.has_failed, range(size))):
            raise _first_cause(job)
        return [_read_result(outcome, rank) for rank, outcome in enumerate(job.outcomes)]


def _read_result(outcome: BinaryIO, rank: int) -> Any:
    _read_failure(outcome)
    try:
        return pickle.load(outcome)
    except Exception as error:
        raise InvalidArgumentError(
            f"the result of rank {rank} cannot be unpickled ({error}); return plain data, such as arrays", [rank]
        ) from error


def _read_failure(outcome: BinaryIO) -> Failure | None:
    outcome.seek(0)
    try:
        failure: Failure | None = pickle.load(outcome)
    except (EOFError, pickle.UnpicklingError):  # The rank was killed before it had written it all.
        return None
    return failure


def _first_cause(job: Job) -> Exception:
    causes: list[tuple[bool, float, Exception]] = []
    for rank, outcome in enumerate(job.outcomes):
        if failure := _read_failure(outcome):
            causes.append((failure.is_consequence, failure.monotonic_s, _rebuild(failure, rank)))
        elif job.has_failed(rank):
            causes.append((False, job.exits[rank].monotonic_s, _death(rank, job.exits[rank].status)))
    return min(causes, key=lambda cause: cause[:2])[2]


def _rebuild(failure: Failure, rank: int) -> Exception:
    """The rank's exception, or an HcommError for one that pickle cannot carry or that would end the caller."""
    error = None
    with contextlib.suppress(Exception):
        error = pickle.loads(failure.pickled_error)
    if not isinstance(error, Exception):
        error = HcommError(f"rank {rank} raised {failure.summary}", [rank])
    error.add_note(f"Raised on rank {rank}:\n{failure.traceback}")
    return error


def _death(rank: int, status: int) -> PeerLostError:
    how = (
        f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with code {status}"
    )
    advice = "; if nobody killed it, it may have run out of memory" * (status == -signal.SIGKILL)
    error = PeerLostError(f"rank {rank} {how}, with no exception{advice}", [rank])
    error.add_note(
        f"There is no traceback from rank {rank}. With PYTHONFAULTHANDLER=1, a rank that crashes prints one."
    )
    return error
