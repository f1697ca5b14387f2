"""Background tasks that have an owner."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_S, _POLL_S_MAX = 0.0005, 0.05


class Tasks:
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
        if oldest := next((task for task in self._running if not task.cancelling()), None):
            oldest.cancel()

    def abandon(self) -> None:
        for task in self._running:
            task.cancel()

    async def cancel(self) -> None:
        self.abandon()
        await self.join()

    async def join(self) -> None:
        while self._running:
            await asyncio.wait(self._running)


async def at_most(work: Awaitable[Any], timeout_s: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(work, timeout_s)


async def first_result(attempts: Iterable[Coroutine[Any, Any, T]], *, despite: type[Exception]) -> T:
    """Runs them all at once. An error of type `despite` is raised only if it is the last one's."""
    tasks = [asyncio.create_task(attempt) for attempt in attempts]
    try:
        for count, next_to_end in enumerate(asyncio.as_completed(tasks), 1):
            with suppress(*[despite] * (count < len(tasks))):
                return await next_to_end
        raise ValueError("there were no attempts")
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def poll_until(condition: Callable[[], bool]) -> None:
    """For what no event tells of: another thread letting go, or the kernel emptying a queue."""
    pause_s = _POLL_S
    while not condition():
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, _POLL_S_MAX)
