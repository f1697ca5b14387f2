"""Gives a member's grpc links their streams: the first ones, and a new one whenever one fails.

Both go the same way, as for tcp links. The dialler states how many frames it has, and the acceptor answers with the
same about itself. Either end may dial. Only the dialler of a stream pings, so it is the one to notice an outage.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import NamedTuple, Self

import grpc

from hcomm_proto import clock
from hcomm_proto.limits import HANDSHAKE_S
from hcomm_proto.net import rpc
from hcomm_proto.v1.link_pb2 import Chunk
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.links.chunks import BadChunkError, decode_notice
from hcomm_service.links.group import LinkGroup
from hcomm_service.links.grpc_link import STREAM_CLOSED, ChunkStream, GrpcLink, Pump
from hcomm_service.links.windows import holds
from hcomm_service.membership.reconnections import CONNECT_S, BusyError, Reconnections, connect_timeouts_s
from hcomm_service.membership.shortages import Shortages
from hcomm_service.net import interceptor
from hcomm_service.net.calls import end_call, shielded
from hcomm_service.net.dialing import CALL_FAILURES
from hcomm_service.tasks import Tasks, cancel_all

STREAM_METHOD = "/hcomm.v1.Link/Stream"
_KEYS = "hcomm-lane", "hcomm-rank", "hcomm-stamp", "hcomm-received", "hcomm-serial"
_DIGITS_MAX = 18
# A stream that falls silent within this many ping timeouts may only be slow, with its pings queued behind its frames.
_SHORT_LIFE_TIMEOUTS = 5


class Offer(NamedTuple):
    """What a dialler says in its call's metadata."""

    lane_id: int
    rank: int
    stamp: int
    received_count: int
    serial: int

    @classmethod
    def of(cls, context: interceptor.RpcContext) -> Self | None:
        numbers = [rpc.metadata_value(context.invocation_metadata(), key) or "0" for key in _KEYS]
        is_valid = all(number.isdecimal() and len(number) <= _DIGITS_MAX for number in numbers)
        return cls._make(map(int, numbers)) if is_valid else None

    def metadata(self) -> rpc.Metadata:
        return tuple(zip(_KEYS, map(str, self), strict=True))


async def decline(context: interceptor.RpcContext, *, is_closed: bool) -> None:
    """Turns a dialler down: for good if `is_closed`, and otherwise because this rank's own attempt stands."""
    if is_closed:
        await shielded(context.write(Chunk(is_closed=True).SerializeToString()))
    else:
        context.set_code(grpc.StatusCode.ALREADY_EXISTS)
        context.set_details("this rank's own attempt at the link stands")


class GrpcLinks:
    """One member's grpc links."""

    def __init__(self, peers: Peers, reconnections: Reconnections, shortages: Shortages) -> None:
        self.peers = peers
        self.reconnections = reconnections
        self.tasks = Tasks()
        self._shortages = shortages
        self._keepers: dict[tuple[int, int], StreamKeeper] = {}

    async def dial(self, group: LinkGroup, peer: int) -> None:
        """Makes one attempt at a new link. It returns also if the peer declines, because its own attempt stands."""
        link = GrpcLink(peer, group)
        keeper = StreamKeeper(self, link.pump, group.lane_id)
        try:
            await keeper.offer(lambda: self._add(group, link, keeper))
        finally:
            if not holds(group, link):
                link.pump.stop()
                link.close()

    def find(self, offer: Offer) -> "StreamKeeper | None":
        is_ours = offer.stamp == self.peers.membership.stamp
        return self._keepers.get((offer.lane_id, offer.rank)) if is_ours else None

    def add_accepted(self, group: LinkGroup, peer: int) -> "StreamKeeper":
        """Makes a link that `peer` has dialled. The result's `answer` must follow."""
        link = GrpcLink(peer, group)
        self._add(group, link, keeper := StreamKeeper(self, link.pump, group.lane_id))
        return keeper

    async def close(self) -> None:
        for keeper in self._keepers.values():
            keeper.pump.stop("this rank has left")
        self._keepers.clear()
        await self.tasks.cancel()

    def _add(self, group: LinkGroup, link: GrpcLink, keeper: "StreamKeeper") -> None:
        if link.peer in group.links:
            link.pump.stop()  # At once, or it would acknowledge frames that the other link needs.
        else:
            self._keepers[group.lane_id, link.peer] = keeper
            link.pump.report_shortage = self._shortages.report
            group.add(link)


