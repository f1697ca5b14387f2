"""Reconfiguration, by the daemon's own `Participant` and `Coordinator`, on a simulated network that may fail."""

import asyncio
import collections
import copy

import pytest

from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import HcommError, NotFoundError, PeerLostError
from hcomm_proto.v1.rendezvous_pb2 import JoinRequest, MemberInfo, Membership, Regrouping
from hcomm_service.bootstrap.client import AbsentError
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.reconfiguration import paxos
from hcomm_service.reconfiguration.participant import Participant
from simulation.world import LIVENESS_TIMEOUT_S, simulate

TIMEOUT_S = 300.0


class Node:
    """One rank's process, and its end of the network."""

    def __init__(self, job, number):
        self.number, self.is_dead, self.side = number, False, 0
        self.participant = Participant(b"secret", Settings(), self)
        self.task = None
        self._job = job

    def kill(self):
        self.is_dead = True
        self.participant.close()
        if self.task:
            self.task.cancel()

    async def shrink(self, suspects=()):
        regrouping = Regrouping(purpose=Regrouping.SHRINK, suspects=suspects)
        peers = await self.participant.regroup(
            JoinRequest(info=MemberInfo(pid=self.number), regrouping=regrouping), TIMEOUT_S
        )
        self.participant.install(peers)
        self._job.installed[peers.membership.epoch].add(peers.membership.SerializeToString(deterministic=True))
        return [info.pid for info in peers.membership.members]

    async def join(self, callee, request):
        return await self._call(callee, lambda participant: participant.serve_join(copy.deepcopy(request)))

    async def vote(self, callee, request):
        async def vote(participant):
            return participant.vote(request)

        return await self._call(callee, vote)

    async def _call(self, callee, serve):
        other = self._job.by_id[callee.scope]
        await self._cross(other)
        serving = asyncio.create_task(serve(other.participant))
        try:
            while not serving.done():
                await asyncio.wait([serving], timeout=1)
                await self._cross(other)
            return serving.result()
        except NotFoundError as error:
            raise AbsentError(str(error), is_dead=True) from None
        finally:
            if serving.done():
                serving.exception()
            elif self.side == other.side:  # Across a cut, the callee never learns that its caller gave up.
                serving.cancel()
            else:
                serving.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _cross(self, other):
        await asyncio.sleep(self._job.world.latency_s())
        for _ in range(int(LIVENESS_TIMEOUT_S)):
            if self.side == other.side and not self.is_dead:
                if other.is_dead:
                    raise AbsentError("connection refused", is_dead=True)
                return
            await asyncio.sleep(1)
        raise AbsentError("ping timeout", is_silent=True)


class Job:
    def __init__(self, world):
        self.world, self.random = world, world.random
        self.nodes = [Node(self, number) for number in range(world.size)]
        self.by_id = {node.participant.id: node for node in self.nodes}
        self.installed = collections.defaultdict(set)
        infos = [
            MemberInfo(rank=node.number, pid=node.number, participant_id=node.participant.id) for node in self.nodes
        ]
        for node in self.nodes:
            node.participant.install(
                Peers(node.number, Membership(members=infos), ["host"] * world.size, b"secret", Settings())
            )

    async def shrink(self, faults=(), arguments=lambda node: {}):
        """What each rank that is still alive gets. They come, and `faults` strike, at random moments."""

        async def come(node):
            await asyncio.sleep(self.random.uniform(0, 0.03))
            return await node.shrink(**arguments(node))

        async def strike(fault):
            await asyncio.sleep(self.random.uniform(0.02, 0.12))
            fault()

        coming = [node for node in self.nodes if not node.is_dead]
        for node in coming:
            node.task = asyncio.create_task(come(node))
        await asyncio.gather(*map(strike, faults))
        outcomes = await asyncio.gather(*(node.task for node in coming), return_exceptions=True)
        assert all(len(memberships) == 1 for memberships in self.installed.values()), "an epoch has two memberships"
        alive = {node.number: outcome for node, outcome in zip(coming, outcomes, strict=True) if not node.is_dead}
        assert all(isinstance(outcome, list | HcommError) for outcome in alive.values()), alive
        return alive

    def random_suspects(self, node):
        """Ranks saw different failures, and some were wrong."""
        return {
            "suspects": [each.number for each in self.nodes if self.random.random() < (0.7 if each.is_dead else 0.1)]
        }

    def cut_off(self, nodes):
        for node in nodes:
            node.side = 1


