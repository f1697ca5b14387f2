"""Opens a shm or tcp link: each end proves the secret to the other, in four messages of fixed size.

1. The dialler says whom it wants, who it is, and a nonce.
2. The acceptor answers with its own nonce, and a proof.
3. The dialler sends its proof.
4. The acceptor says whether this attempt stands. Over a Unix socket, the ring's descriptor comes with that.
"""

import asyncio
import hmac
import secrets
import socket
import struct
from typing import NamedTuple, Self

from hcomm_proto.ipc.regions import Region
from hcomm_proto.net import auth
from hcomm_service.links.descriptors import peek_descriptor

_MAGIC = b"hcomm\x00\x00\x01"
_NONCE_BYTES = 16
_PROOF_BYTES = 32
_HELLO = struct.Struct(f"<8s16sIII{_NONCE_BYTES}s")
_ACCEPTED, _DECLINED = b"Y", b"N"


class Hello(NamedTuple):
    """The dialler's first message. `member_id` is the member that it wants, and `rank` is its own."""

    member_id: str
    rank: int
    stamp: int
    lane_id: int
    nonce: bytes

    @classmethod
    def new(cls, member_id: str, rank: int, stamp: int, lane_id: int) -> Self:
        return cls(member_id, rank, stamp, lane_id, secrets.token_bytes(_NONCE_BYTES))

    @classmethod
    def parse(cls, message: bytes) -> Self:
        magic, member_id, *rest = _HELLO.unpack(message)
        if magic != _MAGIC:
            raise ConnectionError("it does not speak hcomm")
        return cls(member_id.hex(), *rest)

    def pack(self) -> bytes:
        return _HELLO.pack(_MAGIC, bytes.fromhex(self.member_id), *self[1:])

    def proof(self, secret: bytes, role: bytes, acceptor_nonce: bytes) -> bytes:
        """Signs this exchange. `role` differs between the ends, so that neither's proof can serve as the other's."""
        return auth.sign(secret, role + self.pack() + acceptor_nonce)


async def introduce(connection: socket.socket, hello: Hello, secret: bytes) -> bool:
    """Runs the dialler's side, and returns whether the link was accepted. Raises OSError.

    The acceptor's answer stays in the socket until `finish`.
    """
    connection.send(hello.pack(), socket.MSG_NOSIGNAL)
    answer = await _read(connection, _NONCE_BYTES + _PROOF_BYTES)
    nonce = answer[:_NONCE_BYTES]
    _check(answer[_NONCE_BYTES:], hello.proof(secret, b"accept", nonce))
    connection.send(hello.proof(secret, b"dial", nonce), socket.MSG_NOSIGNAL)
    await readable(connection)
    if not (decision := connection.recv(1, socket.MSG_PEEK)):
        raise ConnectionResetError("it closed the connection")
    return decision == _ACCEPTED


def offered_ring(connection: socket.socket) -> Region:
    """Maps the ring of a shm link that has been accepted. After an OSError, the dialler can try again."""
    if (descriptor := peek_descriptor(connection)) is None:
        raise ConnectionError("it sent no ring")
    return Region(descriptor, writable=True, lendable=False)


def finish(connection: socket.socket) -> None:
    """The dialler's last step, after which the socket carries only the link's own traffic."""
    connection.recv(1)


async def read_hello(connection: socket.socket) -> Hello:
    """The acceptor's first step, which tells it whose secret to use."""
    return Hello.parse(await _read(connection, _HELLO.size))


async def verify(connection: socket.socket, hello: Hello, secret: bytes) -> None:
    """The acceptor's second step: proves the secret, and checks the dialler's proof. Raises OSError."""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    connection.send(nonce + hello.proof(secret, b"accept", nonce), socket.MSG_NOSIGNAL)
    _check(await _read(connection, _PROOF_BYTES), hello.proof(secret, b"dial", nonce))


def accept(connection: socket.socket, ring: Region | None) -> None:
    """Accepts the link, and sends `ring` if there is one."""
    if ring:
        socket.send_fds(connection, [_ACCEPTED], [ring.descriptor])
    else:
        connection.send(_ACCEPTED, socket.MSG_NOSIGNAL)


def decline(connection: socket.socket) -> None:
    """Tells the dialler that this connection will not be the link, as when both ranks dialled at once."""
    connection.send(_DECLINED, socket.MSG_NOSIGNAL)


def _check(proof: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(proof, expected):
        raise ConnectionError("it does not know the secret")


async def _read(connection: socket.socket, size_bytes: int) -> bytes:
    message = b""
    while len(message) < size_bytes:
        more = await asyncio.get_running_loop().sock_recv(connection, size_bytes - len(message))
        if not more:
            raise ConnectionResetError("it closed the connection")
        message += more
    return message


async def readable(connection: socket.socket) -> None:
    """Waits until there is something to read, or the other end has closed."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(connection)
