"""Damaged input to the parsers that `make fuzz` exercises, including all that it has found."""

import random
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from hcomm_proto.address import Address
from hcomm_proto.v1 import common_pb2
from hcomm_service.links.frames import HEADER_BYTES, Kind

targets = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "fuzz" / "targets.py")))
frame = targets.frame
MESSAGE = b"8 bytes."
GOOD = frame(Kind.EAGER, 0, 8, MESSAGE)


@pytest.fixture(params=["tcp", "grpc"])
def receive(request):
    if request.param == "tcp":
        return lambda *frames: targets.tcp_transfers(b"".join(frames))
    return lambda *frames: targets.grpc_transfers(targets.CHUNK_SEPARATOR.join(map(targets.chunk, frames)))


def test_good_frames_are_received(receive):
    pieces = frame(Kind.DATA, 5, 0, b"in "), frame(Kind.DATA, 5, 0, b"parts")
    received, ended = receive(GOOD, frame(Kind.OFFER, 5, 8), *pieces)
    assert received == [MESSAGE, b"in parts"]
    assert "was closed" in ended


@pytest.mark.parametrize(
    ("frames", "complaint"),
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
def test_a_bad_frame_ends_the_link_and_delivers_nothing(receive, frames, complaint):
    received, ended = receive(GOOD, *frames, GOOD)
    assert received == [MESSAGE]
    assert complaint in ended


def test_a_collective_takes_only_its_own_whole_frame():
    good = targets.COLLECTIVE_FRAME
    assert targets.tcp_collective(good).tolist() == list(range(1, 9))
    for length in range(len(good)):
        assert targets.tcp_collective(good[:length]) is None
    for index in range(HEADER_BYTES):
        assert targets.tcp_collective(good[:index] + bytes([good[index] ^ 1]) + good[index + 1 :]) is None


@pytest.mark.parametrize(
    "fields",
    [
        {"op": "all_gather", "item_bytes": 4, "count": 2**63},
        {"op": "all_gather", "item_bytes": 1, "count": 2**31, "counts": [1, 0, 2**63]},
        {"op": "all_to_all", "item_bytes": 1, "count": 2, "send_counts": [2**64 - 1, 0, 0], "recv_counts": [0, 0, 0]},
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


@pytest.mark.parametrize("target", targets.SEEDS, ids=lambda target: target.__name__)
def test_damaged_input_is_refused_or_understood(target):
    generator = random.Random(0)
    for _ in range(200):
        data = bytearray(generator.choice(targets.SEEDS[target]))
        start = generator.randrange(len(data))
        data[start : start + generator.randrange(3)] = generator.randbytes(generator.randrange(3))
        target(bytes(data))
