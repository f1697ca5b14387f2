"""Targets that give any bytes to the engine as a peer's frames, over each kind of link, and then end the link."""

import asyncio
import collections
import concurrent.futures
import itertools
import socket
import struct

import numpy as np

from fuzz.rig import CELLS, DEADLINE_S, LANE_ID, REFERENCE, RawPeer, Rig, VerdictError
from hcomm_proto.collective.call import Call
from hcomm_proto.collective.parts import Transfer
from hcomm_proto.errors import HcommError
from hcomm_proto.ops import Op
from hcomm_proto.v1.link_pb2 import Chunk
from hcomm_service.engine.context import Symptom
from hcomm_service.links.chunks import decode_frame, encode_frame
from hcomm_service.links.connection import Connection
from hcomm_service.links.frames import HEADER, HEADER_BYTES, Kind
from hcomm_service.links.grpc_link import STREAM_CLOSED, GrpcLink
from hcomm_service.links.tcp import TcpLink

MESSAGE_BYTES = 8
INPUT_BYTES_MAX = 16 << 10  # A socket takes this much with nobody reading.
# Between one chunk of a grpc stream and the next, or one cell of a ring and the next.
_SEPARATOR = b"\xfe\xed"
_LARGE_BYTES = 70_000
_REGION_ID = 1
# What comes before each header on a tcp link: how many frames its sender has consumed, and the kind of record.
RECORD_PREFIX = struct.Struct("<II")
FRAME, ACKNOWLEDGEMENT, END = range(3)
_SUM = Call(Op.ALL_REDUCE, "uint8", count=MESSAGE_BYTES, reduction="sum")


def frame(kind, sequence=0, whole_bytes=0, payload=b"", payload_bytes=None, tag=0):
    payload_bytes = len(payload) if payload_bytes is None else payload_bytes
    return HEADER.pack(0, 0, sequence, b"uint8".ljust(16), whole_bytes, tag, payload_bytes, kind) + payload


def encode(link, *frames):
    """The input that sends those frames over that kind of link."""
    if link == "grpc":
        frames = [encode_frame(each[:HEADER_BYTES], each[HEADER_BYTES:]) for each in frames]
    if link == "tcp":
        return b"".join(RECORD_PREFIX.pack(0, FRAME) + each for each in frames)
    return _SEPARATOR.join(frames)


def notice(kind, consumed_count=0):
    """A record of a tcp link that is no frame."""
    return RECORD_PREFIX.pack(consumed_count, kind) + bytes(HEADER_BYTES)


def tcp_link(group, connected):
    """A link to rank 1 over a socket, which is not replaced when it fails."""
    link = TcpLink(1, group, lambda reason: link.give_up(reason), group.window_bytes)
    assert link.attach(Connection(connected), (0, 0, 0))
    return link


def _over_tcp(group, data, use):
    ours, theirs = socket.socketpair()  # TCP would run out of ports.
    with theirs:
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        group.add(tcp_link(group, ours))
        use()


def _over_shm(group, data, use):
    with RawPeer(group) as peer:
        peer.share(_REGION_ID, bytes(_LARGE_BYTES))
        for each in [each for each in data.split(_SEPARATOR) if len(each) >= HEADER_BYTES][:CELLS]:
            peer.publish(each)
        peer.hang_up()
        group.add(peer.link)
        use()


def _over_grpc(group, data, use):
    """The stream fails after every third chunk, and the next one goes on from there."""
    chunks = collections.deque(data.split(_SEPARATOR))

    class Stream:
        def __init__(self):
            self._left_count = 3

        async def read(self):
            await asyncio.sleep(0)  # So that there are frames to acknowledge.
            self._left_count -= 1
            return chunks.popleft() if chunks and self._left_count >= 0 else None

        async def write(self, chunk):
            pass

    async def carry(pump):
        while not (pump._outgoing.added_count or pump.is_closed):  # The engine could not send once the link has ended.
            await asyncio.sleep(0.001)
        while chunks and pump.needs_stream:
            await pump.carry(Stream(), next(filter(pump.can_resume, itertools.count())))
        pump.give_up(STREAM_CLOSED)

    async def run():
        group.add(link := GrpcLink(1, group))
        carrying = asyncio.create_task(carry(link.pump))
        await asyncio.to_thread(use)
        link.poison()
        await asyncio.wait_for(carrying, DEADLINE_S)
        link.pump.stop()

    asyncio.run(run())


_OVER = {"tcp": _over_tcp, "shm": _over_shm, "grpc": _over_grpc}


