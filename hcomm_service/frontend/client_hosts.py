"""Finds out that the host of a client on TCP has vanished.

A client that is only paused is late, and not lost. It cannot answer gRPC's pings, but its kernel still acknowledges
data and TCP's keepalive probes. So the daemon goes by those. It does the timing itself, since `TCP_USER_TIMEOUT` also
ends a connection whose reader has merely stopped reading, and gRPC would not say why a call had ended.
"""

import asyncio
import math
import socket
import struct
import time
from contextlib import suppress
from typing import NamedTuple

from hcomm_proto.ipc.descriptors import borrowed_socket, find_sockets
from hcomm_service.frontend.errors import ClientSilentError
from hcomm_service.net.ends import address_of_caller, far_end

_POLL_S = 0.4
# Linux's limits. It closes a connection after that many unanswered probes, which must take longer than our own timeout.
_PROBES_MAX, _PROBE_INTERVAL_S_MAX = 127, 32767
_TCP_INFO = struct.Struct("3xBB19xI16xI8xI")


class _TcpInfo(NamedTuple):
    """The fields of Linux's `tcp_info` that `_TCP_INFO` picks."""

    unanswered_probes: int
    backoff: int
    unacknowledged_segments: int
    since_data_sent_ms: int
    since_acknowledgement_ms: int

    @property
    def is_owed_an_answer(self) -> bool:
        # Probes of a full receiver back off to minutes apart, so the loss of one of those must not count.
        if self.unanswered_probes > bool(self.backoff):
            return True
        return bool(self.unacknowledged_segments) and self.since_data_sent_ms < self.since_acknowledgement_ms


async def wait_while_host_answers(event: asyncio.Event, peer: str, own_port: int, silence_s_max: float) -> None:
    """Waits for `event`. Raises ClientSilentError if a client's host has owed an answer for `silence_s_max`.

    `peer` is gRPC's name for the client's end of a TCP connection to `own_port`.
    """
    connection, loop = _ClientConnection(peer, own_port, silence_s_max), asyncio.get_running_loop()
    heard_s, polled_at_s = loop.time(), time.monotonic()
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_S):
                await event.wait()
                return
        info = connection.info()
        since_poll_s, polled_at_s = time.monotonic() - polled_at_s, time.monotonic()
        if not info or not info.is_owed_an_answer or info.since_acknowledgement_ms < 1000 * since_poll_s:
            heard_s = loop.time()
        elif loop.time() - heard_s >= silence_s_max + _POLL_S:  # The silence began at some time after that poll.
            raise ClientSilentError(silence_s_max)


class _ClientConnection:
    """gRPC's socket to one client. gRPC may close it at any time, so its address is checked at each use."""

    def __init__(self, peer: str, own_port: int, silence_s_max: float) -> None:
        self._far_end, self._own_port = address_of_caller(peer), own_port
        self._probe_interval_s = math.ceil(min(2 * silence_s_max / _PROBES_MAX, _PROBE_INTERVAL_S_MAX))
        self._descriptor: int | None = None

    def info(self) -> _TcpInfo | None:
        """The state of the connection, or None if it cannot be had. The first call turns keepalive probes on."""
        with suppress(OSError):
            if is_new := self._descriptor is None:
                self._descriptor = next(find_sockets(self._is_this), None)
            if self._descriptor is not None:
                with borrowed_socket(self._descriptor) as connection:
                    if self._is_this(connection):
                        if is_new:
                            self._start_probing(connection)
                        state = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                        return _TcpInfo(*_TCP_INFO.unpack(state))
        return None

    def _is_this(self, connection: socket.socket) -> bool:
        return far_end(connection) == self._far_end and connection.getsockname()[1] == self._own_port

    def _start_probing(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, self._probe_interval_s)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, self._probe_interval_s)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES_MAX)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
