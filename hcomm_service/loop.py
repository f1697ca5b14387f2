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
    """Turns the failure of a gRPC read or write, whose call has ended under it, into success.

    grpcio waits for each on a future of the loop's, and frees its buffers only if that future succeeds. So every lost
    peer would leak some. Nothing is hidden. A write's success never proves delivery, a read still gives the stream's
    end, the call's status says why it ended, and gRPC cancels its handler. A write that starts after its handler has
    returned never gets here, and does leak.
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
