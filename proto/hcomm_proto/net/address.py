"""Network and Unix socket addresses, as people write them."""

import contextlib
import ipaddress
import os
import re
from collections.abc import Iterator
from typing import NamedTuple, Self

UNIX_SCHEME = "unix:"
# The daemon's other sockets lie beside the one that it is given.
CLIENT_SOCKET_SUFFIX = ".client"
LINK_SOCKET_SUFFIX = ".link"

_HOST_AND_PORT = re.compile(
    r"(?:\[(?P<ipv6>[\w:.%-]{1,253})\]|(?P<name>[\w.-]{1,253}))(?::(?P<port>\d{1,5}))?", re.ASCII
)


class Address(NamedTuple):
    """A host name or IP address, and a port, which is 0 if none was given."""

    host: str
    port: int = 0

    @classmethod
    def parse(cls, text: str, *, needs_port: bool = False) -> Self:
        """From `HOST`, `HOST:PORT` or `[IPV6]:PORT`. Raises ValueError."""
        text = text.strip()
        match = _HOST_AND_PORT.fullmatch(f"[{text}]" if ip_of(text) and ":" in text else text)
        port = int(match["port"] or 0) if match else 0
        if not match or port > 65535 or (needs_port and not port) or (match["ipv6"] and not ip_of(match["ipv6"])):
            raise ValueError(f"must be {'HOST:PORT' if needs_port else 'HOST or HOST:PORT'}, with IPv6 in brackets")
        return cls(match["ipv6"] or match["name"], port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """Whether the host is written as loopback. Names are not resolved, as hosts may resolve them differently."""
        ip = ip_of(self.host)
        return ip.is_loopback if ip else self.host == "localhost"

    @property
    def is_wildcard(self) -> bool:
        ip = ip_of(self.host)
        return ip is not None and ip.is_unspecified


def ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """`host` as an IP address, or None if it is a name."""
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


@contextlib.contextmanager
def socket_address(path: str) -> Iterator[str]:
    """The address to bind or connect to for a Unix socket at `path`, valid within the block.

    It works even if `path` exceeds the kernel's limit of 107 bytes. A path that starts with "@" is an abstract socket.
    """
    if path.startswith("@"):
        yield "\0" + path[1:]
        return
    directory, name = os.path.split(os.path.abspath(path))
    descriptor = os.open(directory, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)
