"""Who goes on when members meet again: the rules, with no network and no clock."""

import collections
import secrets
from collections.abc import Sequence, Set

from hcomm_proto.errors import CommTimeoutError, HcommError, PeerLostError, name_ranks
from hcomm_proto.v1.rendezvous_pb2 import JoinRequest, MemberInfo, Membership, Regrouping
from hcomm_service.bootstrap.rendezvous import name_member


def verb_of(purpose: Regrouping.Purpose) -> str:
    return Regrouping.Purpose.Name(purpose).lower()


class Quorum:
    """Ranks are those of the `old` membership. It has at least one request whenever it is asked something."""

    def __init__(self, old: Membership) -> None:
        self.requests: dict[int, JoinRequest] = {}
        # Those that the host could not reach; those of them that it failed to again; and those known to have ended.
        self.absent: set[int] = set()
        self.absent_again: set[int] = set()
        self.dead: set[int] = set()
        self._old = old

    @property
    def purpose(self) -> Regrouping.Purpose:
        return max(request.regrouping.purpose for request in self.requests.values())

    @property
    def voters(self) -> set[int]:
        """All but the excluded. An excluded rank has no say in that."""
        voters = set(range(len(self._old.members)))
        for rank in sorted(self.requests):
            if rank in voters:
                voters.difference_update(self.requests[rank].regrouping.exclude)
        return voters

    @property
    def present(self) -> set[int]:
        return self.voters & self.requests.keys()

    @property
    def missing(self) -> set[int]:
        return self.voters - self.requests.keys()

    @property
    def doubted(self) -> set[int]:
        """Lost, by the word of most. One rank's is not enough: after being frozen, it takes all others for lost."""
        counts = collections.Counter(rank for each in self.requests.values() for rank in each.regrouping.suspects)
        return {rank for rank, count in counts.items() if 2 * count > len(self.requests)}

    def is_quorum(self, ranks: Set[int]) -> bool:
        """A majority; or all who were there before a `grow`, so that newcomers cannot take the job down with them."""
        voters = self.voters
        others = voters - ranks
        if 2 * len(others) < len(voters):
            return True
        veterans = {rank for rank in voters if self._old.members[rank].HasField("past")}
        is_unused = not any(any(request.info.past.completed.values()) for request in self.requests.values())
        others_cannot_go_on = 2 * len(others) == len(voters) or (is_unused and others <= self.dead)
        return bool(veterans) and veterans <= ranks and others_cannot_go_on

    def is_complete(self, *, patient: bool, expired: bool) -> bool:
        """While `patient`, even the doubted are waited for."""
        if self.purpose != Regrouping.SHRINK:
            return not self.missing
        awaited = self.missing - self.absent - (set() if patient else self.doubted)
        return (expired or not awaited) and self.is_quorum(self.present)

    def failure(self, *, expired: bool) -> HcommError | None:
        """Why an incomplete roll call will stay so."""
        voters, missing, name = self.voters, self.missing, self._old.name
        if self.purpose != Regrouping.SHRINK and (dead := missing & self.dead):
            who = name_member(self._old.members[min(dead)]) if len(dead) == 1 else name_ranks(dead)
            return PeerLostError(f"cannot {verb_of(self.purpose)} {name} without {who}; call shrink instead", dead)
        # One silence may be from a cut at the host that has healed since. It must not fail all who came here.
        absent = missing & (self.absent_again | self.dead)
        if self.purpose == Regrouping.SHRINK and not self.is_quorum(voters - absent):
            return PeerLostError(
                f"cannot shrink {name}: with {name_ranks(absent)} gone or out of reach, {len(voters - absent)} of "
                f"{len(voters)} are left, which is no majority. If you know that the rest are not going on by "
                "themselves, pass them as `exclude`",
                absent,
            )
        if expired:
            return CommTimeoutError(
                f"{name_ranks(missing)} of {name} did not call {verb_of(self.purpose)} in time", missing
            )
        return None

    def frozen(self) -> "Quorum":
        """A copy that stays as it is during a vote."""
        frozen = Quorum(self._old)
        frozen.requests, frozen.dead = dict(self.requests), set(self.dead)
        return frozen

    def newcomers(self) -> list[MemberInfo]:
        infos = (info for rank in sorted(self.requests) for info in self.requests[rank].regrouping.newcomers)
        return list({info.participant_id: info for info in infos}.values())

    def membership(self, newcomers: Sequence[MemberInfo]) -> Membership:
        old = self._old
        new = Membership(
            comm_id=old.comm_id,
            epoch=old.epoch + 1,
            name=old.name,
            root_ip=old.root_ip,
            members=[*(self.requests[rank].info for rank in sorted(self.present)), *newcomers],
            stamp=secrets.randbits(31) + 1,
            keeps_counts=self.purpose == Regrouping.RESUME,
        )
        for rank, info in enumerate(new.members):
            info.rank = rank
            if newcomers:  # They are in no rank table.
                info.ClearField("table")
        return new
