"""Decorators that turn a declared operation into a working method.

An operation's checks and logic are one function in `hcomm._ops`, called `prepare` here, which gives a job to run. Each
class that offers the operation declares a method with a signature, a docstring and no body, for editors and `help` to
read. A decorator supplies the body, which differs only in how it waits for the job.

The body passes its arguments to `prepare` unseen. So even a collective that is called with a wrong keyword gets far
enough to take its place in the stream's order before it raises TypeError.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

from hcomm._ops.jobs import Job, Place
from hcomm._ops.transfers import Batch
from hcomm._streams import shortcuts, transfer_shortcuts
from hcomm._streams.queue import CallQueue
from hcomm._streams.work import Receive, Work

F = TypeVar("F", bound=Callable[..., Any])


class Caller(Protocol):
    """What the bodies need of `self`. Compiled code reads both on every call, so they must be plain attributes."""

    _place: Place
    _queue: CallQueue


def blocking(prepare: Callable[..., Job[Any]]) -> Callable[[F], F]:
    """For a collective that returns when it is done. The body is compiled: a repeated call runs no Python code."""
    return implemented_by(shortcuts.blocking(prepare))


def blocking_batch(prepare: Callable[..., Batch[Any]]) -> Callable[[F], F]:
    """As `blocking`, for sends and receives."""
    return implemented_by(transfer_shortcuts.blocking(prepare))


def blocking_object(prepare: Callable[..., Batch[Any]]) -> Callable[[F], F]:
    """As `blocking`, for the send and the receive of an object."""
    return implemented_by(transfer_shortcuts.blocking_object(prepare))


def blocking_probe(prepare: Callable[..., Batch[Any]]) -> Callable[[F], F]:
    """As `blocking`, for a probe. Its body is not compiled."""

    def method(self: Caller, /, *args: Any, **kwargs: Any) -> Any:
        return self._queue.transfer(prepare(self._place, *args, **kwargs))

    return implemented_by(method)


def queued(prepare: Callable[..., Job[Any]]) -> Callable[[F], F]:
    """For a collective that is queued, and returns a `Work` at once."""

    def method(self: Caller, /, *args: Any, **kwargs: Any) -> Work[Any]:
        try:
            self._queue.check_room()
            job = prepare(self._place, *args, **kwargs)
        except Exception as error:
            self._queue.refuse(prepare.__name__, error)
            raise
        return Work(self._queue.submit(job))

    return implemented_by(method)


def queued_batch(prepare: Callable[..., Batch[Any]]) -> Callable[[F], F]:
    """As `queued`, for sends and receives."""

    def method(self: Caller, /, *args: Any, **kwargs: Any) -> Work[Any]:
        batch = prepare(self._place, *args, **kwargs)
        future = self._queue.post(batch)
        if receive := batch.cancellable:
            return Work(future, Receive(receive, self._queue.withdraw))
        return Work(future)

    return implemented_by(method)


def implemented_by(body: Callable[..., Any]) -> Callable[[F], F]:
    """A decorator that replaces a declared method by `body`, which takes over its name, docstring and signature."""

    def decorate(declared: F) -> F:
        functools.update_wrapper(body, declared)
        body.__signature__ = inspect.signature(declared)  # type: ignore[attr-defined]
        return cast(F, body)

    return decorate
