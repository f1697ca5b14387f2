"""What a member does when a link needs a descriptor, a thread or memory that its process does not have."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc

from hcomm_proto.errors import HcommError
from hcomm_proto.resources import current_shortage, resource_error, retry_pauses_s, shortage_behind
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.links.descriptors import PatientImporter

T = TypeVar("T")


class AbandonedError(Exception):
    """A link was given up during a shortage: the communicator is broken, or the link is not needed after all."""


class Shortages:
    """Waits for a shortage to pass. If it lasts, breaks the communicator with an error that names this rank."""

    def __init__(self, peers: Peers, break_everywhere: Callable[[HcommError], None]) -> None:
        self._peers = peers
        self._break_everywhere = break_everywhere
        self._loop = asyncio.get_running_loop()
        # As long as a rank may be frozen, but the shortage must be reported before the call times out.
        self._patience_s = min(peers.settings.liveness_timeout, peers.settings.timeout / 2)

    async def retry(self, attempt: Callable[[], Awaitable[T]], is_needed: Callable[[], bool]) -> T:
        """Repeats `attempt` while it fails for a shortage. Raises AbandonedError, or what else the attempt raises."""
        pauses_s = retry_pauses_s(self._patience_s)
        while True:
            try:
                return await attempt()
            except Exception as failure:
                # gRPC and the resolver do not say that they found no descriptor free.
                is_vague = isinstance(failure, grpc.aio.AioRpcError | socket.gaierror)
                if not (shortage := current_shortage() if is_vague else shortage_behind(failure)):
                    raise
            if (pause_s := next(pauses_s, None)) is None:
                self.report(shortage)
                raise AbandonedError
            await asyncio.sleep(pause_s)
            if not is_needed():
                raise AbandonedError

    def importer(self, connection: socket.socket) -> PatientImporter:
        """What maps the regions that come over a shm link."""
        return PatientImporter(connection, self._patience_s, self._report_from_any_thread)

    def _report_from_any_thread(self, shortage: str) -> None:
        self._loop.call_soon_threadsafe(self.report, shortage)

    def report(self, shortage: str) -> None:
        self._break_everywhere(resource_error(shortage, self._peers.rank, self._peers.name(self._peers.rank)))
