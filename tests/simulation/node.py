"""One rank: the daemon's own `Liveness` and `Participant`, driven as `Member` and `Epochs` drive them."""

import asyncio
from contextlib import contextmanager
from functools import partial

from hcomm_proto.errors import ClosedError, NotFoundError
from hcomm_proto.v1.peer_pb2 import Departure, Notice, RankReport
from hcomm_proto.v1.rendezvous_pb2 import JoinRequest, MemberInfo, Regrouping
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.bootstrap.rendezvous import shared_settings
from hcomm_service.health.liveness import Liveness
from hcomm_service.reconfiguration.admission import await_admission
from hcomm_service.reconfiguration.participant import Participant
from simulation.clients import PeerClient, RendezvousClient
from simulation.network import Process

SECRET = b"secret"
LONG_TIMEOUT_S = 14400.0
# The longest that a member takes to notice that a call has finished, or that a leaving one takes to deliver its data.
_POLL_S_MAX = 0.05


class Node(Process):
    """A rank's process. Its `number` stays the same in every epoch, and serves as its port."""

    def __init__(self, world, number):
        super().__init__(world.network)
        self.world = world
        self.number = number
        self.participant = Participant(SECRET, world.settings, RendezvousClient(self))
        self.liveness = None
        self.is_leaving = self.has_left = False
        # What this rank's calls have raised for: the numbers of the ranks reported lost, and any other failures.
        self.blamed = set()
        self.failures = []
        self._members = {}
        self._settled = None
        self._finished_calls = 0
        self._is_stopped = False

    def __repr__(self):
        return f"node {self.number}"

    @property
    def peers(self):
        return self.participant.peers

    @property
    def view(self):
        return self.liveness.view

    @property
    def members(self):
        """The nodes of its current epoch, in rank order."""
        return [self.world.nodes[info.control_port] for info in self.peers.membership.members]

    def info(self):
        member_id, participant_id = self.participant.next_member_id, self.participant.id
        return MemberInfo(
            rank=self.number, control_port=self.number, member_id=member_id, participant_id=participant_id
        )

    def serving_participant(self):
        if self.has_left:
            raise NotFoundError("no such rendezvous is open")
        return self.participant

    async def liveness_of(self, member_id):
        """As `Registry.member`."""
        if self._settled and member_id == self.participant.next_member_id:
            await self._settled.wait()
        if member_id not in self._members:
            raise NotFoundError("that rank is not here")
        return self._members[member_id]

    async def enter(self, peers):
        """Starts an epoch, and returns its nodes."""
        self.world.note_membership(peers.membership)
        self.liveness = Liveness(peers, partial(self._hear, peers), PeerClient(self, peers))
        self._members[peers.membership.members[peers.rank].member_id] = self.liveness
        self._finished_calls, self._is_stopped = 0, False
        self.participant.install(peers, self.liveness)
        is_started = await self.liveness.start(2 * self.world.liveness_timeout_s)
        assert is_started or peers.is_reconfigured
        return self.members

    async def join(self, member):
        """Waits at the node `member` until it is admitted."""
        settings = self.world.settings
        request = JoinRequest(info=self.info(), config=shared_settings(settings), timeout=LONG_TIMEOUT_S)
        callee = member.peers.participant_callee(member.peers.rank)
        with self._registered():
            membership = await await_admission(self.participant.rendezvous_client, [callee], request)
        rank = [info.control_port for info in membership.members].index(self.number)
        return await self.enter(Peers(rank, membership, [""] * len(membership.members), SECRET, settings))

    async def shrink(self, timeout_s=LONG_TIMEOUT_S):
        if not self._is_stopped:
            self._is_stopped = True
            self.liveness.publish(Notice(goodbye=RankReport(rank=self.peers.rank)))
        return await self._regroup(Regrouping(purpose=Regrouping.SHRINK), timeout_s)

    async def grow(self):
        newcomers = self.participant.admissions.infos
        return await self._regroup(Regrouping(purpose=Regrouping.GROW, newcomers=newcomers), LONG_TIMEOUT_S)

    async def leave(self):
        self.is_leaving = True
        peers, liveness, random = self.peers, self.liveness, self.world.random
        _depart(peers, liveness, abstains=self.participant.abstain())
        if not self._is_stopped and random.random() < 0.5:
            await asyncio.sleep(random.uniform(0, _POLL_S_MAX))
        self._is_stopped = True
        await liveness.hand_over(self.world.liveness_timeout_s)
        await self._close(peers, liveness)
        self.has_left = True
        self.participant.close()
        if random.random() < 0.7:  # Otherwise the process lives on, as a shared daemon does.
            self.world.scheduler.after(random.uniform(0, 0.01), self.kill)

    def finish_call(self):
        """Notes that a collective has finished. A member from before a grow then soon confirms the newcomers."""
        self._finished_calls += 1
        if self.peers.membership.members[self.peers.rank].HasField("past"):
            self.loop.call_later(self.world.random.uniform(0, _POLL_S_MAX), self._confirm, self.peers)

    def stall_on(self, node):
        self.loop.call_soon(self.liveness.watch_awaited, f"stream {node.number}", self.members.index(node))

    def _confirm(self, peers):
        if peers is self.peers and not self._is_stopped:
            self.liveness.publish(Notice(confirmation=peers.rank))

    async def _regroup(self, regrouping, timeout_s):
        old, liveness, request = self.peers, self.liveness, JoinRequest(info=self.info(), regrouping=regrouping)
        request.info.past.completed["default"] = self._finished_calls
        with self._registered():
            peers = await self.participant.regroup(request, timeout_s)
        if self.is_leaving:
            raise ClosedError("this rank is over")
        _depart(old, liveness, abstains=False)
        self.loop.create_task(self._close(old, liveness))
        return await self.enter(peers)

    async def _close(self, peers, liveness):
        await liveness.close()
        del self._members[peers.membership.members[peers.rank].member_id]

    @contextmanager
    def _registered(self):
        self._settled = asyncio.Event()
        try:
            yield
        finally:
            self._settled.set()

    def _hear(self, peers, notice):
        # A rank that has gone on to shrink makes no call that could raise.
        if peers is not self.peers or (peers.rank in self.view.goodbyes and not self.is_leaving):
            return
        if notice.HasField("loss"):
            self.blamed.add(self.members[notice.loss.rank].number)
            self._is_stopped = True
        elif notice.HasField("failure"):
            self.failures.append(notice.failure.message)
            self._is_stopped = True


def _depart(peers, liveness, *, abstains):
    departure = Departure(rank=peers.rank, abstains=abstains)
    liveness.publish(Notice(goodbye=RankReport(rank=peers.rank)), Notice(departure=departure))
