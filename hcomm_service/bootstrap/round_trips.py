"""How far a rank is from the host that it asks for a membership.

No two ranks are further apart than twice the largest of these, so one figure from each rank shows whether links are
long. It is the kernel's least round trip on the call's own connection. That costs no traffic, and a busy process cannot
inflate it.
"""

import copy
import socket
import struct
from contextlib import suppress

from hcomm_proto.config import routes
from hcomm_proto.ipc.descriptors import borrowed_socket, find_sockets
from hcomm_proto.net.address import Address, ip_of
from hcomm_proto.v1.rendezvous_pb2 import JoinRequest
from hcomm_service.net.dialing import Callee

# `tcpi_min_rtt` of Linux's `tcp_info`, in microseconds.
_LEAST_ROUND_TRIP = struct.Struct("148xI")
_NO_SAMPLE = 2**32 - 1


async def with_round_trip(request: JoinRequest, callee: Callee) -> JoinRequest:
    """The request with the measured round trip, unless the user has stated one. A call to `callee` must be open."""
    if request.info.HasField("round_trip"):
        return request
    measured = copy.deepcopy(request)
    with suppress(OSError):  # The link then counts as short, which costs only speed.
        address = Address(await routes.resolve(callee.address.host, callee.settings), callee.address.port)
        if not address.is_loopback:
            measured.info.round_trip = least_round_trip_s(address)
    return measured


def least_round_trip_s(address: Address) -> float:
    """Of this process's connections to an IP address and port, or 0 if it has none. gRPC does not show its sockets."""

    def leads_there(connection: socket.socket) -> bool:
        if connection.family not in (socket.AF_INET, socket.AF_INET6):
            return False
        host, port = connection.getpeername()[:2]
        return port == address.port and _unmapped(host) == _unmapped(address.host)

    samples_us: set[int] = set()
    for descriptor in find_sockets(leads_there):
        with suppress(OSError, struct.error), borrowed_socket(descriptor) as connection:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LEAST_ROUND_TRIP.size)
            samples_us.update(_LEAST_ROUND_TRIP.unpack(info))
    return min(samples_us - {_NO_SAMPLE}, default=0) / 1e6


def _unmapped(host: str) -> object:
    """gRPC reaches an IPv4 address through an IPv6 socket, where it has another spelling."""
    ip = ip_of(host.partition("%")[0])
    return getattr(ip, "ipv4_mapped", None) or ip
