"""Damaged input to the parsers that `make fuzz` exercises, including all that it has found."""

import random
import socket

import numpy as np
import pytest

from fuzz import clients, frames, scribbling, targets
from fuzz.frames import frame
from fuzz.rig import BUFFERS_BYTES, DEADLINE_S, RawPeer, Rig, VerdictError
from hcomm_proto.collective.parts import Transfer
from hcomm_proto.net.address import Address
from hcomm_proto.ops import LINKS
from hcomm_proto.v1 import common_pb2
from hcomm_service.links.frames import HEADER_BYTES, Kind

MESSAGE = b"8 bytes."
GOOD = frame(Kind.EAGER, 0, 8, MESSAGE)
# tests/engine/test_scribbling.py and test_bad_clients.py have the rest.
PARSERS = [target for target in targets.SEEDS if target not in scribbling.SEEDS | clients.SEEDS]


@pytest.fixture(params=LINKS)
def receive(request):
    return lambda *sent: frames.transfers(request.param, frames.encode(request.param, *sent))


def test_good_frames_are_received(receive):
    pieces = frame(Kind.DATA, 5, 0, b"in "), frame(Kind.DATA, 5, 0, b"parts")
    received, ended = receive(GOOD, frame(Kind.OFFER, 5, 8), *pieces)
    assert received == [MESSAGE, b"in parts"]
    assert "was closed" in ended


@pytest.mark.parametrize(
    ("bad_frames", "complaint"),
    [
        pytest.param([frame(Kind.EAGER, 0, 8, b"short")], "lengths disagree", id="short"),
        pytest.param([frame(Kind.EAGER, 0, 8, b"far too long")], "lengths disagree", id="long"),
        pytest.param([frame(Kind.CREDIT, 0, 8, GOOD)], "lengths disagree", id="frame within a frame"),
        pytest.param([frame(Kind.EAGER, 0, 2**32 - 1, payload_bytes=2**32 - 1)], "does not belong", id="4 GiB"),
        pytest.param([frame(99)], "no message", id="unknown kind"),
        pytest.param([frame(Kind.DATA, 5, 0, MESSAGE)], "no message", id="never offered"),
        pytest.param([frame(Kind.OFFER, 5, 8), frame(Kind.DATA, 5, 0, bytes(9))], "more than it offered", id="excess"),
    ],
)
def test_a_bad_frame_ends_the_link_and_delivers_nothing(receive, bad_frames, complaint):
    received, ended = receive(GOOD, *bad_frames, GOOD)
    assert received == [MESSAGE]
    assert complaint in ended


def receive_by_hand(rig, mailbox):
    """The next message with tag 0, or else the complaint."""
    receive = Transfer(False, 1, 0, "uint8", len(MESSAGE), np.zeros(len(MESSAGE), np.uint8), None)
    mailbox.post([receive])
    if isinstance(receive.outcome.exception(DEADLINE_S), VerdictError):
        return rig.troubles[0].detail
    return receive.part.tobytes()


@pytest.mark.parametrize(("excess", "expected"), [(0, MESSAGE), (1, "it sent more than its credit")])
def test_a_peer_may_not_send_more_than_its_credit(excess, expected):
    # The credit is 1 MiB, and each message costs 256 bytes more than its size.
    sizes = [(64 << 10) - 256] * 15 + [(64 << 10) - 2 * 256 - len(MESSAGE) + excess]
    unwanted = [frame(Kind.EAGER, 0, size, bytes(size), tag=9) for size in sizes]
    ours, theirs = socket.socketpair()
    with theirs, Rig(2) as rig:
        mailbox, group = rig.mailbox(0)
        group.add(frames.tcp_link(group, ours))
        theirs.settimeout(DEADLINE_S)
        sending = scribbling.in_thread(theirs.sendall, frames.encode("tcp", *unwanted, GOOD))
        assert receive_by_hand(rig, mailbox) == expected
        sending.result(DEADLINE_S)


@pytest.mark.parametrize(
    ("buffer", "size_bytes", "is_good"),
    [(1, 8, True), (2, 8, True), (3, 8, False), (2**32 - 1, 8, False), (2, BUFFERS_BYTES // 2 + 1, False)],
)
def test_a_payload_must_lie_within_one_of_the_rings_buffers(buffer, size_bytes, is_good):
    with Rig(2) as rig:
        mailbox, group = rig.mailbox(0)
        with RawPeer(group) as peer:
            peer.buffers[(buffer - 1) % 2 * BUFFERS_BYTES // 2 :][: len(MESSAGE)] = MESSAGE
            peer.publish(frame(Kind.EAGER, 0, size_bytes, payload_bytes=size_bytes), buffer)
            group.add(peer.link)
            outcome = receive_by_hand(rig, mailbox)
    assert outcome == (MESSAGE if is_good else "it sent a frame that does not belong on this link")


@pytest.mark.parametrize("link", LINKS)
def test_a_collective_takes_only_its_own_whole_frame(link):
    good = frames.COLLECTIVE_FRAME
    sent = frames.encode(link, good)
    assert frames.collective(link, sent).tolist() == list(range(1, 9))
    # A cell of a ring cannot be cut short, and has no epoch or lane, which are a header's first 8 bytes.
    for length in range(HEADER_BYTES if link == "shm" else len(sent)):
        assert frames.collective(link, sent[:length]) is None
    for index in range(8 if link == "shm" else 0, HEADER_BYTES):
        damaged = good[:index] + bytes([good[index] ^ 1]) + good[index + 1 :]
        assert frames.collective(link, frames.encode(link, damaged)) is None


@pytest.mark.parametrize(
    "fields",
    [
        {"op": "all_gather", "item_bytes": 4, "count": 2**63},
        {"op": "all_gather", "item_bytes": 1, "count": 2**31, "counts": [1, 0, 2**63]},
        {"op": "all_to_all", "item_bytes": 1, "count": 2, "send_counts": [2**64 - 1, 0, 0], "recv_counts": [0, 0, 0]},
        {"op": "all_to_all", "item_bytes": 2**32 - 1, "count": 2**31},
    ],
)
def test_a_call_larger_than_any_array_is_refused(fields):
    assert targets.call(common_pb2.Call(**fields).SerializeToString()) is None
    assert targets.call(common_pb2.Call(**fields | {"count": 0}).SerializeToString())


@pytest.mark.parametrize("zone", [b"e\xffi", b"a\nb", b"\x00", b"\x1b[2J", b"x" * 300], ids=range(5))
def test_the_zone_of_an_ipv6_address_must_be_a_name(zone):
    assert targets.address(b"fe80::1%" + zone) is None
    assert targets.address(b"[fe80::1%" + zone + b"]:80") is None
    assert targets.address(b"[fe80::1%eth0.1]:80") == Address("fe80::1%eth0.1", 80)


@pytest.mark.parametrize("target", PARSERS, ids=lambda target: target.__name__)
def test_damaged_input_is_refused_or_understood(target):
    generator = random.Random(0)
    for _ in range(200):
        data = bytearray(generator.choice(targets.SEEDS[target]))
        start = generator.randrange(len(data))
        data[start : start + generator.randrange(3)] = generator.randbytes(generator.randrange(3))
        target(bytes(data))
