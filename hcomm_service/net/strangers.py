"""Hangs up on callers that keep a connection to a control port without proving a secret.

gRPC closes a connection that is idle, but not one that keeps making calls, or that never takes a reply. It has no way
to close a chosen one either, so the socket is found among the process's descriptors.
"""

import asyncio
import collections
import ipaddress
import os
import socket
import stat
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

from hcomm_proto.net.address import Address

# A member makes one health check before its proof, and a client two. Age alone would not do as the rule, since a member
# that holds its GIL may take any time between them.
CALLS_MAX = 8
# Time is counted in looks, which need the event loop. So it stands still while this process holds its GIL.
LOOK_S = 1.0
_LOOKS_MAX = 5
# By then gRPC has closed a connection that makes no calls.
_REMEMBERED_LOOKS = 10


@dataclass
class _Stranger:
    call_count: int = 0
    open_count: int = 0
    looks: int = 0
    quiet_looks: int = 0  # Since its last call began.

    @property
    def has_overstayed(self) -> bool:
        keeps_calling = self.call_count > CALLS_MAX and self.looks > _LOOKS_MAX
        return keeps_calling or (self.open_count > 0 and self.quiet_looks > _LOOKS_MAX)


class Strangers:
    """The unproven connections of one port. Each is known by its `peer`, as gRPC's `context.peer()` gives it."""

    def __init__(self) -> None:
        self._strangers: dict[str, _Stranger] = {}
        self._proven_calls: collections.Counter[str] = collections.Counter()
        self._has_any = asyncio.Event()

    def note_proven_call(self, peer: str) -> None:
        """Called from a call's own task. The connection is left alone for as long as the call lasts."""

        def forget(_: object) -> None:
            self._proven_calls[peer] -= 1
            if not self._proven_calls[peer]:
                del self._proven_calls[peer]

        self._strangers.pop(peer, None)
        self._proven_calls[peer] += 1
        _this_task().add_done_callback(forget)

    def note_unproven_call(self, peer: str) -> None:
        """Called from a call's own task."""
        if peer in self._proven_calls:
            return
        stranger = self._strangers.setdefault(peer, _Stranger())

        def note_end(_: object) -> None:
            stranger.open_count -= 1

        stranger.call_count += 1
        stranger.open_count += 1
        stranger.quiet_looks = 0
        _this_task().add_done_callback(note_end)
        self._has_any.set()

    async def watch(self, port: int) -> None:
        """Closes the connections that pass a limit, until it is cancelled. It sleeps while there are no strangers."""
        while await self._has_any.wait():
            await asyncio.sleep(LOOK_S)
            unwanted = set()
            for peer, stranger in list(self._strangers.items()):
                stranger.looks += 1
                stranger.quiet_looks += 1
                if stranger.has_overstayed:
                    unwanted.add(peer)
                if peer in unwanted or stranger.quiet_looks > _REMEMBERED_LOOKS:
                    del self._strangers[peer]
            if unwanted:
                with suppress(OSError):  # Listing descriptors takes one.
                    _hang_up(port, unwanted)
            if not self._strangers:
                self._has_any.clear()


def _this_task() -> asyncio.Task[object]:
    task = asyncio.current_task()
    assert task
    return task


def _hang_up(port: int, peers: set[str]) -> None:
    """Shuts down the connections from `peers` to `port`. gRPC then closes their descriptors."""
    callers = set()
    for peer in peers:
        host, _, caller_port = unquote(peer).partition(":")[2].rpartition(":")
        with suppress(ValueError):  # gRPC may no longer know the address of one that has closed.
            callers.add(_plain(host.strip("[]"), int(caller_port)))
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                _shut_down_if_from(descriptor, port, callers)


def _shut_down_if_from(descriptor: int, port: int, callers: set[Address]) -> None:
    # Told that it does not block, Python leaves the socket's mode alone even if the program has set a default timeout.
    connection = socket.socket(socket.AF_INET6, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        is_tcp = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP
        is_ip = connection.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) in (socket.AF_INET, socket.AF_INET6)
        if (
            is_tcp
            and is_ip
            and connection.getsockname()[1] == port
            and _plain(*connection.getpeername()[:2]) in callers
        ):
            connection.shutdown(socket.SHUT_RDWR)
    finally:
        connection.detach()


def _plain(host: str, port: int) -> Address:
    """One spelling for an address, which may come as IPv4 or as IPv6, and with or without a zone."""
    ip = ipaddress.ip_address(host.partition("%")[0])
    return Address(str(getattr(ip, "ipv4_mapped", None) or ip), port)
