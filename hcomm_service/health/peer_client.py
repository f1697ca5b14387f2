"""The calls that liveness makes to other members. Tests put a simulated network in its place."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from hcomm_proto.v1.peer_pb2 import ExchangeReply, ExchangeRequest, News, Notice, WatchRequest
from hcomm_proto.v1.peer_pb2_grpc import PeerStub
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.net.calls import replies_to, reply_to

WATCH_METHOD = "/hcomm.v1.Peer/Watch"
EXCHANGE_METHOD = "/hcomm.v1.Peer/Exchange"


class PeerClient:
    """Each method opens a new connection, and fails with one of `CALL_FAILURES`."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers

    async def probe(self, peer: int) -> None:
        """Returns once the peer's process has answered, which it does even while it holds its GIL."""
        await self._peers.callee(peer).probe()

    async def follow(self, peer: int, silence_s: float) -> AsyncGenerator[News, None]:
        """Yields the news that the peer's `Liveness.serve` writes. It fails if the peer is silent for `silence_s`."""
        request = WatchRequest(rank=self._peers.rank, stamp=self._peers.membership.stamp)
        async with (
            self._peers.callee(peer).call(WATCH_METHOD, silence_s) as (channel, metadata),
            aclosing(replies_to(PeerStub(channel).Watch(request, metadata=metadata))) as replies,
        ):
            async for news in replies:
                yield news

    async def exchange(self, peer: int, notices: Sequence[Notice]) -> Sequence[Notice]:
        """Gives `notices` to the peer's `Liveness.exchange`, and returns those that it has besides."""
        request = ExchangeRequest(stamp=self._peers.membership.stamp, notices=notices)
        async with self._peers.callee(peer).call(EXCHANGE_METHOD) as (channel, metadata):
            reply: ExchangeReply = await reply_to(PeerStub(channel).Exchange(request, metadata=metadata))
        return reply.notices
