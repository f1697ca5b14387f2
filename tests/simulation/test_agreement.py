"""Reconfiguration in cases that are set up exactly, and in more runs than the sample of seeds has."""

import asyncio
from functools import partial

import pytest

from hcomm_proto.errors import PeerLostError
from hcomm_service.bootstrap.client import AbsentError
from simulation import agreement_scenarios as scenarios
from simulation.node import Node
from simulation.world import simulate


@pytest.mark.parametrize("scenario", [scenarios.deaths, scenarios.partition])
@pytest.mark.parametrize(("size", "seeds"), [(3, 20), (5, 10), (8, 5)])
def test_the_majority_agrees_and_goes_on(scenario, size, seeds):
    for seed in range(seeds):
        print(f"{seed=}")
        simulate(scenario, size, seed)


def test_no_epoch_ever_has_two_memberships():
    assert sum(simulate(partial(scenarios.anything, rounds=4), 5, seed) for seed in range(25)) > 2 * 25


@pytest.mark.parametrize("is_rejecting", [False, True])
def test_neither_half_goes_on_by_itself(is_rejecting):
    def even_split(world):
        world.join()
        world.partition(world.nodes[2:], is_rejecting=is_rejecting)
        return world.finish(world.start(world.nodes, Node.shrink)).values()

    errors = simulate(even_split, 4, seed=1)
    assert [(type(error), error.ranks) for error in errors] == [
        (PeerLostError, ranks) for ranks in ((2, 3), (2, 3), (0, 1), (0, 1))
    ]
    assert all("no majority" in str(error) for error in errors)


def brief_cut_at_the_coordinator(world):
    """Ranks 3 and 4 reach the coordinator before it is cut off. Its first calls time out just after the cut heals."""
    world.join()
    client, uncalled = world.nodes[0].participant.rendezvous_client, {1, 2}

    async def vote(callee, request, real_vote=client.vote):
        if callee.address.port in uncalled:
            uncalled.remove(callee.address.port)
            await asyncio.sleep(world.liveness_timeout_s)
            raise AbsentError("ping timeout", is_silent=True)
        return await real_vote(callee, request)

    async def come(node):
        await asyncio.sleep(2 * world.liveness_timeout_s * (node.number in (1, 2)))
        return await node.shrink()

    client.vote = vote
    world.nodes[5].kill()
    scenarios.assert_go_on_together(world.finish(world.start(world.live, come)), world.live)


def test_a_coordinator_that_was_briefly_cut_off_does_not_fail_those_who_came_to_it():
    simulate(brief_cut_at_the_coordinator, 6, seed=1)


@pytest.mark.parametrize("victim", range(3))
def test_a_member_that_dies_during_a_grow_is_named(victim):
    def scenario(world):
        world.join()
        calls, members = world.start_growing(1), world.nodes[:3]
        world.nodes[victim].kill()
        errors = world.finish({node: calls[node] for node in members}).values()
        assert [(type(error), error.ranks) for error in errors] == [(PeerLostError, (victim,))] * 2
        world.run(1)
        assert [node.blamed for node in members if not node.is_dead] == [{victim}] * 2

    simulate(scenario, 3, seed=victim)
