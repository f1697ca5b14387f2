"""Lists and destroys the TCP connections of one host, as `ss -K` does, but quickly enough to strike in mid-call."""

import errno
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.hosts import Host

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG = 4
_NLMSG_ERROR, _NLMSG_DONE, _SOCK_DIAG_BY_FAMILY, _SOCK_DESTROY = 2, 3, 20, 21
_NLM_F_REQUEST, _NLM_F_ACK, _NLM_F_DUMP = 0x1, 0x4, 0x300
_ESTABLISHED = 1 << 1
_HEADER, _REQUEST, _REPLY = struct.Struct("IHH8x"), struct.Struct("BBxxI48s"), struct.Struct("B3x48s")
_ENDS = struct.Struct("!HH16s16s")


class End(NamedTuple):
    address: str
    port: int


class Connection(NamedTuple):
    """As one of its ends sees it. The kernel never gives another socket the same `identity`."""

    near: End
    far: End
    family: int
    identity: bytes


class Connections:
    """Its netlink socket belongs to the host's namespace, so it can reach no connection of any other."""

    def __init__(self, host: Host) -> None:
        self._socket = host.call(socket.socket, socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG)

    def close(self) -> None:
        self._socket.close()

    def established(self) -> list[Connection]:
        """gRPC uses IPv6 sockets for IPv4 addresses too."""
        families = socket.AF_INET, socket.AF_INET6
        return [_parse(reply) for family in families for reply in self._ask(_SOCK_DIAG_BY_FAMILY, _NLM_F_DUMP, family)]

    def destroy(self, connection: Connection) -> bool:
        """This end gets ECONNABORTED, and the other a reset. Returns False if the connection had ended already."""
        try:
            list(self._ask(_SOCK_DESTROY, _NLM_F_ACK, connection.family, connection.identity))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            return False
        return True

    def _ask(self, kind: int, flags: int, family: int, identity: bytes = b"") -> Iterator[bytes]:
        request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ESTABLISHED, identity)
        self._socket.send(_HEADER.pack(_HEADER.size + len(request), kind, _NLM_F_REQUEST | flags) + request)
        while True:
            unread = self._socket.recv(1 << 16)
            while unread:
                nbytes, kind, _ = _HEADER.unpack_from(unread)
                body, unread = unread[_HEADER.size : nbytes], unread[nbytes + -nbytes % 4 :]
                if kind in (_NLMSG_ERROR, _NLMSG_DONE):
                    if number := -struct.unpack_from("i", body)[0]:
                        raise OSError(number, os.strerror(number))
                    return
                yield body


def _parse(reply: bytes) -> Connection:
    family, identity = _REPLY.unpack_from(reply)
    near_port, far_port, near, far = _ENDS.unpack_from(identity)
    return Connection(End(_text(family, near), near_port), End(_text(family, far), far_port), family, identity)


def _text(family: int, packed: bytes) -> str:
    if family == socket.AF_INET:
        return socket.inet_ntoa(packed[:4])
    address = ipaddress.IPv6Address(packed)
    return str(address.ipv4_mapped or address)
