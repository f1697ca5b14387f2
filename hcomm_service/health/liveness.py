"""Keeps watch on O(log n) peers, and floods news over the same streams."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

from hcomm_proto.errors import ConnectError, NotFoundError, error_to_proto
from hcomm_proto.net.rpc import is_silence
from hcomm_proto.v1 import peer_pb2_grpc
from hcomm_proto.v1.peer_pb2 import Loss, News, Notice, WatchRequest
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.health.view import LivenessView
from hcomm_service.net import interceptor
from hcomm_service.net.dialing import CALL_FAILURES, reason_of

WATCH_METHOD = "/hcomm.v1.Peer/Watch"
# A rank that does not answer may have left in good order. This is how long its goodbye has to reach us.
NEWS_GRACE_S = 0.1
_FAREWELL_S_MAX = 0.5
_NOTICES_PER_MESSAGE = 256

# The news that `serve` writes on another rank. It fails with one of CALL_FAILURES.
Follow = Callable[[Peers, int], AsyncGenerator[News, None]]


async def follow_over_grpc(peers: Peers, peer: int) -> AsyncGenerator[News, None]:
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
    def __init__(self, peers: Peers, heard: Callable[[Notice], None], follow: Follow = follow_over_grpc) -> None:
        self.view = LivenessView(peers.rank, peers.size)
        self._peers = peers
        self._heard = heard
        self._follow = follow
        self._watches: dict[int, asyncio.Task[None]] = {}
        # Until these are done, a rank that left at once would leave a neighbour with no way to hear of it.
        self._not_yet_watched = self.view.to_watch()
        self._not_yet_watching = self.view.first_watchers()
        self._watcher_count = 0
        self._changed = asyncio.Event()
        self._closing = False

    async def start(self, timeout_s: float) -> bool:
        """True once our neighbours and we watch one another, or we have heard why not."""
        self._rewatch()
        view, has_met_before = self.view, self._peers.has_met_before
        return await self.until(
            lambda: not self.missing_neighbours() or view.heard_failure or (has_met_before and bool(view.losses)),
            timeout_s,
        )

    def missing_neighbours(self) -> set[int]:
        return {rank for rank in self._not_yet_watched | self._not_yet_watching if not self.view.is_gone(rank)}

    def publish(self, notice: Notice) -> None:
        if self.view.hear(notice):
            self._rewatch()
            self._heard(notice)
            self._announce_change()

    def keep_eye_on(self, stream: str | None, peer: int) -> None:
        self.view.awaited[stream] = peer
        self._rewatch()

    async def until(self, condition: Callable[[], bool], timeout_s: float | None = None) -> bool:
        """For conditions on what has been heard. Gives the condition's last value."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self._changed.wait()
        return condition()

    async def serve(self, request: WatchRequest, context: interceptor.RpcContext) -> None:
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
        self._closing = True
        self._announce_change()
        watches = list(self._watches.values())
        self._rewatch()
        await self.until(lambda: not self._watcher_count, _FAREWELL_S_MAX)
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
        wanted = set() if self._closing else self.view.to_watch()
        for peer in self._watches.keys() - wanted:
            self._watches.pop(peer).cancel()
        for peer in wanted - self._watches.keys():
            self._watches[peer] = asyncio.create_task(self._watch(peer))

    async def _watch(self, peer: int) -> None:
        established = False
        reason = "it stopped reporting"
        try:
            async with aclosing(self._follow(self._peers, peer)) as stream:
                async for news in stream:
                    established = True
                    self._note_neighbour(self._not_yet_watched, peer)
                    for notice in news.notices:
                        self.publish(notice)
        except CALL_FAILURES as failure:
            reason = reason_of(failure)
        if not established:
            await asyncio.sleep(NEWS_GRACE_S)  # The news cancels this task.
        if self._watches.get(peer) is not asyncio.current_task():
            return
        was_reachable = established or (self._peers.has_met_before and peer in self._not_yet_watched)
        if was_reachable or peer in self.view.awaited.values():
            self.publish(Notice(loss=Loss(rank=peer, reason=self._explain(reason))))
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

    def _explain(self, reason: str) -> str:
        if is_silence(reason):
            silence_s = self._peers.settings.liveness_timeout
            return f"it was silent for {silence_s:g} s (liveness_timeout): it is frozen, or its network is cut"
        return f"its process exited or was killed, or its network is cut ({reason})"
