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
from hcomm_proto.net.address import Address
from hcomm_proto.v1.rendezvous_pb2 import JoinRequest
from hcomm_service.net.dialing import Callee
from hcomm_service.net.ends import far_end, plain_address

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
    wanted = plain_address(*address)
    samples_us: set[int] = set()
    for descriptor in find_sockets(lambda connection: far_end(connection) == wanted):
        with suppress(OSError, struct.error), borrowed_socket(descriptor) as connection:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LEAST_ROUND_TRIP.size)
            samples_us.update(_LEAST_ROUND_TRIP.unpack(info))
    return min(samples_us - {_NO_SAMPLE}, default=0) / 1e6
