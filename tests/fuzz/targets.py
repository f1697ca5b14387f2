"""Each target gives any bytes to a parser, and raises only if they are neither refused nor understood."""

import asyncio
import functools
import itertools
import socket
import struct
import zlib
from base64 import urlsafe_b64encode
from contextlib import suppress

import numpy as np
from google.protobuf.message import DecodeError

from fuzz import clients, frames, scribbling
from fuzz.frames import INPUT_BYTES_MAX
from hcomm_proto.collective.call import Call
from hcomm_proto.collective.staging import Geometry, StagedCall
from hcomm_proto.errors import HcommError, InvalidArgumentError
from hcomm_proto.net.address import Address
from hcomm_proto.ops import Op
from hcomm_proto.root_info import Root, RootInfo, encode, find_root
from hcomm_proto.v1 import common_pb2
from hcomm_service.algorithms.choice import Layout
from hcomm_service.engine.compiler import Compiler
from hcomm_service.links.connection import Connection
from hcomm_service.net import handshake


@functools.cache
def _loop():
    return asyncio.new_event_loop()


def hello(data):
    async def accept():
        greeting = await handshake.read_hello(Connection(ours))
        assert data.startswith(greeting.pack())
        await handshake.verify(Connection(ours), greeting, b"secret")
        raise AssertionError("it got in without the secret")

    ours, theirs = socket.socketpair()
    with ours, theirs, suppress(ConnectionError):
        ours.setblocking(False)
        theirs.sendall(data[:INPUT_BYTES_MAX])
        theirs.shutdown(socket.SHUT_WR)
        _loop().run_until_complete(accept())


def call(data):
    """As the daemon of rank 1 of 3 prepares a client's call. Gives the call, unless it is refused."""
    geometry = Geometry.for_buffer(1, 3, 64 << 10)
    try:
        parsed = Call.from_proto(common_pb2.Call.FromString(data))
        parsed.check_fits(geometry.size)
        parsed.check_own_counts(geometry.rank, geometry.size)
    except (DecodeError, HcommError):
        return None
    assert Call.from_proto(parsed.proto).signature == parsed.signature
    assert str(parsed)
    staged = StagedCall(parsed, geometry, np.empty(geometry.staging_bytes, np.uint8))
    staged.segment(staged.offsets[-1])
    Compiler(Layout(3, False, None, False), geometry).compile(parsed)
    return parsed


def call_fields(data):
    """Most changes to an encoded call only break its encoding. Here each byte picks the value of a field."""
    picks = itertools.chain(data, itertools.repeat(0))

    def pick(*choices):
        return choices[next(picks) % len(choices)]

    def number():
        return pick(0, 1, 2, 3, 1000, 2**31, 2**63, 2**64 - 1)

    message = common_pb2.Call(
        op=pick(*Op),
        dtype=pick("int8", "float32", "complex128", "", "O"),
        item_bytes=pick(1, 0, 3, 4, 2**32 - 1),
        count=number(),
        reduction=pick("", "sum", "avg", "band"),
        root=pick(0, 1, 2, 3),
        preamble_of=pick("", "all_gather_v"),
        **{name: [number() for _ in range(pick(0, 3, 1))] for name in ("counts", "send_counts", "recv_counts")},
    )
    return call(message.SerializeToString())


def root_info(data):
    """Also with a right CRC, which no fuzzer would guess."""
    sealed = "hcomm1-" + urlsafe_b64encode(data + zlib.crc32(data).to_bytes(4)).decode().rstrip("=")
    for text in (data.decode(errors="surrogateescape"), sealed):
        try:
            root = find_root(text, "token", "")
        except InvalidArgumentError as error:
            assert str(error).isprintable()
            continue
        assert root.fixed or str(RootInfo(text)) == text.strip()
        assert Root.from_proto(root.to_proto(b"key"), b"key") == root


def address(data):
    """Gives the address, unless it is refused."""
    try:
        parsed = Address.parse(data.decode(errors="surrogateescape"))
    except ValueError:
        return None
    assert Address.parse(str(parsed)) == parsed
    assert parsed.host.isprintable() and len(parsed.host) <= 253
    assert not (parsed.is_loopback and parsed.is_wildcard)
    return parsed


_CALLS = [
    *(Call(op, "float32", 4, 1000, "sum", root=2, label="step") for op in Op),
    Call(Op.ALL_GATHER, "int8", 1, 3, counts=(1, 0, 2)),
    Call(Op.REDUCE_SCATTER, "int8", 1, 3, "max", counts=(1, 0, 2)),
    Call(Op.ALL_TO_ALL, "int8", 1, 3, send_counts=(1, 2, 3), recv_counts=(0, 2, 4)),
]

# Each target, with good inputs to start from.
SEEDS = {
    **frames.SEEDS,
    **scribbling.SEEDS,
    **clients.SEEDS,
    hello: [handshake.Hello("ab" * 16, 1, 0, 1, bytes(16)).pack() + bytes(32)],
    call: [each.proto.SerializeToString() for each in _CALLS],
    call_fields: [bytes(range(20))],
    root_info: [
        encode(Root(Address("localhost", 1), "ab" * 16, bytes(32))).encode(),
        bytes(48) + struct.pack("<H", 29500) + b"::1%lo",
        b"localhost:29500",
    ],
    address: [b"localhost", b"127.0.0.1:80", b"[::1]:80", b"fe80::1%eth0", b"[fe80::1%eth0]:1"],
}
