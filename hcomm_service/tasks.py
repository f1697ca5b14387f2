"""Helpers for asyncio: groups of background tasks that have an owner, and ways of waiting."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_S, _POLL_S_MAX = 0.0005, 0.05


class Tasks:
    """The background tasks of one owner, which can cancel them or wait for them together."""

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Any], None] = {}  # Oldest first.

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._running[task] = None
        task.add_done_callback(self._running.pop)
        return task

    def abandon_oldest(self) -> None:
        """Cancels the oldest task that is not already being cancelled."""
        if oldest := next((task for task in self._running if not task.cancelling()), None):
            oldest.cancel()

    def abandon(self) -> None:
        """Cancels all the tasks, without waiting for them to end."""
        for task in self._running:
            task.cancel()

    async def cancel(self) -> None:
        """Cancels all the tasks, and waits for them to end."""
        self.abandon()
        await self.join()

    async def join(self) -> None:
        """Waits for all the tasks to end, including any that are spawned meanwhile."""
        while self._running:
            await asyncio.wait(self._running)


async def at_most(work: Awaitable[Any], timeout_s: float) -> None:
    """Waits for `work`. After `timeout_s`, cancels it and returns without an error."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await work


async def first_result(attempts: Iterable[Coroutine[Any, Any, T]], *, despite: type[Exception]) -> T:
    """Runs the attempts at once, returns the first result, and cancels the rest.

    An attempt that raises `despite` is passed over, unless it is the last to end. Any other error is raised at once.
    """
    tasks = [asyncio.create_task(attempt) for attempt in attempts]
    try:
        for count, next_to_end in enumerate(asyncio.as_completed(tasks), 1):
            with suppress(*[despite] * (count < len(tasks))):
                return await next_to_end
        raise ValueError("there were no attempts")
    finally:
        await cancel_all(tasks)


async def cancel_all(tasks: Sequence[asyncio.Future[Any]]) -> None:
    """Cancels the tasks, and waits for them to end. Their results and errors are dropped."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def poll_until(condition: Callable[[], bool]) -> None:
    """Waits for a condition that no event signals, such as another thread finishing or a socket's queue emptying."""
    pause_s = _POLL_S
    while not condition():
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, _POLL_S_MAX)
