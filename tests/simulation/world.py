"""A simulated job, and the steps that scenarios are made of. A scenario is a plain function of a `World`."""

import asyncio
import gc
import random

from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import HcommError
from hcomm_proto.v1.rendezvous_pb2 import Membership
from hcomm_service.bootstrap.peers import Peers
from simulation.events import PAUSE_S_MAX
from simulation.network import Network
from simulation.node import SECRET, Node
from simulation.scheduler import Scheduler


def simulate(scenario, size, seed, liveness_timeout_s=1.5):
    """The result of `scenario(world)`."""
    random_state = random.getstate()
    random.seed(seed)  # The coordinator draws from this generator too. Ids from `secrets` are only ever compared.
    world = World(size, liveness_timeout_s)
    gc.disable()  # With so many tasks, collecting takes much of the time.
    try:
        return scenario(world)
    finally:
        errors = world.scheduler.close()
        gc.enable()
        random.setstate(random_state)
        if errors:
            raise errors[0]


class World:
    def __init__(self, size, liveness_timeout_s):
        self.size = size
        self.liveness_timeout_s = liveness_timeout_s
        self.settings = Settings(liveness_timeout=liveness_timeout_s)
        self.random = random
        self.scheduler = Scheduler()
        self.network = Network(self.scheduler, random)
        self.run, self.after = self.scheduler.run, self.scheduler.after
        self.nodes = []
        # The membership of each epoch, as the first rank to enter it had it.
        self.memberships = {}

    @property
    def live(self):
        """The nodes that are running, and have not begun to leave."""
        return [node for node in self.nodes if not (node.is_dead or node.is_frozen or node.is_leaving)]

    def some(self, nodes, at_least=1, at_most=None):
        """A random choice of `nodes`. By default it is neither none nor all of them."""
        return random.sample(nodes, random.randint(at_least, len(nodes) - 1 if at_most is None else at_most))

    def note_membership(self, membership):
        assert self.memberships.setdefault(membership.epoch, membership) == membership, "an epoch has two memberships"

    def join(self, size=None):
        """Starts the first epoch."""
        self.nodes = [Node(self, number) for number in range(size or self.size)]
        membership, hosts = Membership(members=[node.info() for node in self.nodes]), [""] * len(self.nodes)

        def enter(node):
            return node.enter(Peers(node.number, membership, hosts, SECRET, self.settings))

        self.finish(self.start(self.nodes, enter, within_s=0))

    def start_growing(self, count, then=None):
        """Has `count` newcomers queue, and starts to admit them. Each node awaits `then(node)` in the new epoch."""
        members = self.live
        newcomers = [Node(self, len(self.nodes) + index) for index in range(count)]
        self.nodes += newcomers

        async def enter(node):
            nodes = await (node.join(random.choice(members)) if node in newcomers else node.grow())
            return await then(node) if then else nodes

        calls = self.start(newcomers, enter, within_s=0)
        assert self.run(1, lambda: sum(len(node.participant.admissions.infos) for node in members) == count)
        return calls | self.start(members, enter)

    def start(self, nodes, action, within_s=0.03):
        """Has each node await `action(node)`, from a random moment on. Returns the calls, for `finish`."""

        async def call(node):
            if within_s:
                await asyncio.sleep(random.uniform(0, within_s))
            try:
                return await action(node)
            except HcommError as error:
                return error

        return {node: node.loop.create_task(call(node)) for node in nodes}

    def finish(self, calls):
        """Waits for calls, and returns the result or the error of each one whose node is still there."""
        waiting = list(calls)

        def are_done():
            while waiting and (calls[node := waiting[-1]].done() or node.is_dead):
                waiting.pop()
            return not waiting

        assert self.run(PAUSE_S_MAX + 300, are_done), f"{waiting[-1]} hangs"
        results = {node: call.result() for node, call in calls.items() if call.done()}
        return {node: result for node, result in results.items() if not (node.is_dead or node.is_leaving)}

    def settle(self):
        """Waits for longer than any event or detection takes. Time in which nothing happens costs nothing."""
        self.run(PAUSE_S_MAX + 20 * self.liveness_timeout_s)

    def partition(self, nodes, *, is_rejecting=False):
        """Cuts `nodes` off from the rest, in place of any earlier partition. With no nodes, it heals the network."""
        for node in self.nodes:
            node.side = node in nodes
        self.network.is_rejecting = is_rejecting
        self.network.review()
