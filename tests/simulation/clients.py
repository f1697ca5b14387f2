"""The two classes of the daemon that the simulation replaces. They make the same calls, on the simulated network."""

import asyncio
import copy
from contextlib import suppress

from hcomm_proto.errors import NotFoundError
from hcomm_proto.net import rpc
from hcomm_proto.v1.peer_pb2 import ExchangeRequest, WatchRequest
from hcomm_service.bootstrap.client import AbsentError
from hcomm_service.net import dialing
from simulation.network import Connection


async def _call(caller, callee, handler=None):
    connection = Connection(caller, callee, caller.world.liveness_timeout_s, handler)
    try:
        return await connection.read()
    finally:
        connection.close()


class PeerClient:
    def __init__(self, node, peers):
        self._node = node
        self._peers = peers

    async def probe(self, peer):
        await _call(self._node, self._find(peer)[0])

    async def follow(self, peer, silence_s):
        callee, member_id = self._find(peer)
        request = WatchRequest(rank=self._peers.rank, stamp=self._peers.membership.stamp)

        async def serve(context):
            await (await callee.liveness_of(member_id)).serve(request, context)

        connection = Connection(self._node, callee, silence_s, serve)
        try:
            while (news := await connection.read()) is not None:
                yield news
        finally:
            connection.close()

    async def exchange(self, peer, notices):
        callee, member_id = self._find(peer)
        request = ExchangeRequest(stamp=self._peers.membership.stamp, notices=notices)

        async def serve(context):
            return (await callee.liveness_of(member_id)).exchange(request)

        return (await _call(self._node, callee, serve)).notices

    def _find(self, peer):
        info = self._peers.membership.members[peer]
        return self._node.world.nodes[info.control_port], info.member_id


class RendezvousClient:
    def __init__(self, node):
        self._node = node

    async def join(self, callee, request):
        node, sent = self._node.world.nodes[callee.address.port], copy.deepcopy(request)
        return await self._call(node, lambda context: node.serving_participant().serve_join(sent))

    async def vote(self, callee, request):
        node = self._node.world.nodes[callee.address.port]

        async def serve(context):
            return node.serving_participant().vote(request)

        return await self._call(node, serve)

    async def _call(self, callee, handler):
        """Repeats a call whose connection has failed, by the rules of `Redials`."""
        loop, quick_failures = self._node.loop, 0
        while True:
            called_at_s, paused_s = loop.time(), loop.paused_s
            try:
                return await _call(self._node, callee, handler)
            except (TimeoutError, ConnectionResetError) as failure:
                is_silent, was_paused = isinstance(failure, TimeoutError), loop.paused_s > paused_s
            except ConnectionRefusedError:
                raise AbsentError("connection refused", is_dead=True) from None
            except dialing.CALL_FAILURES as failure:
                if isinstance(error := rpc.carried_error(failure), NotFoundError):
                    raise AbsentError(str(error), is_dead=True) from None
                raise error from None
            is_quick = not was_paused and loop.time() - called_at_s < dialing._LAST_PROBE_S
            quick_failures = quick_failures + 1 if is_quick else 0
            patience_s = dialing._LAST_PROBE_S if is_silent and not was_paused else self._node.world.liveness_timeout_s
            if quick_failures > dialing._QUICK_FAILURES_MAX or not await self._answers(callee, patience_s):
                raise AbsentError("the connection failed", is_silent=is_silent)

    async def _answers(self, callee, patience_s):
        with suppress(OSError):
            for _ in range(dialing._QUICK_FAILURES_MAX):
                with suppress(ConnectionResetError):
                    async with asyncio.timeout(patience_s):
                        await _call(self._node, callee)
                    return True
        return False
