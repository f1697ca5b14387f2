"""The members of one communicator, as one of them sees them."""

import collections
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import AuthError, RankIdentity
from hcomm_proto.ipc.cores import CpuShare, share_of
from hcomm_proto.limits import LONG_ROUND_TRIP_S_MIN
from hcomm_proto.net.address import Address
from hcomm_proto.root_info import LISTED_MEMBERS_MAX, Root
from hcomm_proto.topology.table import group_by
from hcomm_proto.v1.rendezvous_pb2 import MemberInfo, Membership
from hcomm_service.bootstrap.rendezvous import name_member
from hcomm_service.net.dialing import Callee, evident_tls_complaint


@dataclass(frozen=True)
class Peers:
    """One epoch's membership, with this rank's place in it and what it needs to call the others."""

    rank: int
    membership: Membership
    # Each rank's host, as a name or address that this rank can dial.
    hosts: list[str]
    secret: bytes = field(repr=False)
    settings: Settings
    # A sub-communicator has only some of the job's ranks, but the others still compete for its CPUs.
    parent_cpu_share: CpuShare | None = None

    @property
    def size(self) -> int:
        return len(self.hosts)

    @property
    def is_reconfigured(self) -> bool:
        """Whether this membership came from a shrink, grow or resume, and not from a rendezvous."""
        return bool(self.membership.stamp)

    @cached_property
    def round_trip_s(self) -> float:
        """The longest that any member has stated or measured. It is the same on every rank."""
        return max(info.round_trip for info in self.membership.members)

    @property
    def has_long_links(self) -> bool:
        return self.round_trip_s >= LONG_ROUND_TRIP_S_MIN

    def name(self, rank: int) -> str:
        """Describes a rank for an error message, with its host and pid."""
        return name_member(self.membership.members[rank])

    def identity(self, rank: int) -> RankIdentity:
        """The same facts as `name`, for code to compare."""
        info = self.membership.members[rank]
        return RankIdentity(rank, info.host_name, info.pid)

    def callee(self, rank: int) -> Callee:
        """How to call a rank's member of this epoch."""
        info = self.membership.members[rank]
        address = Address(self.hosts[rank], info.control_port)
        return Callee(address, info.member_id, self.secret, self.settings)

    async def certificate_error(self, rank: int, failure: BaseException | None = None) -> AuthError | None:
        """The error if a certificate keeps this rank from calling another, as when it has expired since they joined.

        `failure` is how a call failed. The other rank may have found the same fault and left, so it is asked last.
        """
        if not self.settings.tls:
            return None
        complaint = evident_tls_complaint(self.settings.tls, failure) or await self.callee(rank).tls_complaint()
        if not complaint:
            return None
        message = f"{self.name(self.rank)} cannot connect to {self.name(rank)}: {complaint.text}"
        return AuthError(message, [self.rank if complaint.is_callers_fault else rank])

    def participant_callee(self, rank: int) -> Callee:
        """How to call a rank whatever epoch it is in, as reconfiguration must."""
        return replace(self.callee(rank), scope=self.membership.members[rank].participant_id)

    def root(self) -> Root:
        """The root info that a newcomer joins with. Of a large communicator it lists a sample that spans the hosts."""
        membership = self.membership
        listed = membership.members[:: math.ceil(self.size / LISTED_MEMBERS_MAX)]
        members = tuple(dict.fromkeys(Address(info.host or membership.root_ip, info.control_port) for info in listed))
        return Root(members[0], membership.comm_id, self.secret, members=members)

    def first_sequences(self) -> dict[str, int]:
        """The sequence number of each stream's first call, where numbering goes on from an earlier epoch."""
        counts: collections.Counter[str] = collections.Counter()
        for info in self.membership.members if self.membership.keeps_counts else ():
            counts |= collections.Counter(dict(info.past.completed))
        return dict(counts)

    @cached_property
    def servers(self) -> list[list[int]]:
        """The ranks of each host: as their rank table says, or else those that can probably share memory."""
        infos = self.membership.members
        if infos[0].HasField("table"):
            return list(group_by(info.table.server for info in infos).values())
        first_with_key: dict[str, int] = {}
        firsts = []
        for info in infos:
            firsts.append(min((first_with_key.get(key, info.rank) for key in info.host_keys), default=info.rank))
            first_with_key.update({key: firsts[-1] for key in info.host_keys if key not in first_with_key})
        return list(group_by(firsts).values())

    @property
    def local_ranks(self) -> list[int]:
        """The ranks on this rank's host, itself included."""
        return next(ranks for ranks in self.servers if self.rank in ranks)

    @cached_property
    def cpu_share(self) -> CpuShare:
        """How crowded this rank's CPUs and quota are with the job's own processes."""
        if self.parent_cpu_share:
            return self.parent_cpu_share
        infos = self.membership.members
        kernel = _kernel_of(infos[self.rank])
        return share_of(infos[self.rank].cores, [info.cores for info in infos if _kernel_of(info) == kernel])

    def describe(self) -> list[dict[str, Any]]:
        """Where each rank is, for `Communicator.describe`. It is the same on every rank."""
        server_of = {rank: number for number, ranks in enumerate(self.servers) for rank in ranks}
        return [
            {
                "host_name": info.host_name,
                "pid": info.pid,
                "address": info.host or self.membership.root_ip,
                "port": info.control_port,
                "server": server_of[info.rank],
            }
            for info in self.membership.members
        ]


def _kernel_of(info: MemberInfo) -> str:
    """A host key starts with the kernel's id, which containers share as they share its cores."""
    return info.host_keys[0].partition("/")[0] if info.host_keys else ""
