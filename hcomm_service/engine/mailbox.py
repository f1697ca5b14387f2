"""The lane of sends and receives. A blocked caller advances it itself, and a thread of its own does so otherwise."""

import concurrent.futures
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from hcomm_proto.errors import HcommError
from hcomm_proto.parts import Transfer
from hcomm_proto.v1.peer_pb2 import TransferReport
from hcomm_service.engine.context import Context, Symptom, Trouble
from hcomm_service.engine.exchange import Exchange, failure_in
from hcomm_service.links.group import LinkGroup

# After a blocking call, the thread stands back this long: the next call then needs no hand-over.
STAND_BACK_S = 0.05


class Mailbox:
    def __init__(self, context: Context, group: LinkGroup) -> None:
        # Set when all is sent after `leave`, or failed after `fail`.
        self.finished = threading.Event()
        self._context = context
        self._group = group
        self._exchange = Exchange(context, group)
        self._posted: deque[Transfer] = deque()
        self._turn = threading.Lock()
        self._needed = threading.Event()
        self._caller_came = False
        self._leaving = False
        self._failure: HcommError | None = None
        self._failed = threading.Event()
        threading.Thread(target=self._serve, name="hcomm-mailbox", daemon=True).start()

    def post(self, transfers: Sequence[Transfer]) -> None:
        self._posted.extend(transfers)
        self._summon()
        if self.finished.is_set():
            self._refuse_posted()

    def transfer(self, transfers: Sequence[Transfer]) -> None:
        self._caller_came = True
        try:
            if self._leaving or self._failure or not self._advance_here(transfers):
                self.post(transfers)
                concurrent.futures.wait([transfer.outcome for transfer in transfers])
        except BaseException as error:
            self._context.report(Trouble(Symptom.INTERRUPT, str(transfers[0]), None, detail=repr(error)))
            self.finished.wait()
            raise

    def is_idle(self) -> bool:
        return self.finished.is_set() and not self._turn.locked()

    def peer_left(self, peer: int) -> None:
        self._exchange.departed.add(peer)
        self._group.wake()

    def leave(self) -> None:
        self._leaving = True
        self._summon()

    def fail(self, error: HcommError) -> None:
        self._failure = error
        self._failed.set()
        self.post([])  # If the thread has ended, this refuses what came after.

    def report(self) -> TransferReport | None:
        """From any thread."""
        if oldest := self._exchange.oldest():
            transfer, started_s = oldest
            peers = [] if transfer.peer is None else [transfer.peer]
            return TransferReport(description=str(transfer), waiting_for=peers, waited=time.monotonic() - started_s)
        return None

    def _advance_here(self, transfers: Sequence[Transfer]) -> bool:
        """False if another thread has the turn."""
        got_turn: list[bool] = []
        try:
            # Takes the lock and notes that in one step: Ctrl-C between the two would leave it taken for ever.
            got_turn.extend(map(self._turn.acquire, (False,)))
            if not got_turn[0]:
                return False
            self._posted.extend(transfers)
            pending = self._exchange.pending
            self._advance_until(lambda: not self._posted and pending.keys().isdisjoint(transfers), spin=True)
            needs_thread = self._exchange.busy
        finally:
            if True in got_turn:
                self._turn.release()
        if needs_thread:
            self._needed.set()
        return True

    def _summon(self) -> None:
        self._needed.set()
        self._group.wake()

    def _serve(self) -> None:
        while not self.finished.is_set():
            if not self._needed.wait(STAND_BACK_S) and self._caller_came:
                self._caller_came = False
                continue
            with self._turn:
                self._needed.clear()
                try:
                    self._advance_until(self._thread_may_rest, spin=False)
                except Exception as error:
                    self._context.report(Trouble(Symptom.INTERRUPT, "a send or receive", None, detail=repr(error)))
                    self._failed.wait()
                if self._failure:
                    self._exchange.fail_all(self._failure)
                if self._failure or (self._exchange.leaving and not self._exchange.busy):
                    self.finished.set()
        self._refuse_posted()

    def _thread_may_rest(self) -> bool:
        if self._posted or self._exchange.busy:
            return False
        return self._exchange.leaving if self._leaving else self._caller_came

    def _advance_until(self, done: Callable[[], bool], *, spin: bool) -> None:
        exchange = self._exchange
        self._advance()
        while not done():
            if self._failure:
                exchange.fail_all(self._failure)
                self._refuse_posted()
                return
            self._group.wait(
                lambda: self._advance() or done(),
                exchange.open_links,
                exchange.check_waiting,
                spin=spin or bool(exchange.oldest()),
            )

    def _advance(self) -> bool:
        if self._failure:
            return True
        progressed = bool(self._posted)
        while self._posted:
            self._exchange.start(self._posted.popleft())
        if self._leaving and not self._exchange.leaving:
            self._exchange.leave()
            progressed = True
        return self._exchange.advance() or progressed

    def _refuse_posted(self) -> None:
        while self._failure:
            try:
                transfer = self._posted.popleft()
            except IndexError:
                return
            transfer.outcome.set_exception(failure_in(transfer, self._context.geometry.rank, self._failure))
