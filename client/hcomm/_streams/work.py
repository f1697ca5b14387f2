"""`Work`, the handle on a call that runs in the background, and the futures behind it."""

import asyncio
import concurrent.futures
import numbers
import threading
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from hcomm_proto import clock
from hcomm_proto.errors import CommTimeoutError, InvalidArgumentError
from hcomm_proto.resources import reporting_shortage

T = TypeVar("T")


class Work(Generic[T]):
    """A call that runs in the background. Get its result with `wait`, or with `await`.

    The call's arrays belong to hcomm until it is done. Dropping the `Work`, a `wait` that expires and a cancelled
    `await` do not stop the call.
    """

    def __init__(self, future: concurrent.futures.Future[T]) -> None:
        self._future = future

    def done(self) -> bool:
        """Says whether the call has ended, without waiting.

        Returns:
            True if it has succeeded or failed.
        """
        return self._future.done()

    def exception(self) -> BaseException | None:
        """Says how the call failed, without waiting.

        Returns:
            What it raised. None if it succeeded, or is still running.
        """
        return self._future.exception() if self._future.done() else None

    def wait(self, timeout: float | None = None) -> T:
        """Waits for the call to end.

        Args:
            timeout: Seconds to wait. None waits until the call ends, or meets its own timeout.

        Returns:
            What the blocking call would have returned.

        Raises:
            CommTimeoutError: `timeout` passed first. The call goes on.
            HcommError: The call failed, as the blocking call would have.
        """
        if timeout is not None and not isinstance(timeout, numbers.Real):
            raise InvalidArgumentError(f"timeout={timeout!r:.100} must be a number of seconds")
        if timeout is not None and timeout < threading.TIMEOUT_MAX and not self._future.done():
            clock.wait_for(lambda wait_s: concurrent.futures.wait([self._future], wait_s).done, timeout)
            if not self._future.done():
                raise CommTimeoutError(f"the call is not done after {timeout:g} s of waiting; it goes on")
        return self._future.result()

    def __await__(self) -> Generator[Any, None, T]:
        return asyncio.wrap_future(self._future).__await__()


def future_of(work: Work[T]) -> concurrent.futures.Future[T]:
    """The future behind a `Work`, for the rest of hcomm."""
    return work._future  # noqa: SLF001


def running_future() -> concurrent.futures.Future[Any]:
    """A future that is marked as running, so that cancelling an `await` cannot cancel it."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()
    return future


def in_thread(function: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Runs `function` in a new thread.

    A pool would not do: ranks that share a process would wait for each other's threads, and hold up its exit.
    """
    future: concurrent.futures.Future[T] = running_future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    with reporting_shortage(None):
        threading.Thread(target=run, name="hcomm-background", daemon=True).start()
    return future
