"""Lets a call that is already running stand wherever asyncio takes a coroutine or a task.

`create_task` takes only coroutines, `asyncio.wait` refuses them, and both tell by an object's class. So the object
starts as a coroutine, and changes to a subclass that is not one when it is first hashed. `wait` does that before it
looks, by making a set of its arguments. `gather`, `as_completed`, `wait_for` and `ensure_future` take either form.
"""

import asyncio
import concurrent.futures
import contextvars
from abc import abstractmethod
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

T = TypeVar("T")

if TYPE_CHECKING:

    class _Coroutine(Coroutine[Any, Any, T]): ...

else:

    class _Coroutine(Generic[T]):
        """A true subclass of `Coroutine` could have no subclass that is not one."""


class TaskLike(_Coroutine[T]):
    """The methods that asyncio calls. Any number of tasks may run or await one, and each gets the result."""

    _future: concurrent.futures.Future[T]

    @abstractmethod
    async def _awaited(self) -> T:
        """What one `await` does."""

    @abstractmethod
    async def _outlasts_cancellation(self, earlier_count: int) -> bool:
        """Acts on a cancelled `await`. Returns True if that must give the result all the same.

        `earlier_count` is what `cancellation_count` gave as the `await` began.
        """

    @abstractmethod
    def result(self) -> T:
        """What the call gives, once it has ended."""

    def __await__(self) -> Generator[Any, None, T]:
        return self._awaited().__await__()

    def __hash__(self) -> int:
        if self.close is not None:
            self.__class__ = _without_close(type(self))
        return object.__hash__(self)

    # What a task calls on its coroutine.

    def send(self, value: None) -> Any:
        """For asyncio: takes a task's next step.

        Args:
            value: None.
        """
        run = self._runs.pop(_task_id(), None)
        return self._step(run or self._awaited(), None)

    def throw(self, error: Any, /, *_: Any) -> Any:
        """For asyncio: raises an exception in a task.

        Args:
            error: The exception.
            _: Not used.
        """
        try:
            if run := self._runs.pop(_task_id(), None):
                return self._step(run, error)
            return self._step(self._cancelled_before_start(error), None)
        finally:
            del error  # Its traceback holds this frame, and the cycle would keep this object alive.

    def close(self) -> None:
        """For asyncio, which calls it on a coroutine that it will not run. The call goes on."""

    # What `asyncio.wait` calls on a task.

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """For asyncio: has the running event loop make a call when this one has ended.

        Args:
            callback: It is given this object.
        """
        loop, context, callbacks = asyncio.get_running_loop(), contextvars.copy_context(), self._callbacks
        callbacks.append((callback, lambda: loop.call_soon_threadsafe(callback, self, context=context)))
        if not self._is_watched or self._future.done():
            self._is_watched = True
            self._future.add_done_callback(lambda _: _schedule_all(callbacks))

    def remove_done_callback(self, callback: Callable[[Self], object]) -> None:
        """For asyncio: undoes `add_done_callback`.

        Args:
            callback: What was added.
        """
        for entry in self._callbacks.copy():
            if entry[0] == callback:
                with suppress(ValueError):  # The call has just ended.
                    self._callbacks.remove(entry)

    _is_watched = False

    @cached_property
    def _callbacks(self) -> list[tuple[object, Callable[[], object]]]:
        return []

    @cached_property
    def _runs(self) -> dict[int, Coroutine[Any, Any, T]]:
        """The suspended `await` of each task that has this object as its coroutine."""
        return {}

    def _step(self, run: Coroutine[Any, Any, T], error: Any) -> Any:
        try:
            awaited = run.send(None) if error is None else run.throw(error)
        finally:
            del error
        self._runs[_task_id()] = run
        return awaited

    async def _cancelled_before_start(self, error: BaseException) -> T:
        try:
            if isinstance(error, asyncio.CancelledError) and await self._outlasts_cancellation(0):
                return self.result()
            raise error
        finally:
            del error


def cancellation_count() -> int:
    """How many requests to cancel the running task have not been taken back."""
    return task.cancelling() if (task := asyncio.current_task()) else 0


def cancel_at_next_await(earlier_count: int) -> None:
    """Puts off a cancellation that the running task has caught, unless it is taken back by then.

    `asyncio.timeout` takes its own back as its block ends. Several may have come at once, and any that is left counts.
    """
    task = asyncio.current_task()
    assert task
    due_count = max(min(earlier_count + 1, task.cancelling()), 1)

    def cancel_again() -> None:
        if task.cancelling() >= due_count and task.cancel():
            task.uncancel()  # It is still the same request.

    task.get_loop().call_soon(cancel_again)


def _task_id() -> int:
    return id(asyncio.current_task())


def _schedule_all(callbacks: list[tuple[object, Callable[[], object]]]) -> None:
    with suppress(IndexError):
        while True:
            _, schedule = callbacks.pop(0)
            with suppress(RuntimeError):  # Its loop has been closed.
                schedule()


@cache
def _without_close(kind: type) -> Any:
    """The subclass that is no coroutine. It keeps `send` and `throw`, for a task that is running it already."""
    members = {"close": None, "__repr__": _repr_with_advice, "__module__": kind.__module__, "__doc__": kind.__doc__}
    return type(kind.__name__, (kind,), members)


def _repr_with_advice(hashed: object) -> str:
    """This is all that `create_task` shows of an object that it refuses."""
    return f"{object.__repr__(hashed)[:-1]}, hashed: asyncio.ensure_future takes it, but create_task does not>"
