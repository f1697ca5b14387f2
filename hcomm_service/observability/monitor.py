"""Answers `hcomm status` and `hcomm trace`. It runs on the control loop, so it works while a job's calls hang."""

import asyncio
import io
import os
import socket
from collections.abc import AsyncIterator, Sequence

from google.protobuf import proto
from google.protobuf.message import DecodeError

from hcomm_proto.limits import HANDSHAKE_S
from hcomm_proto.net import monitors
from hcomm_proto.v1.peer_pb2 import InspectRequest
from hcomm_proto.v1.status_pb2 import RankStatus, StatusRequest
from hcomm_service.membership.member import Member
from hcomm_service.membership.registry import Registry
from hcomm_service.net import listener

_RANKS_AT_ONCE = 64
_REQUEST_BYTES_MAX = 1 << 20


async def survey(members: Sequence[Member], request: StatusRequest) -> AsyncIterator[RankStatus]:
    """Yields the status of every rank of each communicator that `members` are in and `request` asks for."""
    known = set(request.known_comm_ids)
    question = InspectRequest(
        latest_calls=request.latest_calls,
        latest_transfers=request.latest_transfers,
        threads=request.threads,
        stacks=request.stacks,
    )
    # Newest epoch first: just after a reconfiguration, the old epoch's member may still be here.
    for member in sorted(members, key=lambda member: -member.peers.membership.epoch):
        membership = member.peers.membership
        if membership.comm_id not in known and request.name in ("", membership.name):
            known.add(membership.comm_id)
            for start in range(0, member.peers.size, _RANKS_AT_ONCE):
                ranks = range(member.peers.size)[start : start + _RANKS_AT_ONCE]
                for status in await asyncio.gather(*(_status(member, rank, question) for rank in ranks)):
                    yield status


async def _status(member: Member, rank: int, question: InspectRequest) -> RankStatus:
    report = await member.diagnosis.inspect(rank, question)
    membership, view = member.peers.membership, member.liveness.view
    presence = RankStatus.PRESENT if report else RankStatus.SILENT
    return RankStatus(
        comm_id=membership.comm_id,
        comm_name=membership.name,
        rank=rank,
        host_name=membership.members[rank].host_name,
        pid=membership.members[rank].pid,
        presence=RankStatus.LOST if rank in view.losses else RankStatus.LEFT if rank in view.goodbyes else presence,
        reason=view.losses.get(rank),
        report=report,
    )


async def answer(registry: Registry, connection: socket.socket) -> bool:
    """Serves one caller of the monitor socket, as v1/status.proto describes. Returns False, to have it closed."""
    if monitors.user_at_other_end(connection) not in (os.getuid(), 0):
        return False
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(listener.OWN_USER_PATIENCE_S):  # It may be asking other daemons first.
        await loop.sock_sendall(connection, b"\x01")
        encoded = await loop.sock_recv(connection, 1)
    async with asyncio.timeout(HANDSHAKE_S):
        while more := await loop.sock_recv(connection, _REQUEST_BYTES_MAX - len(encoded)):
            encoded += more
    try:
        request = StatusRequest.FromString(encoded)
    except DecodeError:
        return False
    async for status in survey(registry.members if encoded else [], request):
        proto.serialize_length_prefixed(status, reply := io.BytesIO())
        await asyncio.wait_for(loop.sock_sendall(connection, reply.getvalue()), listener.OWN_USER_PATIENCE_S)
    return False
