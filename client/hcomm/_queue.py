"""One stream's calls, in order."""

import concurrent.futures
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from hcomm._jobs import Job
from hcomm._transfers import Batch
from hcomm._work import running_future
from hcomm_proto.errors import ClosedError, InvalidArgumentError
from hcomm_proto.limits import QUEUED_CALLS_MAX
from hcomm_proto.session import Session

T = TypeVar("T")


class CallQueue:
    def __init__(self, session: Session, name: str, abort: Callable[[str], None]) -> None:
        # Why no more calls are taken.
        self.closed = ""
        self._session = session
        self._name = name
        self._abort = abort
        self._lane = session.lane(name)
        self._turn = threading.Lock()
        self._submitting = threading.RLock()
        self._jobs: queue.SimpleQueue[tuple[Job[Any], Future[Any]] | None] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None
        self._queued: set[Future[Any]] = set()
        self._transferring: set[Future[Any]] = set()
        # The first error since the last `synchronize`, so that dropping a Work cannot hide one.
        self._unseen_error: BaseException | None = None

    def run(self, job: Job[T]) -> T:
        """On the caller's own thread, if nothing is ahead of it."""
        if self.closed:
            raise ClosedError(self.closed)
        future = None
        try:
            if not self._queued and self._turn.acquire(False):
                try:
                    return job(self._lane)
                finally:
                    self._turn.release()
            future = self.submit(job)
            return future.result()
        except BaseException as error:
            # Its buffers are about to be the caller's again, and peers must not be left waiting.
            if not isinstance(error, Exception) or (future and not future.done()):
                self._abort(f"it was interrupted by {error!r}")
                concurrent.futures.wait([future] if future else [])
            raise

    def submit(self, job: Job[T]) -> Future[T]:
        future = running_future()
        with self._submitting:
            if self.closed:
                raise ClosedError(self.closed)
            if not self._worker:
                self._worker = threading.Thread(target=self._work, name=f"hcomm-stream-{self._name}", daemon=True)
                self._worker.start()
            self._queued.add(future)
            self._jobs.put((job, future))
        return future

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
        if self._queued or self._turn.locked():
            self.submit(lambda lane: lane.refuse(description))
        else:
            self.run(lambda lane: lane.refuse(description))

    def transfer(self, batch: Batch[T]) -> T:
        if self.closed:
            raise ClosedError(self.closed)
        if batch.transfers:
            self._session.transfer(batch.transfers)
        return batch.result()

    def post(self, batch: Batch[T]) -> Future[T]:
        future, unsettled = running_future(), [None, *batch.transfers]

        def count_down(_: object) -> None:
            if unsettled.pop() is None:
                self._settle(future, batch.result, self._transferring)

        with self._submitting:
            if self.closed:
                raise ClosedError(self.closed)
            for transfer in batch.transfers:
                transfer.outcome.add_done_callback(count_down)
            self._session.post(batch.transfers)
            self._transferring.add(future)
        count_down(None)
        return future

    def synchronize(self) -> None:
        concurrent.futures.wait(self._queued.copy() | self._transferring.copy())
        error, self._unseen_error = self._unseen_error, None
        if error:
            raise error

    def is_on_our_stack(self) -> bool:
        """Whether this thread is in a signal handler that interrupted one of our blocking calls."""
        blocking = (CallQueue.run.__code__, CallQueue.transfer.__code__)
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        return any(frame.f_code in blocking and frame.f_locals["self"] is self for frame in frames)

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
