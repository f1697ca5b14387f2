"""The control loop: an asyncio loop whose timers do not run while the process is paused.

So no timeout of the control plane expires because of a pause, and none needs code of its own to allow for one.
"""

import asyncio
import selectors
from typing import Any

import grpc

from hcomm_proto import clock


class ControlLoop(asyncio.SelectorEventLoop):
    """An event loop on `clock.running_s`."""

    def __init__(self) -> None:
        super().__init__(_TickingSelector())

    def time(self) -> float:
        return clock.running_s()

    def create_future(self) -> asyncio.Future[Any]:
        return _LenientFuture(loop=self)


class _LenientFuture(asyncio.Future[Any]):
    """Lets a gRPC read or write on a call that has ended complete without an error.

    grpcio waits for each on a future of the loop's, and frees its buffers only if that future succeeds. So every lost
    peer would leak some. Nothing is hidden: a write that succeeds may be lost too, a read still gives the stream's end,
    and the call's status says why it ended.
    """

    def set_exception(self, exception: type | BaseException, /) -> None:
        if isinstance(exception, grpc.aio.InternalError) and str(exception).startswith('Failed "execute_batch"'):
            self.set_result(None)
        else:
            super().set_exception(exception)


class _TickingSelector(selectors.EpollSelector):
    """Wakes often enough for the clock to tell a sleep from a pause. With no timer set, nothing needs to."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        return super().select(None if timeout is None else min(timeout, clock.TICK_S))