async def deaths(world):
    job = Job(world)
    victims = job.nodes[: (world.size - 1) // 2]  # Each is the coordinator in its turn.
    victims[0].kill()
    outcomes = await job.shrink([node.kill for node in victims[1:]], job.random_suspects)
    (members,) = set(map(tuple, outcomes.values()))
    assert set(outcomes) <= set(members) and list(members) == sorted(members) and 0 not in members


async def partition(world):
    job = Job(world)
    minority = job.random.sample(job.nodes, (world.size - 1) // 2)
    outcomes = await job.shrink([lambda: job.cut_off(minority)], job.random_suspects)
    (members,) = {tuple(outcomes[node.number]) for node in job.nodes if node not in minority}
    for node in minority:  # It may have had the result before the cut.
        assert type(outcomes[node.number]) is PeerLostError or tuple(outcomes[node.number]) == members
    outcomes = await job.shrink()
    assert all(type(outcomes[node.number]) is PeerLostError for node in minority)
    assert all(
        outcomes[node.number] == [n.number for n in job.nodes if not n.side] for node in job.nodes if not node.side
    )


async def anything(world):
    """Safety alone: the majority may well be lost."""
    job = Job(world)

    def rewire():
        for node in job.nodes:
            node.side = job.random.random() < 0.35

    for _ in range(4):
        faults = job.random.choices([rewire, rewire, lambda: job.random.choice(job.nodes).kill()], k=2)
        await job.shrink(faults)
    return len(job.installed)


@pytest.mark.parametrize("scenario", [deaths, partition])
@pytest.mark.parametrize("size", [3, 5, 8])
def test_the_majority_agrees_and_goes_on(scenario, size):
    for seed in range(60):
        simulate(scenario, size, seed)


def test_a_large_job_agrees():
    simulate(deaths, 128, seed=1)


def test_no_epoch_ever_has_two_memberships():
    assert sum(simulate(anything, 5, seed) for seed in range(200)) > 200


def test_without_the_vote_some_epoch_would(monkeypatch):
    async def decree(self, proposal, *rest):
        return proposal

    monkeypatch.setattr(paxos.Proposer, "propose", decree)
    with pytest.raises(AssertionError, match="two memberships"):
        for seed in range(200):
            simulate(anything, 5, seed)


async def even_split(world):
    job = Job(world)
    job.cut_off(job.nodes[2:])
    return await job.shrink()


def test_neither_half_goes_on_by_itself():
    outcomes = simulate(even_split, 4, seed=1)
    assert [(type(error), error.ranks) for error in outcomes.values()] == [
        (PeerLostError, r) for r in ((2, 3), (2, 3), (0, 1), (0, 1))
    ]
    assert all("no majority" in str(error) for error in outcomes.values())


async def brief_cut_at_the_coordinator(world):
    """Ranks 3 and 4 reach the coordinator before it is cut off. Its first calls time out just after the cut heals."""
    job = Job(world)
    coordinator, real_vote, called = job.nodes[0], job.nodes[0].vote, set()

    async def vote(callee, request):
        if callee.scope not in called and job.by_id[callee.scope].number in (1, 2):
            called.add(callee.scope)
            await asyncio.sleep(LIVENESS_TIMEOUT_S)
            raise AbsentError("ping timeout", is_silent=True)
        return await real_vote(callee, request)

    async def come_late(node):
        await asyncio.sleep(2 * LIVENESS_TIMEOUT_S)
        return await node.shrink()

    coordinator.vote = vote
    job.nodes[5].kill()
    return await asyncio.gather(
        *(come_late(node) if node.number in (1, 2) else node.shrink() for node in job.nodes[:5])
    )


def test_a_coordinator_that_was_briefly_cut_off_does_not_fail_those_who_came_to_it():
    assert simulate(brief_cut_at_the_coordinator, 6, seed=1) == [[0, 1, 2, 3, 4]] * 5
