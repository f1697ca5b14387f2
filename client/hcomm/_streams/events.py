"""Events between streams: making one, waiting for one, and remembering a wait that failed."""

import concurrent.futures
import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from hcomm._streams.runner import Holds
from hcomm._streams.work import running_future
from hcomm_proto import clock
from hcomm_proto.errors import ClosedError, CommTimeoutError


def when_all_end(futures: Sequence[Future[Any]], then: Callable[[], None]) -> None:
    """Calls `then` once, when all of `futures` have ended."""
    unsettled = [None, *futures]

    def count_down(_: object) -> None:
        if unsettled.pop() is None:
            then()

    for future in futures:
        future.add_done_callback(count_down)
    count_down(None)


def event_after(earlier: Sequence[Future[Any]], known_error: BaseException | None) -> Future[None]:
    """A future that ends when all of `earlier` have, with `known_error` or else the first of their errors."""
    event: Future[None] = running_future()

    def happen() -> None:
        if error := known_error or next(filter(None, map(Future.exception, earlier)), None):
            event.set_exception(error)
        else:
            event.set_result(None)

    when_all_end(earlier, happen)
    return event


class Waits(Holds):
    """One stream's waits for events. After one fails, the stream's calls fail too, until `synchronize`."""

    def __init__(self, stream: str, timeout_s: float) -> None:
        super().__init__()
        self._stream = stream
        self._timeout_s = timeout_s
        self._aborted: Future[str] = running_future()

    def wait(self, event: Future[None], timeout_s: float | None) -> None:
        """Blocks the stream's worker until the event, the timeout or an abort."""
        self.raise_failure()
        limit_s = timeout_s or self._timeout_s
        either: list[Future[Any]] = [event, self._aborted]
        clock.wait_for(
            lambda wait_s: concurrent.futures.wait(either, wait_s, concurrent.futures.FIRST_COMPLETED).done, limit_s
        )
        if event.done():
            self.failure = event.exception()
        elif self._aborted.done():
            self.failure = ClosedError(self._aborted.result())
        else:
            self.failure = CommTimeoutError(f"stream {self._stream!r} waited {limit_s:g} s for an event in vain")
        self.raise_failure()

    def raise_failure(self) -> None:
        if error := self.failure:
            raise copy.copy(error)

    def abort(self, reason: str) -> None:
        """Ends present and later waits with ClosedError."""
        with suppress(concurrent.futures.InvalidStateError):
            self._aborted.set_result(reason)
