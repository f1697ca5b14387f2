"""Keeps forked children out of their parent's connections.

A child that held them open would hide its parent's death from every peer. gRPC does not say which descriptors are its
own, so the child finds them by address.
"""

import collections
import contextlib
import gc
import os
import socket
import weakref
from collections.abc import Iterator

from hcomm_proto.ipc.descriptors import find_sockets

# gRPC's own fork handlers crash one child in twenty, so `grpc_copy` stands in for them. gRPC reads this when imported.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# Without this, gRPC prints a line to stderr for every connection that a peer closes.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
# TCP ports and Unix socket paths at either end of gRPC's connections.
_grpc_ends: collections.Counter[int | str] = collections.Counter()
_grpc_was_used = False
_collector_paused = False


def parent_only(connection: socket.socket) -> socket.socket:
    """Marks a socket to be disconnected in any forked child, and returns it."""
    _sockets.add(connection)
    return connection


@contextlib.contextmanager
def parent_only_grpc(port_or_socket_name: int | str) -> Iterator[None]:
    """Within this block, a forked child drops gRPC's connections on that TCP port, or to that Unix socket."""
    global _grpc_was_used
    _grpc_was_used = True
    _grpc_ends[port_or_socket_name] += 1
    try:
        yield
    finally:
        _grpc_ends[port_or_socket_name] -= 1
        if not _grpc_ends[port_or_socket_name]:
            del _grpc_ends[port_or_socket_name]


def _is_grpc_socket(connection: socket.socket) -> bool:
    if connection.family == socket.AF_UNIX:
        return os.path.basename(connection.getpeername()) in _grpc_ends
    return (
        connection.family in (socket.AF_INET, socket.AF_INET6)
        and connection.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
        and (connection.getsockname()[1] in _grpc_ends or connection.getpeername()[1] in _grpc_ends)
    )


def _close_inherited() -> None:
    inherited = {connection.fileno() for connection in _sockets} - {-1}
    if _grpc_ends:
        inherited.update(find_sockets(_is_grpc_socket))
    if inherited:
        # Replaced, not closed: objects in the child still hold the numbers, and would close whatever reused them.
        placeholder = os.open(os.devnull, os.O_RDONLY)
        for descriptor in inherited:
            os.dup2(placeholder, descriptor, inheritable=False)
        os.close(placeholder)
    _sockets.clear()
    _grpc_ends.clear()


def _pause_collector() -> None:
    global _collector_paused
    if _grpc_was_used and gc.isenabled():
        _collector_paused = True
        gc.disable()


def _resume_collector() -> None:
    global _collector_paused
    if _collector_paused:
        _collector_paused = False
        gc.enable()


def _start_child() -> None:
    if _grpc_was_used:
        gc.freeze()  # Collecting one of the parent's gRPC objects would wait for ever on threads that are not here.
    _resume_collector()
    _close_inherited()


os.register_at_fork(before=_pause_collector, after_in_parent=_resume_collector, after_in_child=_start_child)
