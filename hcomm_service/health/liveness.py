"""Detects lost ranks, and tells every member about losses, departures, failures and suspensions.

Each rank watches O(log n) others: see `watch`. Each rank also streams every notice that it knows of to the ranks that
watch it, so a notice reaches everyone in O(log n) hops.

That alone would lose notices when many ranks leave together. So a rank that leaves first hands all its notices to the
next rank in the ring that is staying. A rank that finds another gone asks in the same place whether it left in good
order, and only then reports it lost.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from hcomm_proto.errors import ConnectError, HcommError, NotFoundError, ResourceError, error_to_proto, printable
from hcomm_proto.limits import HANDSHAKE_S
from hcomm_proto.v1.peer_pb2 import ExchangeReply, ExchangeRequest, Loss, News, Notice, WatchRequest
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.health.peer_client import PeerClient
from hcomm_service.health.view import LivenessView
from hcomm_service.health.watch import PROBE_S, Absence, Finding, Watch
from hcomm_service.net import interceptor
from hcomm_service.net.calls import shielded
from hcomm_service.net.dialing import CALL_FAILURES, is_absence
from hcomm_service.tasks import Tasks, at_most, cancel_all

# A rank that does not answer may have left in good order. This is how long its goodbye has to reach us by itself.
NEWS_GRACE_S = 0.1
# A rank that leaves tells its watchers first. If it hung up on one without a word, little can be learnt by asking.
_BRIEF_INQUIRY_S = 0.03
# After a silence, the rank that was asked may have been out of reach too, and the news be with a later one. This is how
# long it has to come round, as the watches open again.
_NEWS_AFTER_SILENCE_S = 1.0
# How long a rank that is leaving waits for its watchers to be sent the last news.
LAST_NEWS_S_MAX = 0.5
_NOTICES_PER_MESSAGE = 256
_EXCHANGE_TRIES = 3


class Liveness:
    """One member's watches on other ranks, and its service to those that watch it."""

    def __init__(
        self,
        peers: Peers,
        heard: Callable[[Notice], None],
        client: PeerClient | None = None,
        reopened: Callable[[int, str, bool], None] = lambda peer, reason, was_reset: None,
    ) -> None:
        """`heard` gets each new notice. `reopened` is told of each watch that has needed a new connection."""
        self.view = LivenessView(peers.rank, peers.size)
        self._peers = peers
        self._heard = heard
        self._reopened = reopened
        self._client = client or PeerClient(peers)
        self._watches: dict[int, asyncio.Task[None]] = {}
        self._tasks = Tasks()
        # The first watches, outgoing and incoming, that have yet to open. Joining waits for them: a rank that left
        # before they opened could not tell its neighbours that it had.
        self._not_yet_watched = self.view.to_watch()
        self._not_yet_watching = self.view.first_watchers()
        self._watchers: list[int] = []
        self._changed = asyncio.Event()
        self._is_growing = False
        self._closing = False

    async def start(self, timeout_s: float) -> bool:
        """Opens the first watches. Returns True once they are open both ways, or a failure says why they are not."""
        self._rewatch()
        view, is_reconfigured = self.view, self._peers.is_reconfigured
        return await self.until(
            lambda: not self.missing_neighbours() or view.heard_failure or (is_reconfigured and bool(view.losses)),
            timeout_s,
        )

    def missing_neighbours(self) -> set[int]:
        """The ranks that are not gone, but with which a first watch has yet to open."""
        return {rank for rank in self._not_yet_watched | self._not_yet_watching if not self.view.is_gone(rank)}

    def publish(self, *notices: Notice) -> None:
        """Records notices, from this rank or another, and passes those that are new on to the watchers."""
        is_changed = False
        for notice in filter(self.view.hear, notices):
            is_changed = True
            self._heard(notice)
        if is_changed:
            self._rewatch()
            self._announce_change()

    def watch_awaited(self, stream: str | None, peer: int) -> None:
        """Also watches `peer`, which `stream` is stalled on. All the ranks that watched it may have left."""
        self.view.awaited[stream] = peer
        self._rewatch()

    def note_growing(self, is_growing: bool) -> None:
        """During a grow, a rank that is not there may be in the next epoch already. The coordinator finds the dead."""
        self._is_growing = is_growing
        self._announce_change()

    async def until(self, condition: Callable[[], bool], timeout_s: float | None = None) -> bool:
        """Waits until `condition`, which depends on the notices, holds or time is up. Returns its last value."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self._changed.wait()
        return condition()

    async def serve(self, request: WatchRequest, context: interceptor.RpcContext) -> None:
        """Serves another rank's `Watch` call: sends it every notice so far, and then each new one."""
        self._check_stamp(request.stamp)
        self._note_neighbour(self._not_yet_watching, request.rank)
        self._watchers.append(request.rank)
        sent = 0
        try:
            while True:
                batch = self.view.notices[sent : sent + _NOTICES_PER_MESSAGE]
                sent += len(batch)
                await shielded(context.write(News(notices=batch)))
                await self.until(lambda: sent < len(self.view.notices) or self._closing)  # noqa: B023
                if sent == len(self.view.notices):
                    return  # A stream that ends well keeps its last messages for a watcher that reads late.
        finally:
            self._watchers.remove(request.rank)
            self._announce_change()

    def exchange(self, request: ExchangeRequest) -> ExchangeReply:
        """Serves another rank's `Exchange` call."""
        self._check_stamp(request.stamp)
        self.publish(*request.notices)
        return ExchangeReply(notices=self.view.notices_beyond(request.notices))

    async def inquire(self, ranks: Iterable[int], timeout_s: float = HANDSHAKE_S) -> None:
        """Fetches the notices that those ranks handed over, if they left in good order."""
        unexplained = set(ranks) - self.view.departures
        # Ranks that follow each other in the ring hand over to the same one.
        lasts = [rank for rank in unexplained if next(self.view.successors(rank), None) not in unexplained]
        await at_most(asyncio.gather(*map(self._exchange_after, lasts)), timeout_s)

    async def hand_over(self, timeout_s: float) -> None:
        """Gives this rank's notices, which must include its departure, to a rank that is staying."""
        ways = [self._exchange_after(self._peers.rank), *map(self._tell_watcher, self._watchers)]
        attempts = [asyncio.create_task(way) for way in ways]
        try:
            await asyncio.wait(attempts, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel_all(attempts)

    async def close(self) -> None:
        """Stops watching, and gives this rank's watchers a moment to get its last notices."""
        self._closing = True
        self._announce_change()
        self._rewatch()
        await self.until(lambda: not self._watchers, LAST_NEWS_S_MAX)
        await self._tasks.join()

    def _check_stamp(self, stamp: int) -> None:
        if stamp != self._peers.membership.stamp:
            raise NotFoundError("that rank went on with others")

    def _note_neighbour(self, missing: set[int], rank: int) -> None:
        if rank in missing:
            missing.remove(rank)
            if not self.missing_neighbours():
                self._announce_change()

    def _announce_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _exchange_after(self, rank: int) -> None:
        """Exchanges notices with the ranks after `rank`, one by one, until one of them is staying.

        If one is slow to answer, as when it is frozen, the next is asked too.
        """
        attempts: dict[asyncio.Task[bool], int] = {}
        successors = self.view.successors(rank)
        try:
            while (peer := next(successors, None)) is not None or any(map(self.view.carries_news, attempts.values())):
                if peer is not None:
                    attempts[self._tasks.spawn(self._exchange_with(peer))] = peer
                done, _ = await asyncio.wait(attempts, timeout=PROBE_S, return_when=asyncio.FIRST_COMPLETED)
                if any(attempt.result() and self.view.carries_news(attempts[attempt]) for attempt in done):
                    return
                attempts = {attempt: peer for attempt, peer in attempts.items() if attempt not in done}
        finally:
            for attempt in attempts:
                attempt.cancel()

    async def _tell_watcher(self, watcher: int) -> None:
        """Returns once a watcher that is staying has the notices, or is only too busy to answer.

        A busy one will find them waiting on its own call. One that is paused or cut off may not: its call can time out.
        """
        while True:
            await asyncio.sleep(PROBE_S)
            with suppress(*CALL_FAILURES):
                async with asyncio.timeout(PROBE_S):
                    await self._client.probe(watcher)
                await at_most(self._exchange_with(watcher), PROBE_S)
                if watcher in self._watchers and self.view.carries_news(watcher):
                    return

    async def _exchange_with(self, peer: int) -> bool:
        """Returns whether the peer answered."""
        for _ in range(_EXCHANGE_TRIES):
            try:
                notices = await self._client.exchange(peer, self.view.notices)
            except CALL_FAILURES as failure:
                if is_absence(failure):
                    break
            else:
                self.publish(*notices)
                return True
        return False

    def _rewatch(self) -> None:
        """Opens and closes watches to match the ranks that the view says to watch."""
        wanted = set() if self._closing else self.view.to_watch()
        for peer in self._watches.keys() - wanted:
            self._watches.pop(peer).cancel()
        for peer in wanted - self._watches.keys():
            self._watches[peer] = self._tasks.spawn(self._watch(peer))

    async def _watch(self, peer: int) -> None:
        """Follows one peer's news. If it cannot be reached and has not left, reports it as lost or unreachable.

        The task is cancelled as soon as the peer's departure or loss is heard of.
        """
        view, watch = self.view, Watch(self._client, peer, self._peers.settings.liveness_timeout)
        while True:
            finding = await watch.run(partial(self._on_news, peer), partial(self._reopened, peer))
            is_first = peer in self._not_yet_watched
            # With a shortage at either end, a new call fails between healthy ranks. Those that are open still judge.
            is_short = finding.absence is Absence.UNKNOWN or peer in view.shortages
            if watch.has_opened or is_first or finding.absence is Absence.ENDED or not is_short:
                break
        if not watch.has_opened:
            await asyncio.sleep(NEWS_GRACE_S)
        is_needed = watch.has_opened or is_first or peer in view.awaited.values()
        if is_needed and finding.absence is Absence.ENDED and not view.is_gone(peer):
            await self.until(lambda: not self._is_growing)
            await self.inquire([peer], _BRIEF_INQUIRY_S if watch.was_hung_up_on else HANDSHAKE_S)
            if watch.has_opened and not watch.was_hung_up_on:
                await self.until(partial(view.is_gone, peer), _NEWS_AFTER_SILENCE_S)
        refusal = None
        if is_needed and finding.absence is Absence.ENDED and watch.rejection:
            refusal = await self._peers.certificate_error(peer, watch.rejection)
        if self._watches.get(peer) is not asyncio.current_task():
            return
        view.unanswering.add(peer)
        del self._watches[peer]
        if is_needed and not view.is_gone(peer):
            is_joining = is_first and not self._peers.is_reconfigured
            self.publish(_failure(refusal) if refusal else self._report(peer, finding, is_joining=is_joining))
        self._rewatch()

    def _on_news(self, peer: int, news: News) -> None:
        self._note_neighbour(self._not_yet_watched, peer)
        self.publish(*news.notices)

    def _report(self, peer: int, finding: Finding, *, is_joining: bool) -> Notice:
        """The notice about a peer that this rank needs, and cannot reach."""
        peers = self._peers
        if finding.absence is Absence.UNKNOWN:
            return _failure(ResourceError(f"{peers.name(peers.rank)} has {finding.reason}", [peers.rank]))
        if is_joining:
            complaint = (
                f"rank {peers.rank} cannot reach {peers.name(peer)} at {peers.callee(peer).address} ({finding.reason})"
                "; if it is running, open that port, or set `listen` and `advertise` there to an address that works"
            )
            return _failure(ConnectError(complaint, [peer]))
        if finding.absence is Absence.ENDED:
            reason = f"its process exited or was killed, or its network is cut ({finding.reason})"
        else:
            silence_s = peers.settings.liveness_timeout
            reason = f"it was silent for {silence_s:g} s (liveness_timeout): it is frozen, or its network is cut"
            if peer in self.view.shortages:
                reason += f", or it cannot answer because it has {printable(self.view.shortages[peer])}"
        return Notice(loss=Loss(rank=peer, reason=reason))


def _failure(error: HcommError) -> Notice:
    return Notice(failure=error_to_proto(error))
