"""One contract for all three links. Each pair is made as the engine makes it: by two daemons, over real sockets."""

import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from fuzz.frames import tcp_link
from harness import wait_until
from hcomm_proto.config.settings import Settings
from hcomm_proto.dtypes import BYTE
from hcomm_proto.ipc.regions import Region
from hcomm_proto.ops import LINKS
from hcomm_proto.v1.link_pb2 import Chunk
from hcomm_service.algorithms.schedule import LINK_WINDOW_FRAMES
from hcomm_service.daemon import Client
from hcomm_service.embedded import EmbeddedDaemon
from hcomm_service.links import chunks, receive_buffer, shm, tcp
from hcomm_service.links.frames import HEADER, Header
from hcomm_service.links.link import LinkClosedError, Mode

LANE_ID = 7
FRAME_BYTES_MAX = 512 << 10
TINY_BYTES_MAX = 8  # The most that shares a cache line with its header on shm.
EDGES = (TINY_BYTES_MAX, shm.INLINE_BYTES_MAX, tcp.JOINED_BYTES_MAX, receive_buffer.JOINED_BYTES_MAX)
SIZES = [0, 1, *(edge + step for edge in EDGES for step in (-1, 0, 1)), 100_003, FRAME_BYTES_MAX]


class End:
    """One end of a link, with blocking calls."""

    def __init__(self, group, peer):
        self.group = group
        self.deadline_s = time.monotonic() + 20
        self.link = group.wait(partial(group.link, peer), (), self.check)

    def check(self):
        assert time.monotonic() < self.deadline_s, "never woken"
        return self.deadline_s - time.monotonic()  # No polling: only the link can wake us in time.

    def wait(self, attempt, *, reading=True):
        return self.group.wait(attempt, (self.link,), self.check, reading=reading)

    def send(self, number, payload, mode=Mode.CAPTURE):
        self.wait(partial(self.link.try_send, header_of(number, payload), payload, mode), reading=False)

    def flush(self):
        self.wait(self.link.try_flush, reading=False)

    def receive(self, *, in_place=False):
        header = Header.parse(self.wait(self.link.try_peek))
        if in_place:
            _, payload = self.view()
            assert self.link.try_release()
        else:
            payload = np.empty(header.payload_bytes, BYTE)
            self.wait(partial(self.link.try_read_into, payload))
        return header.sequence, bytes(payload)

    def view(self):
        return self.wait(partial(self.link.try_view, lambda header, payload: (header, bytes(payload))))


def header_of(number, payload):
    return HEADER.pack(0, LANE_ID, number, b"", 0, 0, 0 if payload is None else payload.nbytes, 0)


def payload_of(number, size_bytes):
    return np.random.default_rng(number).integers(0, 256, size_bytes, np.uint8)


@pytest.fixture(scope="module")
def daemons():
    hosts = [EmbeddedDaemon(), EmbeddedDaemon()]
    yield hosts
    for host in hosts:
        host.stop()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as threads:
        yield threads


# Striped links, and rings behind a queue.
VARIANTS = {"tcp-striped": {"connections": 3}, "shm-long": {"round_trip": 1}, "grpc-long": {"round_trip": 1}}


@pytest.fixture(params=[*LINKS, *VARIANTS])
def ends(request, daemons, pool):
    kind = request.param.partition("-")[0]
    settings = Settings(link=kind, connect_timeout=20, **VARIANTS.get(request.param, {}))
    root = daemons[0].get_root_info(settings)

    def join(rank):
        member = daemons[rank].call(daemons[rank].daemon.join(root, rank, 2, settings, Client.this_process()))
        return member, End(member.engine.group(LANE_ID), 1 - rank)  # Both dial at once.

    members, pair = zip(*pool.map(join, range(2)), strict=True)
    assert [end.link.kind for end in pair] == [kind] * 2
    yield pair
    for host, member in zip(daemons, members, strict=True):
        host.loop.call_soon_threadsafe(member.abort, "the test is over")
        host.call(member.ended.wait())


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("direction", [1, -1])
def test_frames_arrive_whole_and_in_order(ends, pool, direction, in_place):
    sender, receiver = ends[::direction]
    frames = [(number, payload_of(number, size)) for number, size in enumerate(SIZES * 6)]

    def send_all():
        for number, payload in frames:
            sender.send(number, payload if len(payload) else None)
        sender.flush()

    sending = pool.submit(send_all)
    assert [receiver.receive(in_place=in_place) for _ in frames] == [(n, data.tobytes()) for n, data in frames]
    sending.result()


def test_a_window_of_frames_needs_no_reader_and_is_captured(ends, pool):
    for end in ends:
        for number in range(LINK_WINDOW_FRAMES):
            payload = payload_of(number, FRAME_BYTES_MAX)
            assert end.link.try_send(header_of(number, payload), payload, Mode.CAPTURE)
            payload[:] = 0

    def receive_all(end):
        frames = [end.receive() for _ in range(LINK_WINDOW_FRAMES)]
        end.flush()
        return frames

    expected = [(number, payload_of(number, FRAME_BYTES_MAX).tobytes()) for number in range(LINK_WINDOW_FRAMES)]
    assert list(pool.map(receive_all, ends)) == [expected, expected]


def test_unread_frames_are_bounded(ends):
    sender, payload = ends[0], payload_of(0, FRAME_BYTES_MAX)
    sent, quiet_since_s = 0, time.monotonic()
    while time.monotonic() - quiet_since_s < 0.3:
        if sender.link.try_send(header_of(sent, payload), payload, Mode.CAPTURE):
            sent, quiet_since_s = sent + 1, time.monotonic()
            assert sent * FRAME_BYTES_MAX < 64 << 20
        time.sleep(0.001)
    assert sent >= LINK_WINDOW_FRAMES


