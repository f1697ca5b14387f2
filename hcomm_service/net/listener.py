"""Listening on plain sockets: those for links, for local clients and for `hcomm status`."""

import asyncio
import errno
import os
import socket
import stat
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from hcomm_proto.errors import ConnectError, HcommError
from hcomm_proto.ipc import forks
from hcomm_proto.net.address import CLIENT_SOCKET_SUFFIX, socket_address
from hcomm_service.net.sockets import readable
from hcomm_service.tasks import Tasks

BACKLOG = 4096
UNPROVEN_CONNECTIONS_MAX = 128
# How long a client, or `hcomm status`, has to send its first message. Unlike a peer, they do not dial again.
OWN_USER_PATIENCE_S = 30.0
_OUT_OF_DESCRIPTORS_PAUSE_S = 0.1


class Listener:
    """Accepts connections and hands each to a callback, with a limit on how many may be undecided at once.

    It keeps a spare descriptor, with which to accept when the process has run out. Only then can the callback tell a
    peer, which must not be left waiting, from a stray caller, which must not end the job.
    """

    def __init__(self, listening: socket.socket, adopt: Callable[[socket.socket], Awaitable[bool]]) -> None:
        """`adopt` serves a new connection, and returns whether it has kept it. If not, the connection is closed."""
        listening.setblocking(False)
        self._listening = forks.parent_only(listening)
        self._adopt = adopt
        self._serves_clients = str(listening.getsockname()).endswith(CLIENT_SOCKET_SUFFIX)
        self._tasks = Tasks()
        self._loop = asyncio.get_running_loop()
        self._spare: int | None = None
        self._take_spare()
        self._resume()

    async def close(self) -> None:
        self._loop.remove_reader(self._listening)
        self._listening.close()
        self._free_spare()
        await self._tasks.cancel()

    def _resume(self) -> None:
        if self._listening.fileno() >= 0:
            self._loop.add_reader(self._listening, self._accept)

    def _take_spare(self) -> None:
        if self._listening.fileno() >= 0:
            try:
                self._spare = os.eventfd(0)
            except OSError:
                self._loop.call_later(_OUT_OF_DESCRIPTORS_PAUSE_S, self._take_spare)

    def _free_spare(self) -> None:
        spare, self._spare = self._spare, None
        if spare is not None:
            os.close(spare)

    def _next_connection(self) -> socket.socket:
        try:
            return self._listening.accept()[0]
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE) or self._spare is None:
                raise
        self._free_spare()
        self._loop.call_soon(self._take_spare)
        return self._listening.accept()[0]

    def _accept(self) -> None:
        try:
            connection = self._next_connection()
        except (BlockingIOError, ConnectionError):
            return
        except (OSError, MemoryError):
            self._loop.remove_reader(self._listening)
            self._loop.call_later(_OUT_OF_DESCRIPTORS_PAUSE_S, self._resume)
            return
        connection.setblocking(False)
        if len(self._tasks) >= UNPROVEN_CONNECTIONS_MAX:
            # Idle connections must not keep members out. If the oldest is a member's, that member dials again.
            self._tasks.abandon_oldest()
        task = self._tasks.spawn(self._serve(forks.parent_only(connection)))
        task.add_done_callback(partial(_close_unless_adopted, connection))

    async def _serve(self, connection: socket.socket) -> bool:
        with suppress(OSError, HcommError):
            if self._serves_clients:  # Each client gets a thread, so wait until it has something to say.
                await asyncio.wait_for(readable(connection), OWN_USER_PATIENCE_S)
            return await self._adopt(connection)
        return False


def _close_unless_adopted(connection: socket.socket, serving: asyncio.Task[bool]) -> None:
    adopted = False
    try:
        adopted = not serving.cancelled() and serving.result()
    finally:
        if not adopted:
            connection.close()


def listen_unix(path: str, kind: socket.SocketKind = socket.SOCK_SEQPACKET) -> socket.socket:
    """A listening Unix socket. A `path` that starts with "@" is an abstract name."""
    listening = socket.socket(socket.AF_UNIX, kind)
    try:
        with socket_address(path) as address:
            listening.bind(address)
        listening.listen(BACKLOG)
    except OSError:
        listening.close()
        raise
    return listening


@contextmanager
def claimed_socket_path(path: str, kind: socket.SocketKind) -> Iterator[None]:
    """Reserves `path` for a socket: removes one that a killed daemon left there, and removes ours on exit."""
    with suppress(FileNotFoundError):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise ConnectError(f"{path} exists and is not a socket; choose another path")
        with socket.socket(socket.AF_UNIX, kind) as probe, socket_address(path) as address:
            probe.setblocking(False)
            try:
                with suppress(BlockingIOError):  # Something listens, and its backlog is full.
                    probe.connect(address)
            except ConnectionRefusedError:
                os.unlink(path)
            else:
                raise ConnectError(f"{path} is in use by another daemon; stop it, or choose another path")
    try:
        yield
    finally:
        with suppress(FileNotFoundError):
            os.unlink(path)
