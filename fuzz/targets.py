"""Each target gives any bytes to a parser, and raises only if they are neither refused nor understood."""

import asyncio
import functools
import itertools
import socket
import struct
import zlib
from base64 import urlsafe_b64encode
from contextlib import contextmanager, suppress

import numpy as np
from google.protobuf.message import DecodeError

from hcomm_proto.address import Address
from hcomm_proto.call import Call
from hcomm_proto.errors import HcommError, InvalidArgumentError, MismatchError
from hcomm_proto.limits import PIECE_BYTES
from hcomm_proto.ops import Op
from hcomm_proto.parts import Transfer
from hcomm_proto.root_info import Root, RootInfo, encode, find_root
from hcomm_proto.staging import Geometry, StagedCall
from hcomm_proto.v1 import common_pb2
from hcomm_service.algorithms.choice import Layout
from hcomm_service.control import handshake
from hcomm_service.engine.context import Context
from hcomm_service.engine.conversation import Conversation, dtype_signature
from hcomm_service.engine.lane import Lane
from hcomm_service.engine.plan import Plan, scratch_bytes
from hcomm_service.links.frames import HEADER, HEADER_BYTES, PREFIX, TAIL, Header, Kind
from hcomm_service.links.group import LinkGroup
from hcomm_service.links.grpc_link import GrpcLink, encode_chunk
from hcomm_service.links.tcp import TcpLink

MESSAGE_BYTES = 8
CHUNK_SEPARATOR = b"\xfe\xed"
_LANE_ID = 1
_SUM = Call(Op.ALL_REDUCE, "uint8", count=MESSAGE_BYTES, reduction="sum")
_INPUT_BYTES_MAX = 16 << 10  # A socket takes this much with nobody reading.


def frame(kind, sequence=0, whole_bytes=0, payload=b"", payload_bytes=None):
    payload_bytes = len(payload) if payload_bytes is None else payload_bytes
    return HEADER.pack(0, 0, sequence, dtype_signature("uint8"), whole_bytes, 0, payload_bytes, kind) + payload


def chunk(whole_frame):
    return encode_chunk(whole_frame[:HEADER_BYTES], np.frombuffer(whole_frame[HEADER_BYTES:], np.uint8))


def _context(report):
    return Context(0, Layout(2, False, None, False), Geometry.for_buffer(0, 2, 64 << 10), 5, 5, report, name_rank=str)


@functools.cache
def _loop():
    return asyncio.new_event_loop()


@contextmanager
def _tcp_link(data):
    """A link that receives `data`, and then its end."""

    class Connection(socket.socket):
        def setsockopt(self, *option):
            """It is a Unix socket, since TCP would run out of ports."""

    ours, theirs = socket.socketpair()
    with Connection(fileno=ours.detach()) as connection, theirs:
        connection.setblocking(False)
        theirs.sendall(data[:_INPUT_BYTES_MAX])
        theirs.shutdown(socket.SHUT_WR)
        yield TcpLink(1, set(), connection, PIECE_BYTES)


def converse(link, pause=lambda: None):
    """Receives each message of the right size, while offering one. Gives what was received, and why the link ended."""
    received = []

    def arrive(arrival):
        assert arrival.data is None or len(arrival.data) == arrival.header.whole_bytes
        if arrival.header.whole_bytes == MESSAGE_BYTES:
            out = np.zeros(MESSAGE_BYTES, np.uint8)
            conversation.receive(Transfer(False, 1, 0, "uint8", MESSAGE_BYTES, out, None), arrival)

    def settle(transfer, outcome):
        transfer.outcome.set_result(outcome)  # Raises if it is settled twice.
        if not transfer.sending:
            received.append(transfer.part.tobytes())

    conversation = Conversation(1, _context(None), arrive, settle)
    conversation.start(link)
    conversation.send(Transfer(True, 1, 0, "uint8", 70_000, np.zeros(70_000, np.uint8), None))
    for _ in range(_INPUT_BYTES_MAX):
        pause()
        conversation.advance(link)
        if conversation.ended:
            return received, conversation.ended
    raise AssertionError("the conversation did not notice the end of its link")


def tcp_transfers(data):
    with _tcp_link(data) as link:
        return converse(link)


