"""The rules of a reconfiguration, with no network and no clock: when it may go ahead, and with whom."""

import collections
import secrets
from collections.abc import Iterable, Sequence, Set

from hcomm_proto.errors import CommTimeoutError, HcommError, PeerLostError, name_ranks
from hcomm_proto.v1.rendezvous_pb2 import JoinRequest, MemberInfo, Membership, Regrouping
from hcomm_service.bootstrap.rendezvous import name_member


def verb_of(purpose: Regrouping.Purpose) -> str:
    """The call that a user makes for `purpose`: "grow", "resume" or "shrink"."""
    return Regrouping.Purpose.Name(purpose).lower()


class Quorum:
    """What a coordinator knows of the members, and what follows from it.

    A shrink needs a majority, and a grow or resume needs every member. Ranks are numbered as in the `old` membership.
    Its methods assume that there is at least one request.
    """

    def __init__(self, old: Membership) -> None:
        # The request of each member that is waiting at the coordinator.
        self.requests: dict[int, JoinRequest] = {}
        # Ranks that the coordinator failed to reach on its latest try.
        self.absent: set[int] = set()
        # Those of them that it also failed to reach on the try before.
        self.absent_again: set[int] = set()
        # Those of them that seem to have ended. That only saves waiting: a firewall can make a live rank seem so.
        self.dead: set[int] = set()
        self._abstainers: set[int] = set()
        self._is_confirmed = False
        self._old = old

    def learn(self, abstainers: Iterable[int], is_confirmed: bool) -> None:
        """Adds what one member has heard: who left without voting, and whether the newcomers count in full."""
        self._abstainers.update(abstainers)
        self._is_confirmed |= is_confirmed

    @property
    def purpose(self) -> Regrouping.Purpose:
        """What is to be done. If members differ, shrink wins over resume, and resume over grow."""
        return max(request.regrouping.purpose for request in self.requests.values())

    @property
    def voters(self) -> set[int]:
        """The ranks that count towards a majority.

        The excluded do not, and their own `exclude` lists are ignored. Nor, in a shrink, do ranks that left without
        voting. Coordinators may know of different ones, but each still needs more than half of those that can vote.
        """
        voters = set(range(len(self._old.members)))
        if self.purpose == Regrouping.SHRINK:
            voters -= self._abstainers
        for rank in sorted(self.requests):
            if rank in voters:
                voters.difference_update(self.requests[rank].regrouping.exclude)
        return voters

    @property
    def present(self) -> set[int]:
        """The voters that have sent their request."""
        return self.voters & self.requests.keys()

    @property
    def missing(self) -> set[int]:
        """The voters that have not sent their request."""
        return self.voters - self.requests.keys()

    @property
    def suspected(self) -> set[int]:
        """The ranks that most requests report as lost.

        One rank's report is not enough: after being frozen, a rank takes all the others for lost.
        """
        counts = collections.Counter(rank for each in self.requests.values() for rank in each.regrouping.suspects)
        return {rank for rank, count in counts.items() if 2 * count > len(self.requests)}

    def is_quorum(self, ranks: Set[int]) -> bool:
        """Whether `ranks` may decide the next membership.

        A majority may, and so may a half that has all those who were members before the last `grow`.

        Until one of those earlier members confirms the newcomers, all of them together may too, however few they are.
        Otherwise newcomers that died as they were admitted would take the job down. For that to be safe, a majority
        must until then include an earlier member.
        """
        voters = self.voters
        earlier_members = {rank for rank in voters if self._old.members[rank].HasField("past")}
        has_all_earlier = bool(earlier_members) and earlier_members <= ranks
        if earlier_members and not self._is_confirmed:
            if has_all_earlier and self.purpose == Regrouping.SHRINK:
                return True
            if earlier_members.isdisjoint(ranks):
                return False
        return 2 * len(voters & ranks) + has_all_earlier > len(voters)

    def is_complete(self, *, in_grace: bool, expired: bool) -> bool:
        """Whether it is time to vote. While `in_grace`, even suspected ranks are waited for."""
        if self.purpose != Regrouping.SHRINK:
            return not self.missing
        awaited = self.missing - self.absent - (set() if in_grace else self.suspected)
        return (expired or not awaited) and self.is_quorum(self.present)

    def failure(self, *, expired: bool) -> HcommError | None:
        """The error, if the reconfiguration cannot succeed or its time is up. None if it is worth waiting."""
        voters, missing, name = self.voters, self.missing, self._old.name
        if self.purpose != Regrouping.SHRINK and (dead := missing & self.dead):
            who = name_member(self._old.members[min(dead)]) if len(dead) == 1 else name_ranks(dead)
            return PeerLostError(f"cannot {verb_of(self.purpose)} {name} without {who}; call shrink instead", dead)
        # One silence may come from a brief cut in the coordinator's own network, so it does not fail the shrink.
        absent = missing & (self.absent_again | self.dead)
        if self.purpose == Regrouping.SHRINK and not self.is_quorum(voters - absent):
            proviso = " until the newcomers have finished a call with the others" * (2 * len(absent) < len(voters))
            return PeerLostError(
                f"cannot shrink {name}: with {name_ranks(absent)} gone or out of reach, {len(voters - absent)} of "
                f"{len(voters)} are left, which is no majority{proviso}. If you know that the rest are not going on by "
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
        frozen.requests = dict(self.requests)
        frozen.learn(self._abstainers, self._is_confirmed)
        return frozen

    def newcomers(self) -> list[MemberInfo]:
        """The newcomers that wait at any of the members, each once."""
        infos = (info for rank in sorted(self.requests) for info in self.requests[rank].regrouping.newcomers)
        return list({info.participant_id: info for info in infos}.values())

    def membership(self, newcomers: Sequence[MemberInfo]) -> Membership:
        """The membership to propose: the members that are present, in their old order, and then `newcomers`."""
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
            if newcomers:  # The rank table does not list them, so it no longer applies.
                info.ClearField("table")
        return new
