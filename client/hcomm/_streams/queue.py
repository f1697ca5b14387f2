"""`CallQueue`, which runs one stream's calls in order.

Collectives take turns on the stream's lane. A blocking one runs on the caller's thread if nothing is ahead of it; any
other goes to a worker thread, which starts on first use. Sends and receives go straight to the session's mailbox,
unless a wait for an event holds them back. `runner.pyx` has the compiled half.
"""

import concurrent.futures
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from hcomm._ops.jobs import DirectJob, Job
from hcomm._ops.transfers import Batch, cancelling
from hcomm._streams.events import Waits, event_after, when_all_end
from hcomm._streams.interrupts import Abort, abort_interrupted
from hcomm._streams.runner import Entry, Runner
from hcomm._streams.work import WITHDRAWN, Deferred, resolved, running_future
from hcomm_proto.collective.parts import NO_MATCH, Transfer
from hcomm_proto.errors import ClosedError, HcommError, InvalidArgumentError, NotSupportedError, ResourceError
from hcomm_proto.limits import PENDING_TRANSFERS_MAX, QUEUED_CALLS_MAX
from hcomm_proto.resources import reporting_shortage
from hcomm_proto.session import Lane, Session

T = TypeVar("T")


def is_on_stack(owner: object, *methods: Callable[..., Any]) -> bool:
    """Whether this thread is inside one of `methods` of `owner`, as a signal handler that interrupted it is."""
    codes = [method.__code__ for method in methods]
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))  # noqa: SLF001
    return any(frame.f_code in codes and frame.f_locals["self"] is owner for frame in frames)


