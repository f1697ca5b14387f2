"""Processes and the gRPC connections between them. This is all that the simulation assumes of gRPC and TCP.

- A connection keeps its order. If it fails, what the caller has yet to read is lost, unless the call had ended.
- A process that has ended refuses connections, and those that it had are reset.
- A connection stalls while its packets are dropped or either end is frozen. gRPC's ping and connect timers run on,
  even in a frozen caller, which finds them expired when it wakes. After dropped packets, TCP takes time to try again.
- A process that holds its GIL answers pings and probes, but runs no handler and reads no reply.
"""

import collections
import math

import grpc

from hcomm_proto.errors import HcommError, error_to_proto
from hcomm_proto.net import rpc
from simulation.scheduler import Loop

LATENCY_S_MAX = 0.004
# How old a silence may be before a ping starts to time it.
PING_DELAY_S_MAX = 2 * rpc._PING_INTERVAL_S_MAX


class Network:
    """Processes can reach those on the same `side`. Packets for another side are dropped, or else rejected."""

    def __init__(self, scheduler, random):
        self.scheduler = scheduler
        self.random = random
        self.is_rejecting = False
        self.connections = {}  # The keys, oldest first.

    def review(self):
        """Applies a change in sides or processes to the connections."""
        for connection in list(self.connections):
            connection.review()


class Process:
    def __init__(self, network):
        self.network = network
        self.loop = Loop(network.scheduler)
        self.side = 0
        self.is_dead = self.is_frozen = False

    def kill(self):
        self.is_dead, self.is_frozen = True, False
        self.loop.stop()
        for connection in list(self.network.connections):
            if self in (connection.caller, connection.callee):
                connection.lose(self)

    def freeze(self):
        self.is_frozen = not self.is_dead
        self.hold_gil()
        self.network.review()

    def wake(self):
        self.is_frozen = False
        self.release_gil()
        self.network.review()

    def hold_gil(self):
        self.loop.stop()

    def release_gil(self):
        if not self.is_dead:
            self.loop.resume()


class Connection:
    """One call, on a connection of its own. The callee awaits `handler(connection)`. With no handler it is a probe."""

    def __init__(self, caller, callee, silence_s, handler=None):
        self.caller, self.callee = caller, callee
        self.is_open = False
        self._network = network = caller.network
        self._scheduler = network.scheduler
        self._silence_s = silence_s
        self._handler = handler
        self._dialled_at_s = self._scheduler.now_s
        self._in_flight = collections.deque()
        self._unread = collections.deque()
        self._is_over = self._is_stalled = False
        self._reader = self._serving = self._cut_at_s = self._silence_timer = self._resumption = None
        network.connections[self] = None
        self._send(self._accept, trips=3)
        self.review()

    async def read(self):
        """The callee's next message. The last one is what its handler returned."""
        if not self._unread:
            self._reader = self.caller.loop.create_future()
            await self._reader
        if isinstance(message := self._unread.popleft(), Exception):
            raise message
        return message

    async def write(self, message):
        self._send(self._receive, message)

    def close(self):
        """Ends the call at the caller. The callee goes on serving it until word of that arrives."""
        self._is_over = True
        if self.is_open and self in self._network.connections:
            self._send(self._forget)
        else:
            self._forget()

    def reset(self):
        self._fail(ConnectionResetError("connection reset"))
        self._forget()

    def lose(self, process):
        """Does what the kernel does when one end's process ends."""
        if process is self.caller:
            self.close()
        elif self.is_open:
            self._send(self.reset)
        self.review()

    def review(self):
        """Stalls, resumes or resets the connection, to suit the network and its two ends."""
        now_s, random = self._scheduler.now_s, self._network.random
        is_cut = self.caller.side != self.callee.side
        if is_cut and self._network.is_rejecting:
            if self.is_open:
                return self.reset()
            is_cut = False
        if is_cut or self.callee.is_frozen or self.caller.is_frozen:
            self._is_stalled = True
            if is_cut and self._cut_at_s is None:
                self._cut_at_s = now_s
            if self._resumption:
                self._resumption.cancel()
            # A caller that froze first may or may not have had a ping out.
            if not self._silence_timer and (is_cut or not self.caller.is_frozen or random.random() < 0.5):
                if self.is_open:
                    left_s = random.uniform(0, PING_DELAY_S_MAX) + self._silence_s
                else:
                    left_s = max(self._dialled_at_s + max(self._silence_s, 1) - now_s, 0)
                self._silence_timer = self._scheduler.after(left_s, self._fail, TimeoutError("timed out"))
        elif self._is_stalled and not self._resumption:
            self._resumption = self._scheduler.after(self._back_off_s(), self._resume)
        return None

    def _back_off_s(self):
        """TCP doubles its pause with each try. It repeats a SYN after 1, 3, 7, ... seconds."""
        if self._cut_at_s is None:
            return 0
        cut_s = self._scheduler.now_s - self._cut_at_s
        if self.is_open:
            return self._network.random.uniform(0, cut_s)
        return 2 ** math.ceil(math.log2(cut_s + 1)) - 1 - cut_s

    def _resume(self):
        if self._silence_timer:
            self._silence_timer.cancel()
        self._is_stalled, self._cut_at_s, self._resumption = False, None, None
        for _ in self._in_flight:
            self._scheduler.after(self._network.random.random() * LATENCY_S_MAX, self._arrive)

    def _send(self, action, *args, trips=1):
        if self in self._network.connections:
            self._in_flight.append((action, args))
            self._scheduler.after(trips * self._network.random.random() * LATENCY_S_MAX, self._arrive)

    def _arrive(self):
        if self._in_flight and not self._is_stalled:
            action, args = self._in_flight.popleft()
            action(*args)

    def _accept(self):
        if self.callee.is_dead or self.caller.side != self.callee.side:
            self._finish(ConnectionRefusedError("connection refused"))
        elif self._handler:
            self.is_open = True
            self._serving = self.callee.loop.create_task(self._serve())
        else:
            self._finish(None)

    async def _serve(self):
        try:
            reply = await self._handler(self)
        except HcommError as error:
            carried = ((rpc.ERROR_KEY, error_to_proto(error).SerializeToString()),)
            reply = grpc.aio.AioRpcError(rpc.status_code(error), (), carried, str(error))
        self._send(self._finish, reply)

    def _receive(self, message):
        if not self._is_over:
            self._unread.append(message)
            if self._reader and not self._reader.done():
                self._reader.set_result(None)

    def _finish(self, reply):
        self._receive(reply)
        self._is_over = True
        self._forget()

    def _fail(self, error):
        if not self._is_over:
            self._unread.clear()
            self._receive(error)
            self._is_over = True

    def _forget(self):
        self._network.connections.pop(self, None)
        self._in_flight.clear()
        if self._serving:
            self._serving.cancel()
