"""The pump between a grpc stream and the engine's ring, with both sides played by the test."""

import asyncio

from fuzz.rig import LANE_ID, Rig
from hcomm_service.links.frames import HEADER
from hcomm_service.links.grpc_link import GrpcLink, encode_chunk
from hcomm_service.links.link import Mode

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
            """During the first write, the engine's thread empties the ring and sends its first large frame."""
            if not received:
                receive_all()
                assert link.try_send(header_of(LARGE), LARGE, Mode.CAPTURE)

    with Rig(2) as rig:
        group = rig.lane(0).group
        group.add(link := GrpcLink(1, group))
        pump = asyncio.create_task(link.pump.run(Stream()))
        for _ in range(CHUNKS):
            incoming.put_nowait(encode_chunk(header_of(LARGE), LARGE))
        await let_the_pump_run()
        assert link.try_send(header_of(b""), None, Mode.CAPTURE)
        await let_the_pump_run()
        receive_all()
        incoming.put_nowait(None)
        link.poison()
        await pump
    assert received == [LARGE] * CHUNKS
