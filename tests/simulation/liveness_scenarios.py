"""Scenarios about who is reported lost. What a caller does not choose, the seed does."""

import collections
import math

from simulation import events
from simulation.node import Node

# Each gives those who leave in good order.
DEPARTURES = {
    "nobody": lambda world: [],
    "a_few": lambda world: world.random.sample(world.nodes, 3),
    "one_half": lambda world: world.nodes[: world.size // 2],
    "two_in_three": lambda world: [node for node in world.nodes if node.number % 3],
    "nine_in_ten": lambda world: world.random.sample(world.nodes, world.size * 9 // 10),
    "all_but_two": lambda world: world.random.sample(world.nodes, world.size - 2),
}


def assert_blamed(nodes, victims):
    numbers = {victim.number for victim in victims}
    for node in nodes:
        assert node.blamed <= numbers, f"false alarm: {node} reports {node.view.losses or node.blamed}"
        assert node.blamed == numbers, f"{node} is misinformed: it has not heard of {numbers - node.blamed}"
        assert not node.failures, f"false alarm: {node} reports {node.failures}"


def assert_few_connections(world):
    ends = collections.Counter(end for each in world.network.connections for end in (each.caller, each.callee))
    most = max(ends[node] for node in world.live)
    assert most <= 4 * math.ceil(math.log2(world.size)), f"a rank has {most} connections"


def maybe_disturb(world, within_s=0.05):
    """In half of the runs, a harmless event starts soon. No rank is out of reach for half of liveness_timeout."""
    if world.random.random() < 0.5:
        event = world.random.choice(events.BRIEF_EVENTS)
        world.after(world.random.uniform(0, within_s), event, world, 0.49 * world.liveness_timeout_s)


def assert_fault_is_named(world, fault=None, victims=None):
    """Every survivor reports the fault in time, and names only victims."""
    victims = victims or world.some(world.live)
    survivors = [node for node in world.live if node not in victims]
    is_whole = len(world.live) == world.size
    limit_s = (fault or world.random.choice(events.FAULTS))(world, victims)
    world.run(limit_s)
    # Each rank is watched by log2(size) others. A fault that takes so many may leave a victim that nobody watches.
    if len(victims) == 1 or (is_whole and len(victims) < math.log2(world.size)):
        assert_blamed(survivors, victims)
    for node in survivors:
        assert node.blamed, f"{node} is misinformed: it has not heard of the fault"
        for victim in victims:
            if victim.number not in node.blamed:
                node.stall_on(victim)
    world.run(limit_s + 1)
    assert_blamed(survivors, victims)


def harmless_events(world, event=None):
    """No harmless event raises an alarm, or keeps a later fault from being noticed."""
    world.join()
    for _ in range(world.random.randint(1, 2)):
        (event or world.random.choice(events.HARMLESS_EVENTS))(world, 0.98 * world.liveness_timeout_s)
        world.settle()
        assert_blamed(world.nodes, [])
    assert_fault_is_named(world, events.kill, world.some(world.nodes, at_most=1))


def faults(world):
    """Some ranks fail together. In half of the runs, others have left before."""
    world.join()
    if world.size > 2 and world.random.random() < 0.5:
        world.finish(world.start(world.some(world.nodes, at_most=world.size - 2), Node.leave))
        world.settle()
    assert_fault_is_named(world)


def departures(world):
    """Ranks leave together, perhaps during a harmless event. All survivors hear of each, and report no loss."""
    world.join()
    leavers = world.some(world.nodes)
    maybe_disturb(world)
    world.finish(world.start(leavers, Node.leave, within_s=world.random.random() ** 4))
    world.settle()
    assert_blamed(world.live, [])
    for node in world.live:
        assert node.view.abstainers == {each.number for each in leavers}, f"{node} has not heard of all who left"
        assert node.view.goodbyes.keys() == node.view.abstainers


def everybody_leaves(world):
    world.join()
    world.finish(world.start(world.nodes, Node.leave, within_s=world.random.random() ** 4))
    assert_blamed(world.nodes, [])


def fault_among_departures(world, fault=None):
    """One rank fails just as others leave, perhaps all who watched it. It is missed when a call stalls on it."""
    world.join()
    victim, *leavers = world.some(world.nodes)
    world.start(leavers, Node.leave, within_s=0.01)
    world.run(world.random.uniform(0, 0.01))
    limit_s = (fault or world.random.choice([events.kill, events.freeze]))(world, [victim])
    world.run(0.01)
    world.random.choice(world.live).stall_on(victim)
    world.run(limit_s + 1)
    assert_blamed(world.live, [victim])


def fail_after_departures(world, fault, departure="nobody", victim_count=1):
    """For large jobs. All the victims are named in time with no call stalling, and no rank has many connections."""
    world.join()
    world.finish(world.start(DEPARTURES[departure](world), Node.leave, within_s=0.05))
    world.settle()
    assert_blamed(world.live, [])
    assert_few_connections(world)
    victims = world.random.sample(world.live, victim_count)
    world.run(fault(world, victims))
    assert_blamed(world.live, victims)
    world.settle()
    assert_blamed(world.live, victims)
    assert_few_connections(world)
