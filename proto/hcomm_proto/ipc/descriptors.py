"""Looking at sockets that other code owns. gRPC does not say which are its own, so they are found by address."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def borrowed_socket(descriptor: int) -> Iterator[socket.socket]:
    """A socket object for `descriptor`, which stays open and unchanged. Raises OSError if it is no socket.

    The object's `type` is not the socket's: ask for `SO_TYPE`.
    """
    # Without this flag, Python would make the socket non-blocking if there is a default timeout, in every process that
    # shares it. With the flag, Python takes it to be so already.
    connection = socket.socket(type=socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        yield connection
    finally:
        connection.detach()


def find_sockets(is_wanted: Callable[[socket.socket], bool]) -> Iterator[int]:
    """The descriptors of this process's sockets that satisfy `is_wanted`. An OSError from that means no."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError), borrowed_socket(descriptor) as connection:
            if is_wanted(connection):
                yield descriptor