class StreamKeeper:
    """Keeps one `Pump` supplied with a stream."""

    def __init__(self, owner: GrpcLinks, pump: Pump, lane_id: int) -> None:
        self.pump = pump
        self._owner = owner
        self._lane_id = lane_id
        # Each new stream gets a higher serial number. The peer has certainly seen the last that we dialled.
        self._serial = self._dialled_serial = 0
        self._is_offering = False
        self._ping_timeout_s = CONNECT_S
        self._attached_at_s = 0.0  # On the monotonic clock.
        self._reason = ""
        self._redialling: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()

    async def offer(self, accepted: Callable[[], None] = lambda: None) -> bool:
        """Dials, and returns whether the peer answered with a stream or with the link's end. It may also decline."""
        answered: asyncio.Future[bool] = self._loop.create_future()
        calling = self._owner.tasks.spawn(self._call(answered, accepted))
        try:
            return await answered
        finally:
            if answered.cancelled():
                calling.cancel()

    async def answer(self, context: interceptor.RpcContext, offer: Offer) -> None:
        """Serves a dialler's call. If both ends have stated their position at once, the lower rank's attempt wins."""
        ours_wins = self._is_offering and self._owner.peers.rank < self.pump.peer
        is_stale = offer.serial < self._dialled_serial or not self.pump.can_resume(offer.received_count)
        if self.pump.is_closed:
            await shielded(context.write(self.pump.position().SerializeToString()))
        elif ours_wins or is_stale:
            self._redial_if_needed()
            await decline(context, is_closed=False)
        else:
            if self._redialling:
                self._redialling.cancel()
                self._redialling = None
            else:
                self._reason = "the other end dialled again"
            await self._carry(context, offer.received_count, max(self._serial, offer.serial) + 1)

    async def _call(self, answered: asyncio.Future[bool], accepted: Callable[[], None]) -> None:
        """Makes one call, which outlives the attempt that waits for `answered`."""
        peers, start_s = self._owner.peers, self._loop.time()
        try:
            async with AsyncExitStack() as held:
                callee = peers.callee(self.pump.peer)
                channel, proof = await held.enter_async_context(callee.call(STREAM_METHOD, self._ping_timeout_s))
                received_count = self.pump.position().received_count
                offer = Offer(self._lane_id, peers.rank, peers.membership.stamp, received_count, self._serial)
                open_stream: grpc.aio.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(STREAM_METHOD)
                stream = open_stream(metadata=proof + offer.metadata())
                held.callback(end_call, stream)
                answer = await self._read_answer(stream)
                if answered.done():
                    return
                if answer and answer.is_closed:
                    self.pump.hear_closed(answer)
                if not answer or self.pump.is_closed or self._serial != offer.serial:
                    answered.set_result(self.pump.is_closed)
                    return
                if not self.pump.can_resume(answer.received_count, answer.consumed_count):
                    raise ConnectionError("it asked for frames that it had acknowledged, or that were never sent")
                accepted()
                answered.set_result(True)
                if not self.pump.is_closed:
                    self._dialled_serial = answer.serial
                    await self._carry(stream, answer.received_count, answer.serial, answer.consumed_count)
                    self._adapt_ping_timeout(start_s, was_silent=self.pump.was_silent)
        except Exception as failure:
            is_silent = isinstance(failure, CALL_FAILURES) and rpc.classify(failure) is rpc.TransportFailure.SILENCE
            self._adapt_ping_timeout(start_s, was_silent=is_silent)
            with suppress(asyncio.InvalidStateError):
                answered.set_exception(failure)
        finally:
            answered.cancel()

    async def _read_answer(self, stream: ChunkStream) -> Chunk | None:
        """The acceptor's first chunk, or None if it declines."""
        self._is_offering = True
        try:
            if isinstance(chunk := await shielded(stream.read()), bytes):
                return decode_notice(chunk)
            raise ConnectionResetError(STREAM_CLOSED)
        except BadChunkError as error:
            raise ConnectionError(str(error)) from None
        except grpc.aio.AioRpcError as failure:
            if failure.code() != grpc.StatusCode.ALREADY_EXISTS:
                raise
            return None
        finally:
            self._is_offering = False

    async def _carry(self, stream: ChunkStream, received_count: int, serial: int, consumed_count: int = 0) -> None:
        if self._serial:
            # A stream that timed out while this rank was paused is no fault of the network.
            paused_s = clock.paused_since_s(max(self._attached_at_s, time.monotonic() - HANDSHAKE_S))
            level = logging.INFO if paused_s else logging.WARNING
            self._owner.reconnections.note("grpc", self.pump.peer, self._reason, level)
        self._serial, self._attached_at_s = serial, time.monotonic()
        try:
            await self.pump.carry(stream, received_count, serial, consumed_count)
        finally:
            self._redial_if_needed()

    def _adapt_ping_timeout(self, start_s: float, *, was_silent: bool) -> None:
        """It starts short, so that an outage is noticed before TCP has backed off far. A slow link needs more."""
        is_slow = was_silent and self._loop.time() - start_s < _SHORT_LIFE_TIMEOUTS * self._ping_timeout_s
        timeout_s = min(self._ping_timeout_s * (2 if is_slow else 0.5), self._owner.peers.settings.liveness_timeout)
        self._ping_timeout_s = max(timeout_s, CONNECT_S)

    def _redial_if_needed(self) -> None:
        if self.pump.needs_stream and not self._redialling:
            self._redialling = self._owner.tasks.spawn(self._redial())

    async def _redial(self) -> None:
        while self.pump.needs_stream:
            probes: list[asyncio.Task[None]] = []
            self._reason, attempt = self.pump.failure, partial(self._attempt, connect_timeouts_s(), probes)
            try:
                if failure := await self._owner.reconnections.redial(self.pump.peer, attempt):
                    self.pump.give_up(f"{self._reason}, and {failure}")
            finally:
                await cancel_all(probes)
        self._redialling = None

    async def _probe(self, timeout_s: float, probes: list[asyncio.Task[None]]) -> None:
        """The oldest of `probes` goes on, since TLS to a far or busy peer needs more time than one attempt has."""
        probes.append(asyncio.create_task(self._owner.peers.callee(self.pump.peer).probe()))
        done, _ = await asyncio.wait(probes, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        failures = [probe.exception() for probe in done]
        kept_count = 0 if None in failures or probes[0] in done else 1
        await cancel_all(probes[kept_count:])
        del probes[kept_count:]
        if None not in failures:
            raise next(filter(None, failures), TimeoutError())

    async def _attempt(self, timeouts_s: Iterator[float], probes: list[asyncio.Task[None]]) -> None:
        """The probe needs no GIL at the other end, and so tells a peer that is out of reach from one that is busy."""
        if not self.pump.needs_stream:
            return
        await self._probe(next(timeouts_s), probes)
        with suppress(TimeoutError):
            async with asyncio.timeout(max(HANDSHAKE_S, 2 * self._ping_timeout_s)):
                if await self.offer():
                    return
        raise BusyError