def test_a_sleeping_reader_is_woken_and_sees_the_frame_until_it_is_released(ends, pool):
    sender, receiver = ends
    values = np.arange(100, dtype=np.complex128) * (1 + 2j)
    assert receiver.link.try_peek() is None
    peeking = pool.submit(receiver.wait, receiver.link.try_peek)
    time.sleep(0.1)
    sender.send(5, values)
    assert peeking.result() == header_of(5, values)
    assert [receiver.view(), receiver.view()] == [(header_of(5, values), values.tobytes())] * 2
    assert receiver.link.try_release()
    assert receiver.link.try_peek() is None


def test_a_buffer_that_does_not_fit_its_frame_is_refused(ends):
    sender, receiver = ends
    payload, oversized = payload_of(1, 100), payload_of(2, FRAME_BYTES_MAX + 1)
    header = header_of(1, payload)
    for arguments, complaint in [
        ((header[:-1], payload), "a header has"),
        ((header, None), "100 contiguous bytes"),
        ((header, payload[:-1]), "100 contiguous bytes"),
        ((header, oversized[:200:2]), "100 contiguous bytes"),
        ((header_of(2, oversized), oversized), "at most"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            sender.link.try_send(*arguments, Mode.CAPTURE)
    sender.send(1, payload)
    receiver.wait(receiver.link.try_peek)
    for target, complaint in [(bytearray(99), "100 contiguous bytes"), (bytes(100), "read-only")]:
        with pytest.raises(ValueError, match=complaint):
            receiver.link.try_read_into(target)
    assert receiver.receive() == (1, payload.tobytes())


def test_lent_memory_is_free_once_flushed(ends, pool):
    sender, receiver = ends
    payload = Region.create(FRAME_BYTES_MAX).as_array()
    payload[:] = payload_of(1, FRAME_BYTES_MAX)

    def lend():
        sender.send(1, payload, Mode.LEND)
        sender.flush()
        payload[:] = 0

    lending = pool.submit(lend)
    time.sleep(0.1)
    assert receiver.receive() == (1, payload_of(1, FRAME_BYTES_MAX).tobytes())
    lending.result()


@pytest.mark.parametrize("in_place", [False, True])
def test_withdrawn_memory_is_never_taken_for_the_payload(ends, in_place):
    sender, receiver = ends
    payload = Region.create(FRAME_BYTES_MAX).as_array()
    payload[:] = 1
    sender.send(1, payload, Mode.LEND)
    sender.link.poison()
    payload[:] = 2
    try:
        outcome = set(receiver.receive(in_place=in_place)[1])
    except LinkClosedError:
        outcome = "closed"
    assert outcome in ({1}, "closed")


@pytest.mark.parametrize("direction", [1, -1])
def test_what_was_sent_outlives_its_sender(ends, direction):
    sender, receiver = ends[::direction]
    receiver.send(0, payload_of(0, 8))  # Unread data makes a closing socket reset the connection.
    frames = [(1, payload_of(1, 8)), (2, payload_of(2, 30_000))]
    for number, payload in frames:
        sender.send(number, payload)
    while not sender.link.finish():
        sender.check()
        time.sleep(0.001)
    assert not sender.link.has_lost_frames()
    sender.link.close()
    time.sleep(0.05)
    assert [receiver.receive() for _ in frames] == [(number, payload.tobytes()) for number, payload in frames]
    with pytest.raises(LinkClosedError) as raised:
        receiver.receive()
    assert raised.value.peer == receiver.link.peer
    assert receiver.link.cut_reason() == ""


def test_a_blocked_sender_learns_that_the_reader_has_gone(ends, pool):
    sender, receiver = ends

    def send_for_ever():
        while True:
            sender.send(0, payload_of(0, FRAME_BYTES_MAX))

    sending = pool.submit(send_for_ever)
    time.sleep(0.2)
    receiver.link.close()
    assert isinstance(sending.exception(), LinkClosedError)


def fill(sender):
    """Sends until the link holds frames that it cannot pass on, since nobody is reading."""
    payload, quiet_since_s = payload_of(0, FRAME_BYTES_MAX), time.monotonic()
    while time.monotonic() - quiet_since_s < 0.3:
        if sender.link.try_send(header_of(0, payload), payload, Mode.CAPTURE):
            quiet_since_s = time.monotonic()
        time.sleep(0.001)


@pytest.mark.parametrize("ends", ["tcp", "grpc"], indirect=True)
def test_frames_that_never_left_are_known_to_be_lost(ends):
    sender, receiver = ends
    if sender.link.kind == "tcp":  # The kernel would take a whole window.
        sender.link.connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 << 10)
    fill(sender)
    receiver.link.close()
    for _ in range(2):  # The first may have been made in passing, by a caller that ignores its result.
        with pytest.raises(LinkClosedError):
            sender.flush()
    wait_until(sender.link.finish)
    assert sender.link.has_lost_frames()


@pytest.mark.parametrize("ends", ["tcp"], indirect=True)
def test_a_reset_is_told_from_the_end_that_a_leaving_peer_makes(ends):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as near:
        far, _ = server.accept()
        link = tcp_link(ends[0].group, near)
        far.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        far.close()
        with pytest.raises(LinkClosedError):
            wait_until(link.try_peek)
        assert "reset" in link.cut_reason()


@pytest.mark.parametrize("size_bytes", [0, 1, 127, 128, 20_000, FRAME_BYTES_MAX])
def test_a_hand_made_chunk_is_valid_protobuf(size_bytes):
    payload = payload_of(3, size_bytes)
    chunk = Chunk.FromString(chunks.encode_frame(header_of(3, payload), payload, 2**40))
    assert chunk == Chunk(header=header_of(3, payload), consumed_count=2**40, payload=payload.tobytes())
