"""Where daemons answer `hcomm status` on their own machine. v1/status.proto has the protocol."""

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
    """Those in this network namespace, each with its process id."""
    table = Path("/proc/net/unix").read_text(errors="replace")
    return {name: int(pid) for name, pid in re.findall(r" (@hcomm-monitor-(\d+)-[0-9a-f]+)$", table, re.MULTILINE)}


def user_at_other_end(connection: socket.socket) -> int:
    return int(_CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))[1])