class CallQueue(Runner):
    """One stream's calls. `abort` aborts the communicator that the stream belongs to."""

    waits: Waits

    def __init__(self, session: Session, name: str, abort: Abort, timeout_s: float) -> None:
        with reporting_shortage(session.rank):
            super().__init__(session.lane(name), Waits(name, timeout_s))
        self.session = session
        self._name = name
        self.abort = abort
        self._submitting = threading.RLock()
        self._settling = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._is_worker_done = False
        self._transferring: set[Future[Any]] = set()
        # The queued waits for events, oldest first, and the last of them that holds back a send or receive.
        self._event_waits: dict[Future[Any], None] = {}
        self._last_hold: Future[Any] | None = None
        # The receives that those waits hold back, and that can be withdrawn.
        self._held_receives: set[Transfer] = set()
        # The first error since the last `synchronize`, so that dropping a Work cannot hide one.
        self._unseen_error: BaseException | None = None

    def run(self, job: Job[T]) -> T:
        """Runs a collective and gives its result: on the caller's own thread, if nothing is ahead of it."""
        try:
            has_run, result = self.run_if_idle(job)
            if has_run:
                return result
            future = self.submit(job)
        except BaseException as error:
            self.interrupted(error)
            raise
        return self._result(future)

    def interrupted(self, error: BaseException) -> None:
        """Handles what a blocking collective raised, here or in compiled code. An `Exception` leaves nobody waiting."""
        abort_interrupted(self.abort, error, unless=Exception)

    def submit(self, job: Job[T]) -> Future[T]:
        """Queues a collective for the worker."""

        def unless_a_wait_failed(lane: Lane) -> T:
            if self.waits.failure:
                lane.refuse(f"refused, after waiting for an event that failed: {self.waits.failure!r}")
                self.waits.raise_failure()
            return job(lane)

        if self.is_in_use_here:  # It could start only after the handler had returned, which would be waiting for it.
            error = NotSupportedError(
                f"a signal handler cannot make a collective on stream {self._name!r}, since it has interrupted one "
                "there; set a flag in the handler, and make the call after that one has returned"
            )
            self.refuse("a collective in a signal handler", error)
            raise error
        return self._enqueue_collective(unless_a_wait_failed, job if isinstance(job, DirectJob) else None)

    def _result(self, future: Future[T]) -> T:
        """Waits for a queued call on behalf of a blocking caller."""
        try:
            return future.result()
        except BaseException as error:
            # The wait was interrupted. The caller is about to get its arrays back, so the call must end first.
            if not isinstance(error, Exception) or not future.done():
                abort_interrupted(self.abort, error)
                concurrent.futures.wait([future])
            raise

    def _enqueue_collective(self, job: Job[T], direct: DirectJob[T] | None = None) -> Future[T]:
        try:
            return self._enqueue(job, direct)
        except ResourceError as error:  # With no worker, the call cannot even take its place in the order.
            self.session.break_everywhere(error)
            raise

    def _enqueue(self, job: Job[T], direct: DirectJob[T] | None = None) -> Future[T]:
        """`direct` is the same job, in the form that the worker can run without the GIL."""
        entry = Entry(job, running_future())
        with self._submitting:
            self.check_open()
            if direct:
                entry.prepare(self._lane, direct.call, direct.parts, direct.timeout_s, direct.result)
            for name, target in (("notifier", self._settle_for_worker), ("stream", self._work))[len(self._threads) :]:
                thread = threading.Thread(target=target, name=f"hcomm-{name}-{self._name}", daemon=True)
                with reporting_shortage(self.session.rank):
                    thread.start()
                self._threads.append(thread)
            self.push(entry)
        return entry.future

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(self.closed)

    def check_room(self) -> None:
        if len(self._queued) >= QUEUED_CALLS_MAX:
            raise InvalidArgumentError(
                f"stream {self._name!r} has {QUEUED_CALLS_MAX} calls queued; wait for some first"
            )

    def refuse(self, name: str, error: Exception) -> None:
        """Uses up the place in the order of a collective that was refused with `error`.

        Otherwise this rank's next collective would be matched with the one that other ranks have made.
        """
        description = f"{name}, refused: {error}"
        if self.closed:
            raise ClosedError(self.closed) from None
        if self._queued or self.waits.failure or self.is_in_use:
            self._enqueue_collective(lambda lane: lane.refuse(description))
        else:
            self.run(lambda lane: lane.refuse(description))

    def transfer(self, batch: Batch[T], *, heeds_events: bool = True) -> T:
        """Runs sends and receives, and gives their result. Without `heeds_events`, no wait for an event holds them."""
        self.check_open()
        if (self.waits.holding or self.waits.failure) and heeds_events:
            return resolved(self._result(self.post(batch)))
        if batch.transfers:
            mailbox = self._mailbox = self.session.mailbox()
            mailbox.transfer(batch.transfers)
        return batch.result()

    def post(self, batch: Batch[T]) -> Future[T | Deferred[T]]:
        """Starts sends and receives: now, or when the last queued wait for an event has ended."""
        future = running_future()

        def post_held() -> None:
            if batch.cancellable:
                self._held_receives.discard(batch.cancellable)
                if batch.cancellable.outcome.done():
                    return
            try:
                self.waits.raise_failure()
                self.session.mailbox().post(batch.transfers)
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
                self._last_hold = next(reversed(self._event_waits))
                if batch.cancellable:
                    self._held_receives.add(batch.cancellable)
            elif self.waits.failure:
                post_held()
            else:
                mailbox = self._mailbox = self.session.mailbox()
                mailbox.post(batch.transfers)
            self._transferring.add(future)
        outcomes = [transfer.outcome for transfer in batch.transfers]

        def result() -> Any:
            if batch.cancellable and outcomes[0].result() == NO_MATCH:
                return WITHDRAWN  # It is not an error, which `synchronize` and events would pass on.
            return Deferred(batch.result) if batch.cancellable and batch.cancellable.is_any_size else batch.result()

        when_all_end(outcomes, lambda: self._settle(future, result, self._transferring))
        return future

    def withdraw(self, receive: Transfer) -> Future[int]:
        """Starts to withdraw a receive from `post`. The future fails, or gives `NO_MATCH`, if it is too late."""
        cancel = cancelling(receive)
        with self._submitting:
            if receive in self._held_receives:
                self._held_receives.remove(receive)
                receive.outcome.set_result(NO_MATCH)
                cancel.outcome.set_result(self.session.rank)
            elif receive.outcome.done():
                cancel.outcome.set_result(NO_MATCH)
            else:
                try:
                    self.session.mailbox().post([cancel])
                except HcommError as error:
                    cancel.outcome.set_exception(error)
        return cancel.outcome

    def record(self) -> Future[None]:
        """A future that ends when all that is queued has, with the first error since the last `synchronize`."""
        with self._submitting:
            self.check_open()
            # One that has ended may still be listed, with an error that `synchronize` has raised already.
            earlier = [future for future in self._queued.copy() | self._transferring.copy() if not future.done()]
        return event_after(earlier, self._unseen_error)

    def wait(self, event: Future[None], timeout_s: float | None) -> Future[None]:
        """Queues a wait for `event`, which holds back everything that is queued after it."""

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
                future = self._enqueue(wait_in_turn)
            except Exception:
                self.waits.holding.pop()
                raise
            self._event_waits[future] = None
            future.add_done_callback(self._forget_wait)
            return future

    def _forget_wait(self, future: Future[None]) -> None:
        with self._submitting:
            del self._event_waits[future]

    def drain(self, timeout_s: float | None = None) -> None:
        """Waits for the queued collectives, and ignores their errors."""
        self._await(self._queued.copy(), timeout_s)

    def drain_calls(self) -> None:
        """Like `drain`, but not for waits for events that have no collective behind them."""
        with self._submitting:
            collectives = self._queued.copy().difference(self._event_waits)
        self._await(collectives)

    def await_held_transfers(self) -> None:
        """Waits until no event holds back a send or receive."""
        self._await({self._last_hold} if self._last_hold else set())

    def _await(self, futures: set[Future[Any]], timeout_s: float | None = None) -> None:
        if threading.current_thread() not in self._threads:
            concurrent.futures.wait(futures, timeout_s)

    def synchronize(self) -> None:
        concurrent.futures.wait(self._queued.copy() | self._transferring.copy())
        error, self._unseen_error, self.waits.failure = self._unseen_error, None, None
        if error:
            raise error

    def rebind(self, session: Session) -> None:
        """Moves to the next epoch's session, once every call of the last has ended. Their errors are forgotten."""

        def replace_lane(_: Lane) -> None:
            self.session, self._lane = session, session.lane(self._name)
            self._unseen_error = self.waits.failure = None
            self.forget_shortcuts()
            self._mailbox = None

        concurrent.futures.wait(self._queued.copy() | self._transferring.copy())
        self.run_in_turn(replace_lane)

    def is_on_our_stack(self) -> bool:
        """Whether this thread is in a signal handler that interrupted one of our blocking calls."""
        is_in_transfer = bool(self._mailbox and self._mailbox.is_in_interrupted_call)
        return self.is_in_use_here or is_in_transfer or is_on_stack(self, CallQueue.run, CallQueue.transfer)

    def close(self, reason: str) -> None:
        """Makes new calls raise ClosedError with `reason`. What is queued still runs."""
        with self._submitting:
            self.closed = self.closed or reason
            self.stop_worker()
            if len(self._threads) == 1:  # The worker could not be started, so it cannot stop the notifier.
                self._stop_notifier()
            self.forget_shortcuts()

    def join(self) -> None:
        """After `close`: waits for the collectives."""
        for thread in self._threads:
            thread.join()
        self.run_in_turn(lambda _: None)

    def _work(self) -> None:
        while self._work_once():
            pass
        self._stop_notifier()

    def _stop_notifier(self) -> None:
        self._is_worker_done = True
        self.wake_notifier()

    def _work_once(self) -> bool:
        """Runs the next job. It is a function of its own so that an idle worker keeps no array alive."""
        if not (entry := self.run_prepared_entries()):
            return False
        try:
            entry.result = self.run_in_turn(entry.job)
        except BaseException as error:
            entry.error = error
        self.finish(entry)
        self._settle_finished()
        return True

    def _settle_for_worker(self) -> None:
        """The notifier thread: completes the futures of calls that the worker ran without the GIL."""
        news = 0
        while not self._is_worker_done:
            news = self.await_finished(news)
            self._settle_finished()
        self._settle_finished()

    def _settle_finished(self) -> None:
        with self._settling:  # So that futures end in the order of their calls.
            while entry := self.pop_finished():
                self._settle(entry.future, entry.outcome, self._queued)

    def _settle(self, future: Future[T], outcome: Callable[[], T], unsettled: set[Future[Any]]) -> None:
        try:
            future.set_result(outcome())
        except BaseException as error:
            self._unseen_error = self._unseen_error or error
            future.set_exception(error)
        unsettled.discard(future)
