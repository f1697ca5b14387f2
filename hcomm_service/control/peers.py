"""The members of one communicator, as one of them sees them."""

from dataclasses import dataclass, field

from hcomm_proto.address import Address
from hcomm_proto.config import Settings
from hcomm_proto.v1.rendezvous_pb2 import Membership
from hcomm_service.control.dialing import Callee
from hcomm_service.control.rendezvous import name_member


@dataclass(frozen=True)
class Peers:
    rank: int
    membership: Membership
    # Each rank's host, under the name that works from here.
    hosts: list[str]
    secret: bytes = field(repr=False)
    settings: Settings

    @property
    def size(self) -> int:
        return len(self.hosts)

    def name(self, rank: int) -> str:
        return name_member(self.membership.cards[rank])

    def callee(self, rank: int) -> Callee:
        card = self.membership.cards[rank]
        address = Address(self.hosts[rank], card.control_port)
        return Callee(address, card.member_id, self.secret, self.settings)
