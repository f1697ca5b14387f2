"""`Work`, the handle on a call that runs in the background, and the futures behind it."""

import asyncio
import concurrent.futures
import logging
import numbers
import threading
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from hcomm._streams.task_like import TaskLike, cancel_at_next_await, cancellation_count
from hcomm_proto import clock
from hcomm_proto.collective.parts import NO_MATCH, Transfer
from hcomm_proto.errors import CommTimeoutError, InvalidArgumentError
from hcomm_proto.resources import reporting_shortage

T = TypeVar("T")

logger = logging.getLogger("hcomm")

# The result in the future of a receive that was withdrawn.
WITHDRAWN: Any = object()


class Deferred(Generic[T]):
    """The result in the future of a `recv_object`, which is unpickled by the first thread that asks for it.

    Unpickling runs the user's code. On the thread that completes futures, that could hold up every other transfer.
    """

    def __init__(self, compute: Callable[[], T]) -> None:
        self._compute, self._lock = compute, threading.RLock()
        self._outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def outcome(self) -> concurrent.futures.Future[T]:
        """A future that is done. After Ctrl-C, the next call tries again."""
        with self._lock:
            if not self._outcome.done():
                # A signal handler on this thread may ask for it meanwhile. The outcome that the handler got stands.
                with suppress(concurrent.futures.InvalidStateError):
                    try:
                        self._outcome.set_result(self._compute())
                    except Exception as error:
                        self._outcome.set_exception(error)
        return self._outcome


def resolved(result: T | Deferred[T]) -> T:
    """What the user gets for the result in a future."""
    return result.outcome().result() if isinstance(result, Deferred) else result


class Receive(NamedTuple):
    """A receive or probe that can be withdrawn, and the `CallQueue.withdraw` of its stream."""

    transfer: Transfer
    withdraw: Callable[[Transfer], concurrent.futures.Future[int]]


