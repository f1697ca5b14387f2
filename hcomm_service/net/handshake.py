"""Opens a connection of a shm or tcp link: each end proves the secret to the other, in messages of fixed size.

1. The dialler says whom it wants, who it is, and a nonce.
2. The acceptor answers with its own nonce, and a proof.
3. The dialler sends its proof. For a tcp link, its `Resumption` follows.
4. The acceptor sends its `Decision`. If it accepts, the ring's descriptor or its own `Resumption` comes with that.

On an encrypted connection, the TLS handshake comes before step 1.
"""

import hmac
import secrets
import socket
import struct
from enum import Enum
from typing import NamedTuple, Self

from hcomm_proto.ipc.regions import Region
from hcomm_proto.net import auth
from hcomm_service.links.connection import Connection
from hcomm_service.links.descriptors import peek_descriptor
from hcomm_service.net import encryption
from hcomm_service.net.sockets import readable

_MAGIC = b"hcomm\x00\x00\x01"
_NONCE_BYTES = 16
_PROOF_BYTES = 32
_HELLO = struct.Struct(f"<8s16sIII{_NONCE_BYTES}s")
_RESUMPTION = struct.Struct("<5I")


class Decision(Enum):
    """The acceptor's answer to a dialler that has proved the secret."""

    ACCEPTED = b"Y"
    # The acceptor's own attempt stands, as when both ranks dialled at once.
    DECLINED = b"N"
    # The acceptor has no more use for the link.
    CLOSED = b"X"


class Resumption(NamedTuple):
    """Which of a tcp link's connections this is, and how much of the other end's stream its sender has."""

    stripe: int
    # It rises with each connection of the stripe, so that an attempt which was overtaken can be told.
    serial: int
    consumed_count: int
    started_count: int
    missing_bytes: int

    @classmethod
    async def read(cls, connection: Connection) -> Self:
        return cls(*_RESUMPTION.unpack(await _read(connection, _RESUMPTION.size)))

    @property
    def position(self) -> tuple[int, int, int]:
        """As `TcpLink.attach` takes it."""
        return self.consumed_count, self.started_count, self.missing_bytes

    def pack(self) -> bytes:
        return _RESUMPTION.pack(*self)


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


async def introduce(connection: Connection, hello: Hello, secret: bytes) -> None:
    """Runs the dialler's side of the proofs. Like each step here, it raises OSError, or AuthError from TLS."""
    await encryption.start(connection)
    connection.send_message(hello.pack())
    answer = await _read(connection, _NONCE_BYTES + _PROOF_BYTES)
    nonce = answer[:_NONCE_BYTES]
    _check(answer[_NONCE_BYTES:], hello.proof(secret, b"accept", nonce))
    connection.send_message(hello.proof(secret, b"dial", nonce))


async def read_decision(connection: Connection) -> Decision:
    try:
        return Decision(await _read(connection, 1))
    except ValueError:
        raise ConnectionError("it does not speak hcomm") from None


async def is_ring_offered(connection: socket.socket) -> bool:
    """Waits for the decision on a shm link. It stays in the socket, with the ring's descriptor, until `finish`."""
    await readable(connection)
    if not (decision := connection.recv(1, socket.MSG_PEEK)):
        raise ConnectionResetError("it closed the connection")
    return decision == Decision.ACCEPTED.value


def offered_ring(connection: socket.socket) -> Region:
    """Maps the ring of a shm link that has been accepted. After an OSError, the dialler can try again."""
    if (descriptor := peek_descriptor(connection)) is None:
        raise ConnectionError("it sent no ring")
    return Region(descriptor, writable=True, lendable=False)


def finish(connection: socket.socket) -> None:
    """The dialler's last step, after which the socket carries only the link's own traffic."""
    connection.recv(1)


async def read_hello(connection: Connection) -> Hello:
    """The acceptor's first step, which tells it whose secret to use."""
    await encryption.start(connection)
    return Hello.parse(await _read(connection, _HELLO.size))


async def verify(connection: Connection, hello: Hello, secret: bytes) -> None:
    """The acceptor's second step: proves the secret, and checks the dialler's proof."""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    connection.send_message(nonce + hello.proof(secret, b"accept", nonce))
    _check(await _read(connection, _PROOF_BYTES), hello.proof(secret, b"dial", nonce))


def offer_ring(connection: socket.socket, ring: Region) -> None:
    """Accepts a shm link."""
    socket.send_fds(connection, [Decision.ACCEPTED.value], [ring.descriptor])


def _check(proof: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(proof, expected):
        raise ConnectionError("it does not know the secret")


async def _read(connection: Connection, size_bytes: int) -> bytes:
    message = b""
    while len(message) < size_bytes:
        if more := connection.try_receive(size_bytes - len(message)):
            message += more
        else:
            await readable(connection.socket)
    return message
