"""Two tcp links whose connection is cut at any byte, by a test that carries their bytes and replaces it."""

import contextlib
import random
import socket

import numpy as np
import pytest

from fuzz.frames import ACKNOWLEDGEMENT, encode, notice, tcp_link
from hcomm_proto.ipc.cores import CpuShare
from hcomm_service.links.connection import Connection
from hcomm_service.links.frames import HEADER, Header
from hcomm_service.links.group import LinkGroup
from hcomm_service.links.link import LinkClosedError, Mode
from hcomm_service.links.tcp import TcpLink

FRAME_BYTES_MAX = 64 << 10
SIZES = (0, 1, 100, 2048, 2049, 16 << 10, 20_000, FRAME_BYTES_MAX)
FRAME_COUNT = 60


def new_group():
    return LinkGroup(0, 0, 2, FRAME_BYTES_MAX, share=CpuShare(1, False), dial=None)


def header_of(number, size_bytes):
    return HEADER.pack(0, 0, number, b"", 0, 0, size_bytes, 0)


class End:
    """Sends its frames and receives the other's, one step at a time."""

    def __init__(self, rank, dice):
        self.group, self.dice = new_group(), dice
        self.link = TcpLink(1 - rank, self.group, lambda reason: None, self.group.window_bytes)
        self.group.add(self.link)
        self.payloads = [dice.randbytes(dice.choice(SIZES)) for _ in range(FRAME_COUNT)]
        self.sent_count, self.lent, self.received, self.target = 0, [], [], None

    def send(self):
        if self.sent_count < FRAME_COUNT:
            payload, mode = bytearray(self.payloads[self.sent_count]), self.dice.choice([Mode.LEND, Mode.CAPTURE])
            if self.link.try_send(header_of(self.sent_count, len(payload)), payload, mode):
                self.sent_count += 1
                if mode is Mode.LEND:
                    self.lent.append(payload)
                else:
                    payload[:] = bytes(len(payload))

    def flush(self):
        while self.link.try_flush() and self.lent:
            np.frombuffer(self.lent.pop(), np.uint8)[:] = 0

    def receive(self):
        if not (header := self.link.try_peek()):
            return
        number = Header.parse(header).sequence
        assert number == len(self.received)
        if number % 2:
            if (payload := self.link.try_view(lambda _, payload: bytes(payload))) is not None:
                assert self.link.try_release()
                self.received.append(payload)
            return
        self.target = self.target or [bytearray(Header.parse(header).payload_bytes)]
        if self.link.try_read_into(self.target[0]):
            self.received.append(bytes(self.target.pop()))


def connect(ends):
    """Returns the test's own sockets, one for each end."""
    positions, pairs = [end.link.hold() for end in ends], [socket.socketpair() for _ in ends]
    for end, position, (near, far) in zip(ends, positions[::-1], pairs, strict=True):
        far.setblocking(False)
        assert end.link.attach(Connection(near), position)
        end.link.pump()
    return [far for _, far in pairs]


def carry(source, target, count_bytes):
    with contextlib.suppress(BlockingIOError):
        source.recv(target.send(source.recv(count_bytes, socket.MSG_PEEK)))


@pytest.mark.parametrize("seed", range(40))
def test_nothing_is_lost_or_repeated_wherever_a_connection_is_cut(seed):
    dice = random.Random(seed)
    ends, cut_count = [End(rank, dice) for rank in range(2)], 0
    wires = connect(ends)
    for _ in range(100_000):
        if all(len(end.received) == FRAME_COUNT for end in ends):
            break
        end = dice.choice(ends)
        dice.choice([end.send, end.flush, end.receive, end.link.pump])()
        carry(*dice.sample(wires, 2), dice.choice([1, 30, 64, 1000, 100_000]))
        if dice.random() < 0.02:
            for wire in wires:
                wire.close()
            for step in dice.sample([end.send, end.flush, end.receive], dice.randrange(4)):
                step()
            wires, cut_count = connect(ends), cut_count + 1
    assert [end.received for end in ends] == [end.payloads for end in ends[::-1]]
    assert cut_count
    for each in (*wires, *(end.group for end in ends)):
        each.close()


@pytest.fixture
def link_and_wire():
    """The link has sent two frames of 100 bytes, and the first has been acknowledged."""
    near, far = socket.socketpair()
    with far, contextlib.closing(new_group()) as group:
        group.add(link := tcp_link(group, near))
        for number in range(2):
            assert link.try_send(header_of(number, 100), bytes(100), Mode.CAPTURE)
        far.sendall(notice(ACKNOWLEDGEMENT, 1))
        assert link.try_peek() is None
        yield link, far


@pytest.mark.parametrize(
    "position", [(0, 0, 0), (1, 1, 1), (1, 3, 0), (2, 1, 0), (1, 2, 101), (1, 3, 1), (1, 2**31, 0), (2, 2, 50)]
)
def test_a_position_that_the_peer_cannot_have_is_refused(link_and_wire, position):
    link, _ = link_and_wire
    with socket.socket() as unused:
        assert not link.attach(Connection(unused), position)


def test_an_acknowledgement_of_what_was_never_sent_ends_the_link(link_and_wire):
    link, wire = link_and_wire
    wire.sendall(notice(ACKNOWLEDGEMENT, 3))
    with pytest.raises(LinkClosedError, match="never sent"):
        link.try_peek()


def test_a_peer_that_ignores_the_window_cannot_make_the_link_grow(link_and_wire):
    link, wire = link_and_wire
    wire.setblocking(False)
    header, payload = header_of(0, FRAME_BYTES_MAX), bytes(FRAME_BYTES_MAX)
    flood = memoryview(encode("tcp", header + payload) * 20)
    with pytest.raises(LinkClosedError, match="more than its window"):
        for _ in range(1000):
            link.try_send(header, payload, Mode.CAPTURE)  # Once its own window is full, it reads ahead.
            with contextlib.suppress(BlockingIOError):
                flood = flood[wire.send(flood) :]