class Work(TaskLike[T]):
    """A call that runs in the background. Get its result with `wait`, or with `await`.

    It can also be given to asyncio's `create_task`, `TaskGroup`, `wait`, `wait_for`, `as_completed` and `gather`.

    The call's arrays belong to hcomm until it is done. Dropping the `Work` and a `wait` that expires do not stop the
    call. Nor does a cancelled `await`, except that of `recv_object` or `probe`.
    """

    def __init__(self, future: concurrent.futures.Future[Any], receive: Receive | None = None) -> None:
        self._future = future
        self._receive = receive
        self._unseen_warning: weakref.finalize[Any, Any] | None = None
        if receive and receive.transfer.is_any_size:  # An array's receive may be dropped, since it fills `out`.
            self._warn_if_unseen(receive.transfer)

    def done(self) -> bool:
        """Says whether the call has ended, without waiting.

        Returns:
            True if it has succeeded, failed or been cancelled.
        """
        if is_done := self._future.done():
            self._note_seen()
        return is_done

    def exception(self) -> BaseException | None:
        """Says how the call failed, without waiting.

        Returns:
            What `wait` would raise. None if it succeeded, or is still running.
        """
        if self.cancelled():
            return concurrent.futures.CancelledError("the receive was cancelled")
        if not self._future.done():
            return None
        if error := self._future.exception():
            return error
        return result.outcome().exception() if isinstance(result := self._future.result(), Deferred) else None

    def cancel(self) -> bool:
        """Withdraws a `recv`, `recv_object` or `probe` that no message has matched yet. Other calls go on.

        Returns:
            Whether it is withdrawn. If so it is done, its array is untouched, and a later receive gets the message.
        """
        if self._receive and not self._future.done():
            transfer, withdraw = self._receive
            answer, outcome = withdraw(transfer), transfer.outcome
            was_in_time = not answer.exception() and answer.result() != NO_MATCH
            # Another thread, or a cancelled `await`, may have withdrawn it a moment ago.
            if was_in_time or (outcome.done() and not outcome.exception() and outcome.result() == NO_MATCH):
                concurrent.futures.wait([self._future])
        self._note_seen()
        return self.cancelled()

    def cancelled(self) -> bool:
        """Says whether the call was withdrawn.

        Returns:
            True after a `cancel` that succeeded, or a cancelled `await` that withdrew it.
        """
        return self._future.done() and not self._future.exception() and self._future.result() is WITHDRAWN

    def wait(self, timeout: float | None = None) -> T:
        """Waits for the call to end.

        Args:
            timeout: Seconds to wait. None waits until the call ends, or meets its own timeout.

        Returns:
            What the blocking call would have returned.

        Raises:
            CommTimeoutError: `timeout` passed first. The call goes on.
            HcommError: The call failed, as the blocking call would have.
            concurrent.futures.CancelledError: The call was withdrawn. An `await` raises asyncio's instead.
        """
        if timeout is not None and not wait_for_futures([self._future], timeout):
            raise CommTimeoutError(f"the call is not done after {timeout:g} s of waiting; it goes on")
        self._note_seen()
        if (result := self._future.result()) is WITHDRAWN:
            raise concurrent.futures.CancelledError("the receive was cancelled")
        return resolved(result)

    def result(self) -> T:
        """Does what `wait` does, under the name that asyncio's tasks have for it.

        Returns:
            What the blocking call would have returned.
        """
        return self.wait()

    async def _awaited(self) -> T:
        self._note_seen()
        earlier_count = cancellation_count()
        try:
            result = await asyncio.wrap_future(self._future)
        except asyncio.CancelledError:
            if not await self._outlasts_cancellation(earlier_count):
                raise
            result = self._future.result()
        if result is WITHDRAWN:
            raise asyncio.CancelledError("the receive was cancelled")
        return resolved(result)

    async def _outlasts_cancellation(self, earlier_count: int) -> bool:
        if not self._receive:
            return False
        transfer, withdraw = self._receive
        if transfer.action:  # A probe takes no message, so it does not matter whether this is in time.
            withdraw(transfer)
            return False
        self._warn_if_unseen(transfer)
        if not transfer.is_any_size:
            return False
        withdraw(transfer)
        await asyncio.wait([ended := asyncio.wrap_future(self._future)])
        if ended.exception() or ended.result() is WITHDRAWN:
            return False
        # The message is this receive's for good, and only the result can carry it to the program.
        self._note_seen()
        cancel_at_next_await(earlier_count)
        return True

    def _warn_if_unseen(self, receive: Transfer) -> None:
        """Has a warning logged if this object is dropped before `_note_seen`, and the receive gets a message."""
        self._note_seen()
        self._unseen_warning = weakref.finalize(self, self._future.add_done_callback, partial(_warn, receive))
        self._unseen_warning.atexit = False

    def _note_seen(self) -> None:
        if self._unseen_warning:
            self._unseen_warning.detach()


def _warn(receive: Transfer, future: concurrent.futures.Future[Any]) -> None:
    if not future.exception() and future.result() is not WITHDRAWN:
        logger.warning(
            "a message went to %s, which nobody will look at: its await was cancelled, or its Work was dropped. Later "
            "receives will not get it. Withdraw such a receive with Work.cancel, or give it timeout= instead",
            str(receive),
        )


def wait_for_futures(
    futures: Collection[concurrent.futures.Future[Any]], timeout: float | None, until: str = "ALL_COMPLETED"
) -> bool:
    """As `concurrent.futures.wait`, with a user's `timeout` in running time. Returns False if that passed first."""
    if timeout is not None and not isinstance(timeout, numbers.Real):
        raise InvalidArgumentError(f"timeout={timeout!r:.100} must be a number of seconds")

    def has_happened(wait_s: float | None) -> bool:
        done, running = concurrent.futures.wait(futures, wait_s, until)
        return bool(done) if until == concurrent.futures.FIRST_COMPLETED else not running

    if timeout is not None and timeout < threading.TIMEOUT_MAX:
        return clock.wait_for(has_happened, timeout)
    return has_happened(None)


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
