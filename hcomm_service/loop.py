"""The control loop: an asyncio loop whose timers do not run while the process is paused.

So no timeout of the control plane expires because of a pause, and none needs code of its own to allow for one.
"""

import asyncio
import selectors

from hcomm_proto import clock


class ControlLoop(asyncio.SelectorEventLoop):
    """An event loop on `clock.running_s`."""

    def __init__(self) -> None:
        super().__init__(_TickingSelector())

    def time(self) -> float:
        return clock.running_s()


class _TickingSelector(selectors.EpollSelector):
    """Wakes often enough for the clock to tell a sleep from a pause. With no timer set, nothing needs to."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        return super().select(None if timeout is None else min(timeout, clock.TICK_S))
