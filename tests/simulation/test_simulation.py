"""The rendezvous and liveness, at sizes and in races that real processes on one machine cannot reach."""

import asyncio
import collections
import math
from functools import partial

import pytest

from hcomm_proto.errors import CommTimeoutError, PeerLostError
from hcomm_service.health.view import LivenessView
from simulation.world import CONNECT_TIMEOUT_S, LIVENESS_TIMEOUT_S, simulate

NEWS_S = 0.25
DETECTION_S = {"kill": NEWS_S, "freeze": LIVENESS_TIMEOUT_S + NEWS_S}
# Each gives those who leave in good order.
DEPARTURES = {
    "nobody": lambda world: [],
    "a_few": lambda world: world.random.sample(world.ranks, 3),
    "one_half": lambda world: world.ranks[: world.size // 2],
    "two_in_three": lambda world: [rank for rank in world.ranks if rank.number % 3],
    "nine_in_ten": lambda world: world.random.sample(world.ranks, world.size * 9 // 10),
    "all_but_two": lambda world: world.random.sample(world.ranks, world.size - 2),
}

each_fault = pytest.mark.parametrize("fault", DETECTION_S)


def assert_few_connections(world):
    most = max(rank.connections for rank in world.live)
    assert most <= 4 * math.ceil(math.log2(world.size)), f"a rank has {most} connections"


def assert_blamed(world, victims):
    for rank in world.live:
        assert set(rank.view.losses) == {victim.number for victim in victims}, f"rank {rank.number} is misinformed"
        assert not rank.view.heard_failure


async def fail_after_departures(world, fault, departure="nobody", victim_count=1):
    await world.join()
    await world.at_random_moments([rank.leave for rank in DEPARTURES[departure](world)], within_s=0.05)
    await asyncio.sleep(3 * LIVENESS_TIMEOUT_S)
    assert_blamed(world, [])
    assert_few_connections(world)

    victims = world.random.sample(world.live, victim_count)
    failed_s = world.loop.time()
    await asyncio.gather(*(getattr(victim, fault)() for victim in victims))
    await asyncio.sleep(DETECTION_S[fault])
    assert_blamed(world, victims)
    await asyncio.sleep(3 * LIVENESS_TIMEOUT_S)
    assert_blamed(world, victims)
    assert_few_connections(world)
    return [rank.first_loss_s - failed_s for rank in world.live]


def test_all_of_1024_ranks_hear_of_those_that_die():
    simulate(partial(fail_after_departures, fault="kill", departure="a_few", victim_count=2), 1024, seed=0)


@each_fault
@pytest.mark.parametrize(("size", "victim_count"), [(2, 1), (3, 1), (3, 2), (5, 2), (16, 3), (100, 5)])
def test_ranks_that_fail_together_are_all_named(fault, size, victim_count):
    simulate(partial(fail_after_departures, fault=fault, victim_count=victim_count), size, seed=size)


@pytest.mark.parametrize(
    ("departure", "size", "fault"),
    [
        ("one_half", 96, "kill"),
        ("two_in_three", 64, "freeze"),
        ("nine_in_ten", 64, "kill"),
        ("all_but_two", 33, "kill"),
    ],
)
def test_a_failure_is_heard_after_many_have_left(departure, size, fault):
    simulate(partial(fail_after_departures, fault=fault, departure=departure), size, seed=size)


@each_fault
@pytest.mark.parametrize("size", [3, 4, 7, 16])
def test_news_outruns_departures(fault, size):
    async def race(world):
        await world.join()
        victim, *leavers = world.random.sample(world.ranks, world.random.randint(2, size - 1))
        await world.at_random_moments([getattr(victim, fault), *(rank.leave for rank in leavers)], within_s=0.01)
        # If all who watched it have left, it is missed when somebody stalls on it.
        world.random.choice(world.live).liveness.watch_awaited("default", victim.number)
        await asyncio.sleep(DETECTION_S[fault] + 0.1 * len(leavers))
        assert_blamed(world, [victim])

    for seed in range(25):
        print(f"{seed=}")
        simulate(race, size, seed)


@pytest.mark.parametrize("size", [2, 3, 8, 16])
def test_nobody_is_blamed_when_all_leave_at_once(size):
    async def leave(world):
        await world.join()
        await world.at_random_moments([rank.leave for rank in world.ranks], within_s=world.random.random() ** 4)
        assert not any(rank.view.losses or rank.view.heard_failure for rank in world.ranks)

    for seed in range(15):
        print(f"{seed=}")
        simulate(leave, size, seed)


def test_a_rendezvous_of_1024_names_those_that_never_came():
    async def rendezvous(world):
        errors = await world.rendezvous(absent=(0, 700))
        assert {(type(error), error.ranks) for error in errors} == {(CommTimeoutError, (0, 700))}
        assert world.loop.time() == pytest.approx(CONNECT_TIMEOUT_S, abs=1)

    simulate(rendezvous, 1024, seed=0)


def test_a_rendezvous_of_1024_names_one_that_went_away():
    errors = simulate(lambda world: world.rendezvous(quitting=(9,)), 1024, seed=0)
    assert {(type(error), error.ranks) for error in errors} == {(PeerLostError, (9,))}


def test_a_seed_decides_the_run():
    first, again, other = (simulate(partial(fail_after_departures, fault="kill"), 20, seed) for seed in (1, 1, 2))
    assert first == again != other


def _never_relinks(view, to_watch=LivenessView.to_watch):
    return to_watch(view) & to_watch(LivenessView(view._rank, view._size))


def _watches_everyone(view):
    return {rank for rank in range(view._size) if rank != view._rank and not view.is_gone(rank)}


def _keeps_losses_to_itself(view, notice, hear=LivenessView.hear):
    is_news = hear(view, notice)
    if is_news and notice.HasField("loss"):
        view.notices.pop()
    return is_news


@pytest.mark.parametrize(
    ("method", "broken", "departure", "complaint"),
    [
        ("to_watch", _never_relinks, "two_in_three", "misinformed"),
        ("to_watch", _watches_everyone, "nobody", "connections"),
        ("hear", _keeps_losses_to_itself, "nobody", "misinformed"),
    ],
)
def test_a_broken_view_is_caught(monkeypatch, method, broken, departure, complaint):
    monkeypatch.setattr(LivenessView, method, broken)
    with pytest.raises(AssertionError, match=complaint):
        simulate(partial(fail_after_departures, fault="kill", departure=departure), 24, seed=0)


@pytest.mark.parametrize("gone", [range(512), range(100, 1000), range(0, 1024, 2)], ids=str)
def test_nobody_among_1024_is_watched_by_many_after_a_mass_departure(gone):
    watchers, goodbyes = collections.Counter(), dict.fromkeys(gone)
    for rank in set(range(1024)) - goodbyes.keys():
        view = LivenessView(rank, 1024)
        view.goodbyes = goodbyes
        watchers.update(view.to_watch())
    assert len(watchers) == 1024 - len(gone)
    assert max(watchers.values()) <= 3 * math.log2(1024)