def _check_troubles(rig):
    symptoms = {trouble.symptom for trouble in rig.troubles}
    assert Symptom.TIMEOUT not in symptoms, f"the end of the link was not noticed: {rig.troubles}"
    assert Symptom.INTERRUPT not in symptoms, f"the engine raised an exception: {rig.troubles}"


def transfers(link, data):
    """Receives small messages and a large one, while offering one. Gives what came, and the first complaint."""
    sizes_and_tags = [(MESSAGE_BYTES, 0)] * 4 + [(_LARGE_BYTES, 1)]
    receives = [Transfer(False, 1, tag, "uint8", size, np.zeros(size, np.uint8), None) for size, tag in sizes_and_tags]
    posted = [*receives, Transfer(True, 1, 0, "uint8", _LARGE_BYTES, np.zeros(_LARGE_BYTES, np.uint8), None)]

    def await_outcomes():
        assert not concurrent.futures.wait([each.outcome for each in posted], DEADLINE_S).not_done, "a transfer hangs"

    with Rig(2) as rig:
        mailbox, group = rig.mailbox(0)
        mailbox.post(posted)
        _OVER[link](group, data[:INPUT_BYTES_MAX], await_outcomes)
    _check_troubles(rig)
    assert all(isinstance(each.outcome.exception(), HcommError | None) for each in posted)
    received = [each.part.tobytes() for each in receives if not each.outcome.exception()]
    return received, rig.troubles[0].detail if rig.troubles else ""


def collective(link, data):
    """Gives the sum of ones and the peer's part, unless the call fails."""
    x, out = np.ones(MESSAGE_BYTES, np.uint8), np.zeros(MESSAGE_BYTES, np.uint8)

    def add_up():
        try:
            lane.run(_SUM, [x, out], None)
        except VerdictError:
            assert rig.troubles

    with Rig(2) as rig:
        lane = rig.lane(0)
        _OVER[link](lane.group, data[:INPUT_BYTES_MAX], add_up)
    _check_troubles(rig)
    if rig.troubles:
        return None
    header, payload = COLLECTIVE_FRAME[:HEADER_BYTES], (out - x).tobytes()
    if link == "tcp":
        assert header + payload in data
    elif link == "grpc":
        chunk = next(filter(decode_frame, data.split(_SEPARATOR)))
        assert (chunk[2 : 2 + HEADER_BYTES], chunk[-MESSAGE_BYTES:]) == (header, payload)
    else:
        cell = next(each for each in data.split(_SEPARATOR) if len(each) >= HEADER_BYTES)
        assert (cell + bytes(MESSAGE_BYTES))[8:].startswith(header[8:] + payload)
    return out


def _target(function, link):
    def target(data):
        return function(link, data)

    target.__name__ = f"{link}_{function.__name__}"
    return target


_PAYLOAD = bytes(range(MESSAGE_BYTES))
_FRAMES = [
    frame(Kind.EAGER, 0, MESSAGE_BYTES, _PAYLOAD),
    frame(Kind.OFFER, 0, MESSAGE_BYTES),
    frame(Kind.DATA, 0, 0, _PAYLOAD),
    frame(Kind.ACCEPT),
    frame(Kind.CREDIT, 0, 1000),
    frame(Kind.LEAVING),
]
COLLECTIVE_FRAME = HEADER.pack(0, LANE_ID, 0, _SUM.signature, 0, 0, MESSAGE_BYTES, 0) + _PAYLOAD


def _transfer_seeds(link):
    large = frame(Kind.DATA, 1, 0, bytes(9000))
    if link == "shm":
        large = frame(Kind.DATA, 1, 0, REFERENCE.pack(_REGION_ID, 0, False), _LARGE_BYTES)
    offer = frame(Kind.OFFER, 1, _LARGE_BYTES, tag=1)
    seeds = [encode(link, *_FRAMES), encode(link, offer, large), *(encode(link, each) for each in _FRAMES)]
    if link == "grpc":
        notices = Chunk(received_count=1), Chunk(consumed_count=1), Chunk(is_last=True), Chunk(is_closed=True)
        seeds += [seeds[0] + _SEPARATOR + each.SerializeToString() for each in notices]
    return seeds + [notice(ACKNOWLEDGEMENT, 1) + seeds[0] + notice(END)] * (link == "tcp")


SEEDS = {
    **{_target(transfers, link): _transfer_seeds(link) for link in _OVER},
    **{_target(collective, link): [encode(link, COLLECTIVE_FRAME)] for link in _OVER},
}
