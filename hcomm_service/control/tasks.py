"""Background tasks that have an owner."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

_POLL_S, _POLL_S_MAX = 0.0005, 0.05


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._running.discard)

    def abandon(self) -> None:
        for task in self._running:
            task.cancel()

    async def cancel(self) -> None:
        self.abandon()
        await self.join()

    async def join(self) -> None:
        while self._running:
            await asyncio.wait(self._running)


async def poll_until(condition: Callable[[], bool]) -> None:
    """For what no event tells of: another thread letting go, or the kernel emptying a queue."""
    pause_s = _POLL_S
    while not condition():
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, _POLL_S_MAX)
