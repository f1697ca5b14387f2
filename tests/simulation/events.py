"""What can happen to a job: harmless events, after which no rank may see an error, and real faults."""

from hcomm_service.health.watch import PROBE_S
from simulation.network import PING_DELAY_S_MAX

# For a killed rank to be noticed, and for news to reach every rank.
NEWS_S = 0.25
PAUSE_S_MAX = 3600

# Each harmless event starts now. No rank is out of reach for longer than `limit_s`.


def pause(world, limit_s):
    """The whole job stops and wakes. Some ranks run while others do not, for less than half of liveness_timeout."""
    random = world.random
    apart_s = random.uniform(0, min(limit_s, 0.49 * world.liveness_timeout_s))
    stopping_s = random.uniform(0, apart_s)
    length_s = random.choice([0.5, 3 * world.liveness_timeout_s, PAUSE_S_MAX]) * random.random()
    for node in world.nodes:
        world.after(random.uniform(0, stopping_s), node.freeze)
        world.after(stopping_s + length_s + random.uniform(0, apart_s - stopping_s), node.wake)


def brief_freeze(world, limit_s):
    length_s = world.random.uniform(0, limit_s)
    for node in world.some(world.nodes):
        node.freeze()
        world.after(length_s, node.wake)


def outage(world, limit_s):
    length_s = world.random.uniform(0, limit_s)
    world.partition(world.some(world.nodes))
    world.after(length_s, world.partition, [])


def resets(world, limit_s):
    """Twice in quick succession, a share of all connections is reset. More in a row would look like a dead rank."""

    def reset(share):
        for connection in list(world.network.connections):
            if world.random.random() < share:
                connection.reset()

    for delay_s in (0, world.random.uniform(0, 0.05)):
        world.after(delay_s, reset, world.random.choice([0.3, 1]))


def held_gil(world, limit_s):
    length_s = world.random.uniform(0, limit_s)
    for node in world.some(world.nodes):
        node.hold_gil()
        world.after(length_s, node.release_gil)


def long_held_gil(world, limit_s):
    held_gil(world, 10 * world.liveness_timeout_s)


BRIEF_EVENTS = [pause, brief_freeze, outage, resets, held_gil]
HARMLESS_EVENTS = [*BRIEF_EVENTS, long_held_gil]

# Each fault strikes now, and returns the time within which it must be reported.


def kill(world, victims):
    for node in victims:
        node.kill()
    return NEWS_S


def freeze(world, victims):
    for node in victims:
        node.freeze()
    return _silence_s(world)


def drop_packets(world, victims):
    world.partition(victims)
    return _silence_s(world)


def reject_connections(world, victims):
    world.partition(victims, is_rejecting=True)
    return NEWS_S


def _silence_s(world):
    return PING_DELAY_S_MAX + world.liveness_timeout_s + 2 * PROBE_S + NEWS_S


FAULTS = [kill, freeze, drop_packets, reject_connections]
