"""Scenarios about shrink and grow. In all of them, `World.note_membership` checks that an epoch has one membership."""

import asyncio
from functools import partial

from hcomm_proto.errors import NotFoundError, PeerLostError
from simulation.liveness_scenarios import assert_blamed, maybe_disturb
from simulation.node import Node


def assert_go_on_together(outcomes, nodes):
    for node in nodes:
        assert sorted(map(repr, nodes)) == sorted(map(repr, _nodes_of(outcomes, node))), f"{node} got {outcomes[node]}"


def _nodes_of(outcomes, node):
    assert isinstance(outcomes[node], list), f"{node} could not go on: {outcomes[node]}"
    return outcomes[node]


def _shrink_with_mistaken_suspects(node):
    """Ranks saw different failures, and some were wrong."""
    for rank, other in enumerate(node.members):
        if other is not node and node.world.random.random() < (0.7 if other.is_dead else 0.1):
            node.view.losses[rank] = "a suspicion"
    return node.shrink()


def _try_to_shrink(world):
    """With a short timeout, since ranks in different epochs may wait for each other."""
    timeout_s = world.random.choice([0.5, 2.1]) * world.liveness_timeout_s
    return world.start(world.live, partial(Node.shrink, timeout_s=timeout_s))


def _partition(world, nodes):
    world.partition(nodes, is_rejecting=world.random.random() < 0.6)


def _during_the_vote(world, action, *args):
    world.after(world.random.uniform(0.01, 0.1), action, *args)


