"""The abstract Unix sockets on which daemons answer `hcomm status` locally. v1/status.proto has the protocol."""

import os
import re
import secrets
import socket
import struct
from pathlib import Path

_CREDENTIALS = struct.Struct("3i")


def new_socket_name() -> str:
    return f"@hcomm-monitor-{os.getpid()}-{secrets.token_hex(8)}"


def find_socket_names() -> dict[str, int]:
    """The monitor sockets in this network namespace, each with the id of its process."""
    table = Path("/proc/net/unix").read_text(errors="replace")
    return {name: int(pid) for name, pid in re.findall(r" (@hcomm-monitor-(\d+)-[0-9a-f]+)$", table, re.MULTILINE)}


def user_at_other_end(connection: socket.socket) -> int:
    """The user id of the process at the other end of a Unix socket."""
    return int(_CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))[1])
