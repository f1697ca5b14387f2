"""The rendezvous, liveness and agreement, at sizes that real processes on one machine cannot reach."""

import asyncio
import collections
import math
from contextlib import aclosing
from functools import partial

import pytest

from hcomm_proto.errors import CommTimeoutError, PeerLostError
from hcomm_proto.limits import DATA_PROTOCOL_VERSION
from hcomm_proto.v1.rendezvous_pb2 import JoinRequest, MemberInfo, Membership
from hcomm_service.bootstrap.first_join import HostedRendezvous
from hcomm_service.health.view import LivenessView
from simulation import agreement_scenarios, events, liveness_scenarios
from simulation.liveness_scenarios import fail_after_departures
from simulation.network import Process
from simulation.world import simulate

CONNECT_TIMEOUT_S = 120.0

each_fault = pytest.mark.parametrize("fault", [events.kill, events.freeze])


def test_all_of_1024_ranks_hear_of_those_that_die():
    simulate(partial(fail_after_departures, fault=events.kill, departure="a_few", victim_count=2), 1024, seed=0)


@each_fault
@pytest.mark.parametrize(("size", "victim_count"), [(2, 1), (3, 1), (3, 2), (5, 2), (16, 3), (100, 5)])
def test_ranks_that_fail_together_are_all_named(fault, size, victim_count):
    simulate(partial(fail_after_departures, fault=fault, victim_count=victim_count), size, size, 10)


@pytest.mark.parametrize(
    ("departure", "size", "fault"),
    [
        ("one_half", 96, events.kill),
        ("two_in_three", 64, events.freeze),
        ("nine_in_ten", 64, events.kill),
        ("all_but_two", 33, events.kill),
    ],
)
def test_a_failure_is_heard_after_many_have_left(departure, size, fault):
    simulate(partial(fail_after_departures, fault=fault, departure=departure), size, seed=size)


@each_fault
@pytest.mark.parametrize(("size", "seeds"), [(3, 25), (4, 25), (7, 10), (16, 5)])
def test_news_outruns_departures(fault, size, seeds):
    for seed in range(seeds):
        print(f"{seed=}")
        simulate(partial(liveness_scenarios.fault_among_departures, fault=fault), size, seed)


@pytest.mark.parametrize(("size", "seeds"), [(2, 15), (3, 15), (8, 10), (16, 5)])
def test_nobody_is_blamed_when_all_leave_at_once(size, seeds):
    for seed in range(seeds):
        print(f"{seed=}")
        simulate(liveness_scenarios.everybody_leaves, size, seed)


def test_a_large_job_wakes_from_a_pause():
    simulate(partial(liveness_scenarios.harmless_events, event=events.pause), 48, seed=0)


def test_a_large_job_agrees():
    simulate(agreement_scenarios.deaths, 128, seed=1)


def rendezvous(world, absent=(), quitting=()):
    """What each rank that comes and stays gets from the rendezvous: the encoded membership, or an error."""

    async def join_as(hosted, rank):
        await asyncio.sleep(0 if rank in quitting else world.random.random())
        info = MemberInfo(rank=rank, host_name=f"host-{rank}", pid=1000 + rank)
        request = JoinRequest(
            protocol_version=DATA_PROTOCOL_VERSION, size=world.size, info=info, timeout=CONNECT_TIMEOUT_S
        )
        async with aclosing(hosted.join(request)) as replies:
            async for reply in replies:
                if rank in quitting:
                    return await asyncio.sleep(0.5)
                if reply.membership:
                    return reply.membership
        return None

    async def host():
        hosted = HostedRendezvous(b"secret", CONNECT_TIMEOUT_S, lambda outcome: None)
        coming = [rank for rank in range(world.size) if rank not in absent]
        outcomes = await asyncio.gather(*(join_as(hosted, rank) for rank in coming), return_exceptions=True)
        return [outcome for rank, outcome in zip(coming, outcomes, strict=True) if rank not in quitting]

    hosting = Process(world.network).loop.create_task(host())
    assert world.run(CONNECT_TIMEOUT_S + 1, hosting.done)
    return hosting.result()


def test_a_rendezvous_of_1024_gives_all_the_same_membership():
    (encoded,) = set(simulate(rendezvous, 1024, seed=0))
    assert [info.rank for info in Membership.FromString(encoded).members] == list(range(1024))


def test_a_rendezvous_of_1024_names_those_that_never_came():
    errors, end_s = simulate(lambda world: (rendezvous(world, absent=(0, 700)), world.scheduler.now_s), 1024, seed=0)
    assert {(type(error), error.ranks) for error in errors} == {(CommTimeoutError, (0, 700))}
    assert end_s == pytest.approx(CONNECT_TIMEOUT_S, abs=1)


def test_a_rendezvous_of_1024_names_one_that_went_away():
    errors = simulate(partial(rendezvous, quitting=(9,)), 1024, seed=0)
    assert {(type(error), error.ranks) for error in errors} == {(PeerLostError, (9,))}


@pytest.mark.parametrize("gone", [range(512), range(100, 1000), range(0, 1024, 2)], ids=str)
def test_nobody_among_1024_is_watched_by_many_after_a_mass_departure(gone):
    watchers, departures = collections.Counter(), set(gone)
    for rank in set(range(1024)) - departures:
        view = LivenessView(rank, 1024)
        view.departures = departures
        watchers.update(view.to_watch())
    assert len(watchers) == 1024 - len(gone)
    assert max(watchers.values()) <= 3 * math.log2(1024)
