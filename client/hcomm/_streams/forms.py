"""Makes methods of the operations: blocking ones for a communicator, and queued ones for a stream."""

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from hcomm._ops.jobs import Job, Place
from hcomm._ops.transfers import Batch
from hcomm._streams import shortcuts, transfer_shortcuts
from hcomm._streams.queue import CallQueue
from hcomm._streams.work import Work

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Caller(Protocol):
    _place: Place
    _queue: CallQueue


def blocking(prepare: Callable[Concatenate[Place, P], Job[T]]) -> Callable[Concatenate[Caller, P], T]:
    return named_after(prepare, shortcuts.blocking(prepare))


def queued(prepare: Callable[Concatenate[Place, P], Job[T]]) -> Callable[Concatenate[Caller, P], Work[T]]:
    def method(self: Caller, /, *args: P.args, **kwargs: P.kwargs) -> Work[T]:
        try:
            self._queue.check_room()
            job = prepare(self._place, *args, **kwargs)
        except Exception as error:
            self._queue.refuse(prepare.__name__, error)
            raise
        return Work(self._queue.submit(job))

    return named_after(prepare, method)


def blocking_batch(prepare: Callable[Concatenate[Place, P], Batch[T]]) -> Callable[Concatenate[Caller, P], T]:
    return named_after(prepare, transfer_shortcuts.blocking(prepare))


def queued_batch(prepare: Callable[Concatenate[Place, P], Batch[T]]) -> Callable[Concatenate[Caller, P], Work[T]]:
    def method(self: Caller, /, *args: P.args, **kwargs: P.kwargs) -> Work[T]:
        return Work(self._queue.post(prepare(self._place, *args, **kwargs)))

    return named_after(prepare, method)


def named_after(prepare: Callable[..., Any], method: F) -> F:
    """So that `help` shows the operation."""
    _, *parameters = inspect.signature(prepare).parameters.values()
    signature = inspect.Signature([inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY), *parameters])
    method.__name__ = method.__qualname__ = prepare.__name__
    method.__doc__ = prepare.__doc__
    method.__signature__ = signature  # type: ignore[attr-defined]
    return method
