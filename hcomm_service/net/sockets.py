"""Dialling the sockets of links, waiting for them, and reading a TCP connection's state from the kernel."""

import asyncio
import socket
import struct
from collections.abc import Callable

from hcomm_proto.config import routes
from hcomm_proto.ipc import forks
from hcomm_service.links.connection import Connection

# The start of Linux's `tcp_info`: the state, and the unanswered retransmissions and probes in a row.
_TCP_INFO = struct.Struct("BxBB")
_RECEIVING_STATES = (1, 4, 5)  # ESTABLISHED, FIN_WAIT1 and FIN_WAIT2.
# About a second without an answer. One more probe is allowed, since a healthy host answers only two a second.
_RETRANSMISSIONS_MAX, _PROBES_MAX = 1, 2


async def connect(family: int, kind: int, address: str | tuple[str, int]) -> Connection:
    """Raises OSError."""
    dialling = forks.parent_only(socket.socket(family, kind))
    try:
        dialling.setblocking(False)
        await asyncio.get_running_loop().sock_connect(dialling, address)
    except BaseException:
        dialling.close()
        raise
    return Connection(dialling)


async def connect_tcp(address: tuple[str, int], timeout_s: float) -> Connection:
    """`address` has an IP address. Raises OSError, which may be TimeoutError."""
    async with asyncio.timeout(timeout_s):
        connection = await connect(routes.family_of(address[0]), socket.SOCK_STREAM, address)
    connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


async def readable(connection: socket.socket) -> None:
    """Waits until there is something to read, or the other end has closed."""
    loop = asyncio.get_running_loop()
    await _ready(connection, loop.add_reader, loop.remove_reader)


async def writable(connection: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    await _ready(connection, loop.add_writer, loop.remove_writer)


async def _ready(connection: socket.socket, watch: Callable[..., object], unwatch: Callable[..., object]) -> None:
    ready = asyncio.Event()
    watch(connection, ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(connection)


def prepare_for_frames(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def is_stalled(connection: socket.socket) -> bool:
    """Whether nothing that was sent has got through for a while."""
    _, retransmissions, probes = _tcp_info(connection)
    return retransmissions > _RETRANSMISSIONS_MAX or probes > _PROBES_MAX


def has_ended(connection: socket.socket) -> bool:
    """Whether it was reset, or the other end will send no more."""
    return _tcp_info(connection)[0] not in _RECEIVING_STATES


def _tcp_info(connection: socket.socket) -> tuple[int, ...]:
    return _TCP_INFO.unpack(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))
