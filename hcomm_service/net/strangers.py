"""Hangs up on callers that keep a connection to a control port without proving a secret.

gRPC closes a connection that is idle, but not one that keeps making calls, or that never takes a reply. It has no way
to close a chosen one either, so the socket is found among the process's descriptors.
"""

import asyncio
import collections
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from hcomm_proto.ipc.descriptors import borrowed_socket, find_sockets
from hcomm_service.net.ends import address_of_caller, far_end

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
    open_calls: set[asyncio.Task[object]] = field(default_factory=set)
    looks: int = 0
    quiet_looks: int = 0  # Since its last call began.

    @property
    def has_overstayed(self) -> bool:
        keeps_calling = self.call_count > CALLS_MAX and self.looks > _LOOKS_MAX
        return keeps_calling or (bool(self.open_calls) and self.quiet_looks > _LOOKS_MAX)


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
        stranger.call_count += 1
        stranger.open_calls.add(_this_task())
        stranger.quiet_looks = 0
        _this_task().add_done_callback(stranger.open_calls.discard)
        self._has_any.set()

    @contextmanager
    def letting_call_last(self, peer: str) -> Iterator[None]:
        """Entered from an unproven call's own task. Whoever uses it must bound the number of such calls."""
        if stranger := self._strangers.get(peer):
            stranger.open_calls.discard(_this_task())
        try:
            yield
        finally:
            self.note_unproven_call(peer)  # The caller may never take the rest of its reply.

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
        with suppress(ValueError):  # gRPC may no longer know the address of one that has closed.
            callers.add(address_of_caller(peer))

    def is_unwanted(connection: socket.socket) -> bool:
        return far_end(connection) in callers and connection.getsockname()[1] == port

    for descriptor in find_sockets(is_unwanted):
        with suppress(OSError), borrowed_socket(descriptor) as connection:
            connection.shutdown(socket.SHUT_RDWR)
