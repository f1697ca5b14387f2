"""The addresses at the ends of gRPC's connections, in one spelling, so that its sockets can be found by them."""

import ipaddress
import socket
from urllib.parse import unquote

from hcomm_proto.net.address import Address


def plain_address(host: str, port: int) -> Address:
    """One spelling for an IP address, which may come with a zone, or as IPv4 within IPv6. Raises ValueError."""
    ip = ipaddress.ip_address(host.partition("%")[0])
    return Address(str(getattr(ip, "ipv4_mapped", None) or ip), port)


def address_of_caller(peer: str) -> Address:
    """The plain address in what gRPC's `context.peer()` gives. Raises ValueError if that has none."""
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    return plain_address(host.strip("[]"), int(port))


def far_end(connection: socket.socket) -> Address | None:
    """The plain address that a TCP socket leads to, or None for another kind. Raises OSError if it is not connected."""
    is_ip = connection.family in (socket.AF_INET, socket.AF_INET6)
    if not is_ip or connection.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) != socket.IPPROTO_TCP:
        return None
    return plain_address(*connection.getpeername()[:2])
