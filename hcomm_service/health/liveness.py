"""Detects lost ranks, and tells every member about losses, departures, failures and suspensions.

Each rank watches O(log n) others, by keeping a `Watch` call open to each. gRPC's pings on that call are the heartbeat:
if the call fails, and the peer has not said goodbye, the peer is lost. Each rank also streams every notice that it
knows of to the ranks that watch it, so a notice reaches everyone in O(log n) hops.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

from hcomm_proto.errors import ConnectError, NotFoundError, error_to_proto
from hcomm_proto.net.rpc import TransportFailure, classify
from hcomm_proto.v1 import peer_pb2_grpc
from hcomm_proto.v1.peer_pb2 import Loss, News, Notice, WatchRequest
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.health.view import LivenessView
from hcomm_service.net import interceptor
from hcomm_service.net.dialing import CALL_FAILURES, reason_of

WATCH_METHOD = "/hcomm.v1.Peer/Watch"
# A rank that does not answer may have left in good order. This is how long its goodbye has to reach us.
NEWS_GRACE_S = 0.1
# How long a rank that is leaving waits for its watchers to be sent the last news.
_LAST_NEWS_S_MAX = 0.5
_NOTICES_PER_MESSAGE = 256

# Opens a watch on a rank, and yields the news that its `Liveness.serve` writes. It fails with one of CALL_FAILURES.
Follow = Callable[[Peers, int], AsyncGenerator[News, None]]


async def follow_over_grpc(peers: Peers, peer: int) -> AsyncGenerator[News, None]:
    """Watches `peer`, and yields its news until the call ends."""
    request = WatchRequest(rank=peers.rank, stamp=peers.membership.stamp)
    async with peers.callee(peer).call(WATCH_METHOD) as (channel, metadata):
        call = peer_pb2_grpc.PeerStub(channel).Watch(request, metadata=metadata)
        while True:
            # grpcio leaks a message whose read is cancelled as it arrives, which is how most watches end.
            reading = asyncio.ensure_future(call.read())
            try:
                news = await asyncio.shield(reading)
            except asyncio.CancelledError:
                call.cancel()
                await asyncio.gather(reading, return_exceptions=True)
                raise
            if not isinstance(news, News):
                return
            yield news


class Liveness:
    """One member's watches on other ranks, and its service to those that watch it. `heard` gets each new notice."""

    def __init__(self, peers: Peers, heard: Callable[[Notice], None], follow: Follow = follow_over_grpc) -> None:
        self.view = LivenessView(peers.rank, peers.size)
        self._peers = peers
        self._heard = heard
        self._follow = follow
        self._watches: dict[int, asyncio.Task[None]] = {}
        # The first watches, outgoing and incoming, that have yet to open. Joining waits for them: a rank that left
        # before they opened could not tell its neighbours that it had.
        self._not_yet_watched = self.view.to_watch()
        self._not_yet_watching = self.view.first_watchers()
        self._watcher_count = 0
        self._changed = asyncio.Event()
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

    def publish(self, notice: Notice) -> None:
        """Records a notice, from this rank or another, and passes it on to the watchers if it is new."""
        if self.view.hear(notice):
            self._rewatch()
            self._heard(notice)
            self._announce_change()

    def watch_awaited(self, stream: str | None, peer: int) -> None:
        """Also watches `peer`, which `stream` is stalled on. All the ranks that watched it may have left."""
        self.view.awaited[stream] = peer
        self._rewatch()

    async def until(self, condition: Callable[[], bool], timeout_s: float | None = None) -> bool:
        """Waits until `condition`, which depends on the notices, holds or time is up. Returns its last value."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self._changed.wait()
        return condition()

    async def serve(self, request: WatchRequest, context: interceptor.RpcContext) -> None:
        """Serves another rank's `Watch` call: sends it every notice so far, and then each new one."""
        if request.stamp != self._peers.membership.stamp:
            raise NotFoundError("that rank went on with others")
        self._note_neighbour(self._not_yet_watching, request.rank)
        self._watcher_count += 1
        sent = 0
        try:
            while True:
                batch = self.view.notices[sent : sent + _NOTICES_PER_MESSAGE]
                sent += len(batch)
                await context.write(News(notices=batch))
                await self.until(lambda: sent < len(self.view.notices) or self._closing)  # noqa: B023
                if sent == len(self.view.notices):
                    return  # A stream that ends well keeps its last messages for a watcher that reads late.
        finally:
            self._watcher_count -= 1
            self._announce_change()

    async def close(self) -> None:
        """Stops watching, and gives this rank's watchers a moment to get its last notices."""
        self._closing = True
        self._announce_change()
        watches = list(self._watches.values())
        self._rewatch()
        await self.until(lambda: not self._watcher_count, _LAST_NEWS_S_MAX)
        await asyncio.gather(*watches, return_exceptions=True)

    def _note_neighbour(self, missing: set[int], rank: int) -> None:
        if rank in missing:
            missing.remove(rank)
            if not self.missing_neighbours():
                self._announce_change()

    def _announce_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _rewatch(self) -> None:
        """Opens and closes watches to match the ranks that the view says to watch."""
        wanted = set() if self._closing else self.view.to_watch()
        for peer in self._watches.keys() - wanted:
            self._watches.pop(peer).cancel()
        for peer in wanted - self._watches.keys():
            self._watches[peer] = asyncio.create_task(self._watch(peer))

    async def _watch(self, peer: int) -> None:
        """Follows one peer's news. When the call ends, reports the peer as lost or unreachable, unless it has left."""
        established = False
        reason, kind = "it stopped reporting", TransportFailure.OTHER
        try:
            async with aclosing(self._follow(self._peers, peer)) as stream:
                async for news in stream:
                    established = True
                    self._note_neighbour(self._not_yet_watched, peer)
                    for notice in news.notices:
                        self.publish(notice)
        except CALL_FAILURES as failure:
            reason, kind = reason_of(failure), classify(failure)
        if not established:
            await asyncio.sleep(NEWS_GRACE_S)  # If its goodbye arrives meanwhile, this task is cancelled.
        if self._watches.get(peer) is not asyncio.current_task():
            return
        was_reachable = established or (self._peers.is_reconfigured and peer in self._not_yet_watched)
        if was_reachable or peer in self.view.awaited.values():
            self.publish(Notice(loss=Loss(rank=peer, reason=self._explain(kind, reason))))
            return
        if peer in self._not_yet_watched:
            address = self._peers.callee(peer).address
            error = ConnectError(
                f"rank {self._peers.rank} cannot reach {self._peers.name(peer)} at {address} ({reason}); "
                "if it is running, open that port, or set `listen` and `advertise` there to an address that works",
                [peer],
            )
            self.publish(Notice(failure=error_to_proto(error)))
        self.view.unanswering.add(peer)
        self._rewatch()

    def _explain(self, kind: TransportFailure, reason: str) -> str:
        """Why a rank is taken to be lost, for the error message."""
        if kind is TransportFailure.SILENCE:
            silence_s = self._peers.settings.liveness_timeout
            return f"it was silent for {silence_s:g} s (liveness_timeout): it is frozen, or its network is cut"
        return f"its process exited or was killed, or its network is cut ({reason})"
