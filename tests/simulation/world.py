"""The daemon's own `HostedRendezvous` and `Liveness`, on a network and a clock that a seed decides.

Only gRPC is replaced. Its streams keep their order, a killed rank's are reset, and a frozen rank's fall silent until
the keepalive gives up.
"""

import asyncio
import collections
import gc
import random
import selectors
from contextlib import aclosing

from hcomm_proto.config.settings import Settings
from hcomm_proto.limits import DATA_PROTOCOL_VERSION
from hcomm_proto.v1.peer_pb2 import Notice, RankReport, WatchRequest
from hcomm_proto.v1.rendezvous_pb2 import JoinRequest, MemberInfo, Membership
from hcomm_service.bootstrap.first_join import HostedRendezvous
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.health.liveness import Liveness

LIVENESS_TIMEOUT_S = 10.0
CONNECT_TIMEOUT_S = 120.0
LATENCY_S_MAX = 0.004
_SECRET = b"secret"


class _Clock(selectors.SelectSelector):
    """Jumps ahead where a real loop would sleep."""

    now_s = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "the simulation hangs: every task waits, and no timer is set"
        self.now_s += timeout
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Clock()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now_s


def simulate(scenario, size, seed):
    """The result of `await scenario(world)`."""
    stray_errors = []

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: stray_errors.append(context))
        return await scenario(World(size, seed))

    gc.disable()  # With so many tasks, collecting takes much of the time.
    try:
        with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
            result = runner.run(main())
    finally:
        gc.enable()
    assert not stray_errors
    return result


class _Stream:
    """One `Watch` call. It stands in for the server's context."""

    def __init__(self, world):
        self.arrived = asyncio.Queue()
        self._world = world
        self._in_flight = collections.deque()
        self._ended = False

    async def write(self, news):
        self._send(news, self._world.latency_s())

    def end(self, error=None, after_s=0.0):
        self._send(error, after_s + self._world.latency_s())
        self._ended = True

    def _send(self, item, delay_s):
        if not self._ended:
            self._in_flight.append(item)
            self._world.loop.call_later(delay_s, lambda: self.arrived.put_nowait(self._in_flight.popleft()))


class Rank:
    def __init__(self, world, peers):
        self.number = peers.rank
        self.state = "live"  # Or leaving, left, killed or frozen.
        self.liveness = Liveness(peers, self._hear, self._follow)
        self.view = self.liveness.view
        self.first_loss_s = None
        self.dialled = 0
        self.served = {}  # Each stream, with its task.
        self._world = world

    @property
    def connections(self):
        return self.dialled + len(self.served)

    async def leave(self):
        self.state = "leaving"
        self.liveness.publish(Notice(goodbye=RankReport(rank=self.number)))
        await self.liveness.close()
        await self._stop("left", ConnectionResetError("socket closed"))

    async def kill(self):
        await self._stop("killed", ConnectionResetError("socket closed"))

    async def freeze(self):
        await self._stop("frozen", TimeoutError("ping timeout"), LIVENESS_TIMEOUT_S)

    async def _stop(self, state, error, after_s=0.0):
        self.state = state
        for stream in self.served:
            stream.end(error, after_s)
        await self.liveness.close()  # Nobody hears it.

    def _hear(self, notice):
        if notice.HasField("loss") and self.first_loss_s is None:
            self.first_loss_s = self._world.loop.time()

    async def _follow(self, peers, peer):
        self.dialled += 1
        try:
            await asyncio.sleep(3 * self._world.latency_s())  # To connect, and to prove the secret.
            callee = self._world.ranks[peer]
            if callee.state == "frozen":
                await asyncio.sleep(LIVENESS_TIMEOUT_S)
                raise TimeoutError("timed out")
            if callee.state in ("left", "killed"):
                raise ConnectionRefusedError("connection refused")
            stream = _Stream(self._world)
            serving = callee.served[stream] = asyncio.create_task(
                callee.liveness.serve(WatchRequest(rank=self.number), stream)
            )
            serving.add_done_callback(lambda _: (stream.end(), callee.served.pop(stream)))
            try:
                while (item := await stream.arrived.get()) is not None:
                    if isinstance(item, OSError):
                        raise item
                    yield item
            finally:
                self._world.loop.call_later(self._world.latency_s(), serving.cancel)
        finally:
            self.dialled -= 1


class World:
    def __init__(self, size, seed):
        self.size = size
        self.random = random.Random(seed)
        self.loop = asyncio.get_running_loop()
        self.ranks = []

    @property
    def live(self):
        return [rank for rank in self.ranks if rank.state == "live"]

    def latency_s(self):
        return self.random.randint(1, 4) * LATENCY_S_MAX / 4

    async def rendezvous(self, absent=(), quitting=()):
        """What each rank that comes and stays gets from the rendezvous: the encoded membership, or an error."""
        hosted = HostedRendezvous(_SECRET, CONNECT_TIMEOUT_S, lambda outcome: None)

        async def join_as(rank):
            await asyncio.sleep(0 if rank in quitting else self.random.random())
            info = MemberInfo(rank=rank, host_name=f"host-{rank}", pid=1000 + rank)
            request = JoinRequest(
                protocol_version=DATA_PROTOCOL_VERSION, size=self.size, info=info, timeout=CONNECT_TIMEOUT_S
            )
            async with aclosing(hosted.join(request)) as replies:
                async for reply in replies:
                    if rank in quitting:
                        return await asyncio.sleep(0.5)
                    if reply.membership:
                        return reply.membership
            return None

        coming = [rank for rank in range(self.size) if rank not in absent]
        outcomes = await asyncio.gather(*map(join_as, coming), return_exceptions=True)
        return [outcome for rank, outcome in zip(coming, outcomes, strict=True) if rank not in quitting]

    async def join(self):
        (encoded,) = set(await self.rendezvous())
        membership = Membership.FromString(encoded)
        assert [info.rank for info in membership.members] == list(range(self.size))
        hosts = [info.host_name for info in membership.members]
        settings = Settings(liveness_timeout=LIVENESS_TIMEOUT_S)
        self.ranks = [Rank(self, Peers(rank, membership, hosts, _SECRET, settings)) for rank in range(self.size)]
        assert all(await asyncio.gather(*(rank.liveness.start(CONNECT_TIMEOUT_S) for rank in self.ranks)))

    async def at_random_moments(self, actions, within_s):
        async def act(action):
            await asyncio.sleep(self.random.uniform(0, within_s))
            await action()

        await asyncio.gather(*map(act, actions))
