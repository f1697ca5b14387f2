"""One stream's calls, in order."""

import concurrent.futures
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from hcomm._events import Waits, event_after, when_all_end
from hcomm._jobs import Job
from hcomm._transfers import Batch
from hcomm._work import running_future
from hcomm_proto.errors import ClosedError, InvalidArgumentError
from hcomm_proto.limits import PENDING_TRANSFERS_MAX, QUEUED_CALLS_MAX
from hcomm_proto.session import Lane, Session

T = TypeVar("T")


def is_on_stack(owner: object, *methods: Callable[..., Any]) -> bool:
    codes = [method.__code__ for method in methods]
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_code in codes and frame.f_locals["self"] is owner for frame in frames)


class CallQueue:
    def __init__(self, session: Session, name: str, abort: Callable[[str], None], timeout_s: float) -> None:
        # Why no more calls are taken.
        self.closed = ""
        self.session = session
        self._name = name
        self.abort = abort
        self._lane = session.lane(name)
        self._turn = threading.Lock()
        self._submitting = threading.RLock()
        self._jobs: queue.SimpleQueue[tuple[Job[Any], Future[Any]] | None] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None
        self._queued: set[Future[Any]] = set()
        self._transferring: set[Future[Any]] = set()
        # The first error since the last `synchronize`, so that dropping a Work cannot hide one.
        self._unseen_error: BaseException | None = None
        self.waits = Waits(name, timeout_s)

    def run(self, job: Job[T]) -> T:
        """On the caller's own thread, if nothing is ahead of it."""
        if self.closed:
            raise ClosedError(self.closed)
        try:
            if not self._queued and not self.waits.failure and self._turn.acquire(False):
                try:
                    return job(self._lane)
                finally:
                    self._turn.release()
            future = self.submit(job)
        except BaseException as error:
            if not isinstance(error, Exception):
                self.abort(f"it was interrupted by {error!r}")
            raise
        return self._result(future)

    def submit(self, job: Job[T]) -> Future[T]:
        def unless_a_wait_failed(lane: Lane) -> T:
            if self.waits.failure:
                lane.refuse(f"refused, after waiting for an event that failed: {self.waits.failure!r}")
                self.waits.raise_failure()
            return job(lane)

        return self._enqueue(unless_a_wait_failed)

    def _result(self, future: Future[T]) -> T:
        try:
            return future.result()
        except BaseException as error:
            # Its buffers are about to be the caller's again, and peers must not be left waiting.
            if not isinstance(error, Exception) or not future.done():
                self.abort(f"it was interrupted by {error!r}")
                concurrent.futures.wait([future])
            raise

    def _enqueue(self, job: Job[T]) -> Future[T]:
        future = running_future()
        with self._submitting:
            self.check_open()
            if not self._worker:
                self._worker = threading.Thread(target=self._work, name=f"hcomm-stream-{self._name}", daemon=True)
                self._worker.start()
            self._queued.add(future)
            self._jobs.put((job, future))
        return future

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(self.closed)

    def check_room(self) -> None:
        if len(self._queued) >= QUEUED_CALLS_MAX:
            raise InvalidArgumentError(
                f"stream {self._name!r} has {QUEUED_CALLS_MAX} calls queued; wait for some first"
            )

    def refuse(self, name: str, error: Exception) -> None:
        """A collective that was refused for its arguments still takes its place in the order."""
        description = f"{name}, refused: {error}"
        if self.closed:
            raise ClosedError(self.closed) from None
        if self._queued or self.waits.failure or self._turn.locked():
            self._enqueue(lambda lane: lane.refuse(description))
        else:
            self.run(lambda lane: lane.refuse(description))

    def transfer(self, batch: Batch[T], *, heeds_events: bool = True) -> T:
        self.check_open()
        if (self.waits.holding or self.waits.failure) and heeds_events:
            return self._result(self.post(batch))
        if batch.transfers:
            self.session.transfer(batch.transfers)
        return batch.result()

    def post(self, batch: Batch[T]) -> Future[T]:
        future = running_future()

        def post_held() -> None:
            try:
                self.waits.raise_failure()
                self.session.post(batch.transfers)
            except Exception as error:
                for transfer in batch.transfers:
                    transfer.outcome.set_exception(error)

        with self._submitting:
            self.check_open()
            if self.waits.holding and len(self._transferring) >= PENDING_TRANSFERS_MAX:
                raise InvalidArgumentError(
                    f"stream {self._name!r} has {PENDING_TRANSFERS_MAX} sends and receives queued; wait for some first"
                )
            if self.waits.holding:
                self.waits.holding[-1].append(post_held)  # Not as a job: it must not wait for collectives queued since.
            elif self.waits.failure:
                post_held()
            else:
                self.session.post(batch.transfers)
            self._transferring.add(future)
        outcomes = [transfer.outcome for transfer in batch.transfers]
        when_all_end(outcomes, lambda: self._settle(future, batch.result, self._transferring))
        return future

    def record(self) -> Future[None]:
        """Ends when all that has been queued has, with the first error since the last `synchronize`."""
        with self._submitting:
            self.check_open()
            # One that has ended may still be listed, with an error that `synchronize` has raised already.
            earlier = [future for future in self._queued.copy() | self._transferring.copy() if not future.done()]
        return event_after(earlier, self._unseen_error)

    def wait(self, event: Future[None], timeout_s: float | None) -> Future[None]:
        def wait_in_turn(_: Lane) -> None:
            try:
                self.waits.wait(event, timeout_s)
            finally:
                with self._submitting:
                    for post_held in self.waits.holding[0]:
                        post_held()
                    self.waits.holding.popleft()

        with self._submitting:
            self.waits.holding.append([])
            try:
                return self._enqueue(wait_in_turn)
            except Exception:
                self.waits.holding.pop()
                raise

    def drain(self, timeout_s: float | None = None) -> None:
        if threading.current_thread() is not self._worker:
            concurrent.futures.wait(self._queued.copy(), timeout_s)

    def synchronize(self) -> None:
        concurrent.futures.wait(self._queued.copy() | self._transferring.copy())
        error, self._unseen_error, self.waits.failure = self._unseen_error, None, None
        if error:
            raise error

    def rebind(self, session: Session) -> None:
        """To the next epoch, once every call of the last has ended. Their errors stay behind."""
        concurrent.futures.wait(self._queued.copy() | self._transferring.copy())
        with self._turn:
            self.session, self._lane = session, session.lane(self._name)
            self._unseen_error = self.waits.failure = None

    def is_on_our_stack(self) -> bool:
        """Whether this thread is in a signal handler that interrupted one of our blocking calls."""
        return is_on_stack(self, CallQueue.run, CallQueue.transfer)

    def close(self, reason: str) -> None:
        """What is queued still runs."""
        with self._submitting:
            self.closed = self.closed or reason
            self._jobs.put(None)

    def join(self) -> None:
        """After `close`: waits for the collectives."""
        if self._worker:
            self._worker.join()
        with self._turn:
            pass

    def _work(self) -> None:
        while self._work_once():
            pass

    def _work_once(self) -> bool:
        """A function of its own, so that an idle worker holds on to nobody's arrays."""
        if not (entry := self._jobs.get()):
            return False
        job, future = entry

        def run_in_turn() -> Any:
            with self._turn:
                return job(self._lane)

        self._settle(future, run_in_turn, self._queued)
        return True

    def _settle(self, future: Future[T], outcome: Callable[[], T], unsettled: set[Future[Any]]) -> None:
        try:
            future.set_result(outcome())
        except BaseException as error:
            self._unseen_error = self._unseen_error or error
            future.set_exception(error)
        unsettled.discard(future)
