"""The pump between a grpc stream and the engine's ring, with both sides played by the test."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from fuzz.rig import LANE_ID, Rig
from hcomm_proto.ipc.regions import Region
from hcomm_proto.v1.link_pb2 import Chunk
from hcomm_service.links.chunks import decode_frame, encode_frame
from hcomm_service.links.frames import HEADER
from hcomm_service.links.grpc_link import GrpcLink
from hcomm_service.links.link import LinkClosedError, Mode

LARGE = bytes(20_000)
CHUNKS = 5  # One more than the window holds.


def header_of(payload):
    return HEADER.pack(0, LANE_ID, 0, b"", 0, 0, len(payload), 0)


async def let_the_pump_run():
    """It waits for nothing but its socket, so some turns of the loop take it as far as it can go."""
    for _ in range(100):
        await asyncio.sleep(0)


async def test_the_pump_notices_room_that_came_along_with_a_new_region():
    incoming, received = asyncio.Queue(), []

    def receive_all():
        while link.try_read_into(target := bytearray(len(LARGE))):
            received.append(target)

    class Stream:
        read = incoming.get

        async def write(self, chunk):
            """During the first frame's write, the engine empties the ring and sends its first large frame."""
            if not received and decode_frame(chunk):
                receive_all()
                assert link.try_send(header_of(LARGE), LARGE, Mode.CAPTURE)

    with Rig(2) as rig:
        group = rig.lane(0).group
        group.add(link := GrpcLink(1, group))
        pump = asyncio.create_task(link.pump.carry(Stream(), 0))
        for _ in range(CHUNKS):
            incoming.put_nowait(encode_frame(header_of(LARGE), LARGE))
        await let_the_pump_run()
        assert link.try_send(header_of(b""), None, Mode.CAPTURE)
        await let_the_pump_run()
        receive_all()
        incoming.put_nowait(None)
        link.poison()
        await pump
        link.pump.stop()
    assert received == [LARGE] * CHUNKS


class Peer:
    """The far end of a stream, which a pump carries from the start."""

    def __init__(self, pump, received_count=0):
        self.incoming, self.chunks = asyncio.Queue(), []
        self.read, self.send = self.incoming.get, self.incoming.put_nowait
        self.carrying = asyncio.create_task(pump.carry(self, received_count))

    async def write(self, chunk):
        self.chunks.append(Chunk.FromString(chunk))

    async def payloads(self):
        await let_the_pump_run()
        return [chunk.payload for chunk in self.chunks if chunk.header]

    async def say(self, **fields):
        self.send(Chunk(**fields).SerializeToString())
        await let_the_pump_run()


@asynccontextmanager
async def new_link():
    with Rig(2) as rig:
        group = rig.lane(0).group
        group.add(link := GrpcLink(1, group))
        try:
            yield link, group
        finally:
            link.pump.stop()
            await let_the_pump_run()


async def test_a_new_stream_goes_on_after_what_the_peer_has_and_repeats_the_end():
    payloads = [b"a", b"b", b"c"]
    async with new_link() as (link, _):
        first = Peer(link.pump)
        for payload in payloads:
            assert link.try_send(header_of(payload), payload, Mode.CAPTURE)
        assert not link.finish()
        assert await first.payloads() == payloads and first.chunks[-1].is_last
        await first.say(consumed_count=1)
        assert [link.pump.can_resume(count) for count in range(5)] == [False, True, True, True, False]
        assert [link.pump.can_resume(2, consumed_count) for consumed_count in (2, 3)] == [True, False]
        second = Peer(link.pump, 2)
        assert await second.payloads() == [b"c"] and second.chunks[-1].is_last and first.carrying.done()
        assert not link.finish() and link.has_lost_frames()
        await second.say(received_count=3, is_closed=True)
        assert link.finish() and not link.has_lost_frames()


async def test_a_replaced_stream_finishes_its_read_and_the_frame_is_dropped():
    """grpcio would leak the frame if the read were cancelled."""
    async with new_link() as (link, _):
        first = Peer(link.pump)
        await let_the_pump_run()
        Peer(link.pump)
        await first.carrying
        first.send(encode_frame(header_of(LARGE), LARGE))
        await let_the_pump_run()
        assert first.incoming.empty() and link.pump.position().received_count == 0


async def test_a_replaced_stream_finishes_its_write_and_makes_no_other():
    """grpcio would leak the frame if the write were cancelled."""
    async with new_link() as (link, _):
        first, may_finish = Peer(link.pump), asyncio.Event()
        write = first.write

        async def write_slowly(chunk):
            await may_finish.wait()
            await write(chunk)

        await let_the_pump_run()
        first.write = write_slowly
        for payload in (b"a", b"b"):
            assert link.try_send(header_of(payload), payload, Mode.CAPTURE)
        await let_the_pump_run()
        second = Peer(link.pump)
        await first.carrying
        may_finish.set()
        assert await first.payloads() == [b"a"] and await second.payloads() == [b"a", b"b"]


async def test_a_full_window_opens_although_the_engine_reads_nothing():
    async with new_link() as (link, group):
        peer, payload = Peer(link.pump), bytes(group.frame_bytes_max)
        for _ in range(40):  # More than the ring holds.
            peer.send(encode_frame(header_of(b""), b""))
        while link.try_send(header_of(payload), payload, Mode.CAPTURE):
            await let_the_pump_run()
        count = len(await peer.payloads())
        assert 0 < (count - 1) * len(payload) < group.window_bytes and not link.try_flush()
        await peer.say(consumed_count=count)
        assert len(await peer.payloads()) > count


@pytest.mark.parametrize(
    "chunks, complaint",
    [
        ([Chunk(consumed_count=1).SerializeToString()], "never sent"),
        ([encode_frame(header_of(b""), b"", 1)], "never sent"),
        ([encode_frame(header_of(LARGE), LARGE)] * 1000, "more than its window"),
        ([b"\xff"], "cannot be parsed"),
    ],
    ids=["notice", "frame", "flood", "garbage"],
)
async def test_a_peer_that_breaks_the_rules_gets_no_new_stream(chunks, complaint):
    async with new_link() as (link, _):
        peer = Peer(link.pump)
        for chunk in chunks:
            peer.send(chunk)
        await peer.carrying
        assert not link.pump.needs_stream
        with pytest.raises(LinkClosedError, match=complaint):
            for _ in range(len(chunks) + 1):
                link.read_socket()
                link.try_read_into(bytearray(len(LARGE)))
                await asyncio.sleep(0)


async def test_memory_that_was_withdrawn_is_not_sent():
    async with new_link() as (link, _):
        peer, payload = Peer(link.pump), Region.create(len(LARGE)).as_array()
        await let_the_pump_run()
        assert link.try_send(header_of(payload), payload, Mode.LEND)
        link.poison()
        await peer.say()  # The pump wakes for this chunk before it looks at its socket.
        assert await peer.payloads() == []