def grpc_transfers(data):
    chunks = iter(data[:_INPUT_BYTES_MAX].split(CHUNK_SEPARATOR))

    class Stream:
        async def read(self):
            return next(chunks, None)

        async def write(self, chunk):
            pass

    async def start():
        link = GrpcLink(1, set(), lambda: None)
        return link, asyncio.create_task(link.pump(Stream()))

    link, pump = _loop().run_until_complete(start())
    try:
        return converse(link, lambda: _loop().run_until_complete(asyncio.sleep(0)))
    finally:
        link.close()
        _loop().run_until_complete(pump)


def tcp_collective(data):
    """Gives the sum of ones and the peer's part, unless the call fails."""
    context = _context(lambda trouble: lane.fail(MismatchError("refused")))
    group = LinkGroup(_LANE_ID, 2, PIECE_BYTES, ranks_per_core=1, dial=None)
    lane = Lane("default", context, group)
    x, out = np.ones(MESSAGE_BYTES, np.uint8), np.zeros(MESSAGE_BYTES, np.uint8)
    with _tcp_link(data) as link:
        group.add(link)
        try:
            lane.run(_SUM, [x, out], None)
        except MismatchError:
            return None
        finally:
            group.close()
    assert data[:HEADER_BYTES] == COLLECTIVE_FRAME[:HEADER_BYTES], Header.parse(data[:HEADER_BYTES])
    assert out.tobytes() == (x + np.frombuffer(data, np.uint8, MESSAGE_BYTES, HEADER_BYTES)).tobytes()
    return out


def hello(data):
    async def accept():
        greeting = await handshake.read_hello(ours)
        assert data.startswith(greeting.pack())
        await handshake.verify(ours, greeting, b"secret")
        raise AssertionError("it got in without the secret")

    ours, theirs = socket.socketpair()
    with ours, theirs, suppress(ConnectionError):
        ours.setblocking(False)
        theirs.sendall(data[:_INPUT_BYTES_MAX])
        theirs.shutdown(socket.SHUT_WR)
        _loop().run_until_complete(accept())


def call(data):
    """As the daemon of rank 1 of 3 prepares a client's call. Gives the call, unless it is refused."""
    geometry = Geometry.for_buffer(1, 3, 64 << 10)
    try:
        parsed = Call.from_proto(common_pb2.Call.FromString(data))
        parsed.check_fits(geometry.size)
    except (DecodeError, HcommError):
        return None
    assert Call.from_proto(parsed.proto).signature == parsed.signature
    assert str(parsed)
    staged = StagedCall(parsed, geometry, np.empty(geometry.staging_bytes, np.uint8))
    staged.segment(staged.offsets[-1])
    Plan(parsed, Layout(3, False, None, False), geometry, np.empty(scratch_bytes(geometry), np.uint8))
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


_PAYLOAD = bytes(range(MESSAGE_BYTES))
_FRAMES = [
    frame(Kind.EAGER, 0, MESSAGE_BYTES, _PAYLOAD),
    frame(Kind.OFFER, 0, MESSAGE_BYTES),
    frame(Kind.DATA, 0, 0, _PAYLOAD),
    frame(Kind.ACCEPT),
    frame(Kind.CREDIT, 0, 1000),
    frame(Kind.LEAVING),
]
COLLECTIVE_FRAME = PREFIX.pack(0, _LANE_ID, 0, _SUM.signature) + TAIL.pack(0, 0, MESSAGE_BYTES, 0) + _PAYLOAD
_CALLS = [
    *(Call(op, "float32", 4, 1000, "sum", root=2, label="step") for op in Op),
    Call(Op.ALL_GATHER, "int8", 1, 3, counts=(1, 0, 2)),
    Call(Op.REDUCE_SCATTER, "int8", 1, 3, "max", counts=(1, 0, 2)),
    Call(Op.ALL_TO_ALL, "int8", 1, 3, send_counts=(1, 2, 3), recv_counts=(0, 2, 4)),
]

# Each target, with good inputs to start from.
SEEDS = {
    tcp_transfers: [b"".join(_FRAMES), *_FRAMES],
    grpc_transfers: [CHUNK_SEPARATOR.join(map(chunk, _FRAMES)), *map(chunk, _FRAMES)],
    tcp_collective: [COLLECTIVE_FRAME],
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