def deaths(world):
    """A minority dies, each rank perhaps while it is the coordinator. The rest agree."""
    world.join()
    first, *others = world.nodes[: (world.size - 1) // 2]
    first.kill()
    for node in others:
        _during_the_vote(world, node.kill)
    outcomes = world.finish(world.start(world.live, _shrink_with_mistaken_suspects))
    (members,) = {tuple(node.number for node in _nodes_of(outcomes, node)) for node in outcomes}
    assert {node.number for node in outcomes} <= set(members) and list(members) == sorted(members) and 0 not in members


def partition(world):
    """A minority is cut off during a shrink. The majority goes on, and the minority does not."""
    world.join()
    minority = world.random.sample(world.nodes, (world.size - 1) // 2)
    majority = [node for node in world.nodes if node not in minority]
    _during_the_vote(world, _partition, world, minority)
    outcomes = world.finish(world.start(world.nodes, _shrink_with_mistaken_suspects))
    members = _nodes_of(outcomes, majority[0])
    assert all(outcomes[node] == members for node in majority), outcomes
    for node in minority:  # It may have had the result before the cut.
        assert type(outcomes[node]) is PeerLostError or outcomes[node] == members, outcomes
    behind = [node for node in minority if outcomes[node] != members]
    world.run(0.1)
    outcomes = world.finish(world.start(world.nodes, Node.shrink))
    # One that missed that result may now have it from one that did not. It gets no further.
    if caught_up := [node for node in behind if outcomes[node] == members]:
        outcomes |= world.finish(world.start(caught_up, Node.shrink))
    assert all(type(outcomes[node]) is PeerLostError for node in minority), outcomes
    assert_go_on_together(outcomes, majority)


def shrink_as_others_leave(world):
    """However few stay, they can shrink, whether the others left long before or are leaving just then."""
    world.join()
    leavers = world.some(world.nodes)
    stayers = [node for node in world.nodes if node not in leavers]
    maybe_disturb(world, within_s=0.1)
    world.start(leavers, Node.leave, within_s=world.random.choice([0.001, 0.1]))
    world.run(world.random.choice([0, 0, 0.03, 1]))
    assert_go_on_together(world.finish(world.start(stayers, Node.shrink)), stayers)
    world.settle()
    assert_blamed(stayers, [])


def leave_after_grow(world):
    """Ranks leave as soon as a grow has returned, earlier members and newcomers alike. The rest shrink."""
    earlier = world.random.randint(1, world.size - 1)
    world.join(earlier)
    leavers, has_called = world.some(range(world.size)), world.random.random() < 0.5

    def then(node):
        if has_called:
            node.finish_call()
        return node.leave() if node.number in leavers else node.shrink()

    outcomes = world.finish(world.start_growing(world.size - earlier, then))
    assert_go_on_together(outcomes, world.live)
    assert_blamed(world.live, [])


def disturbed_grow(world):
    """A harmless event during a grow raises no alarm. At worst the newcomer is missed, and the next grow admits it."""
    world.join(world.size - 1)
    members, calls = world.live, world.start_growing(1)
    maybe_disturb(world, within_s=0.1)
    outcomes = world.finish({node: calls[node] for node in members})
    if all(type(outcome) is NotFoundError for outcome in outcomes.values()):
        world.settle()
        calls |= world.start(members, Node.grow)
    assert_go_on_together(world.finish(calls), world.nodes)
    world.settle()
    assert_blamed(world.nodes, [])


def _grow_by_more_than_there_are(world):
    count = world.random.randint(1, (world.size - 1) // 2)
    world.join(count)
    assert_go_on_together(world.finish(world.start_growing(world.size - count)), world.nodes)
    return world.nodes[:count], world.nodes[count:]


def newcomers_die(world):
    """Newcomers that die before a call has finished cannot take the job down, however many they are."""
    earlier, newcomers = _grow_by_more_than_there_are(world)
    for node in newcomers:
        node.kill()
    assert_go_on_together(world.finish(world.start(earlier, Node.shrink)), earlier)


def earlier_members_die(world):
    """Once a call has finished, the newcomers are a majority like any other."""
    earlier, newcomers = _grow_by_more_than_there_are(world)
    for node in world.nodes:
        node.finish_call()
    world.run(0.2)
    for node in earlier:
        node.kill()
    assert_go_on_together(world.finish(world.start(newcomers, Node.shrink)), newcomers)


def split_after_grow(world):
    """After a grow, the network parts, mostly between earlier members and newcomers. At most one side goes on.

    Just before, a call may finish on some ranks, and some may leave. So only some hear of confirmations and abstainers.
    """
    random = world.random
    earlier, _ = _grow_by_more_than_there_are(world)
    leavers = world.some(random.choice([earlier, world.nodes]), at_least=0)
    for node in random.choice([[], leavers, world.some(world.nodes), world.nodes]):
        node.finish_call()
    world.start(leavers, Node.leave, within_s=0.02)
    side = earlier if random.random() < 0.7 else world.some(world.nodes)
    side = [node for node in side if node not in leavers or random.random() < 0.3]
    world.run(random.uniform(0, 0.05))
    _partition(world, side)
    world.run(0.02)
    world.finish(_try_to_shrink(world))


def confirmation_while_leaving(world):
    """An earlier member finishes a call and leaves. The other is cut off as soon as it hears that. One side goes on."""
    world.join(2)
    assert_go_on_together(world.finish(world.start_growing(world.size - 2)), world.nodes)
    stayer, leaver = world.nodes[:2]
    leaver.finish_call()
    world.start([leaver], Node.leave, within_s=0.01)
    assert world.run(1, lambda: stayer.view.abstainers)
    _partition(world, [stayer])
    world.run(0.1)
    world.finish(world.start(world.live, Node.shrink))
    assert len(world.memberships) == 3, "neither side went on"


def cut_at_the_decision(world):
    """A bare majority decides, and the first rank to know is cut off. Other voters leave, and the rest try again."""
    world.join()
    minority = world.random.sample(world.nodes, (world.size - 1) // 2)
    majority = [node for node in world.nodes if node not in minority]
    is_late = world.random.random() < 0.5  # A minority that is only late, and not lost, still hears who leaves.
    world.partition([] if is_late else minority, is_rejecting=True)
    calls = world.start(majority, partial(Node.shrink, timeout_s=0.5 if is_late else 2.1 * world.liveness_timeout_s))
    assert world.run(10, lambda: len(world.memberships) == 2)
    informed = [node for node in majority if node.peers.membership.epoch]
    _partition(world, informed)
    voters = [node for node in majority if node not in informed]
    leavers = world.some(voters, at_least=0, at_most=len(voters))
    world.start(leavers, Node.leave, within_s=0)

    async def come_late(node):
        await asyncio.sleep(0.1)
        return await node.shrink(world.liveness_timeout_s)

    calls |= world.start(minority, come_late)
    world.finish({node: call for node, call in calls.items() if node not in leavers})


def anything(world, rounds=2):
    """Safety alone: the majority may well be lost. Returns the number of epochs."""
    world.join()
    random = world.random

    def rewire():
        _partition(world, [node for node in world.nodes if random.random() < 0.35])

    def kill():
        random.choice(world.nodes).kill()

    def leave():
        world.start(random.sample(world.live, min(len(world.live), 1)), Node.leave, within_s=0)

    for _ in range(rounds):
        for fault in random.choices([rewire, rewire, kill, leave], k=2):
            _during_the_vote(world, fault)
        world.finish(_try_to_shrink(world))
    return len(world.memberships)
