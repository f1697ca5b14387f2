"""A daemon inside the user's process. Its control loop has a thread, and calls run on the threads that make them."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from hcomm_proto.collective.call import Call
from hcomm_proto.config.settings import Settings
from hcomm_proto.dtypes import Array
from hcomm_proto.errors import HcommError
from hcomm_proto.resources import STARTING_DESCRIPTORS, check_descriptors, reporting_shortage
from hcomm_proto.root_info import Root
from hcomm_proto.session import Explanation, Lane, Mailbox, Reach, Session
from hcomm_proto.v1.daemon_pb2 import ClientState, Standing
from hcomm_proto.v1.rendezvous_pb2 import Past, Regrouping, TableClaim
from hcomm_service.daemon import Client, Daemon
from hcomm_service.loop import ControlLoop
from hcomm_service.membership.member import Member
from hcomm_service.tasks import at_most

T = TypeVar("T")

# An abort waits only this long for running calls to end: from a signal handler, the interrupted call never would.
_ABORT_WAIT_S = 1.5
_STOP_WAIT_S = 3.0


class EmbeddedDaemon:
    """The `Backend` of hcomm_proto.session for an embedded daemon. Its methods block until the control loop is done."""

    def __init__(self) -> None:
        with reporting_shortage(None), ExitStack() as cleanup:
            check_descriptors(STARTING_DESCRIPTORS)
            self.loop = ControlLoop()
            cleanup.callback(self.loop.close)
            self.daemon = Daemon()
            threading.Thread(target=self.loop.run_forever, name="hcomm-control", daemon=True).start()
            cleanup.pop_all()

    def get_root_info(self, settings: Settings, root_host: str = "") -> Root:
        return self.call(self.daemon.get_root_info(settings, root_host))

    def join(
        self, root: Root, rank: int, size: int, settings: Settings, table: TableClaim | None, past: Past | None = None
    ) -> Session:
        return self.open(self.daemon.join(root, rank, size, settings, Client.this_process(table), past))

    def join_running(self, root: Root, settings: Settings) -> Session:
        return self.open(self.daemon.join_running(root, settings, Client.this_process()))

    def open(self, joining: Coroutine[Any, Any, Member]) -> Session:
        """Runs a join on the control loop, and wraps the resulting member in a session."""
        return EmbeddedSession(self, self.call(joining))

    def stop(self) -> None:
        self.call(at_most(self.daemon.stop("its process exited"), _STOP_WAIT_S))

    def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine on the control loop, and waits for its result."""
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the coroutine is still running.


class EmbeddedSession:
    """The `Session` of hcomm_proto.session for an embedded daemon, which has the methods' documentation."""

    def __init__(self, host: EmbeddedDaemon, member: Member) -> None:
        self.name = member.peers.membership.name
        self.rank = member.peers.rank
        self.size = member.peers.size
        self.reach = Reach.EVERYTHING
        self.segment_bytes = member.engine.context.geometry.segment_bytes
        self.round_bytes_max = member.engine.context.geometry.round_bytes_max
        self.previous: Sequence[Past] = [info.past for info in member.peers.membership.members]
        self._host = host
        self._member = member
        self._engine = member.engine

    def lane(self, stream: str) -> Lane:
        return self._engine.lane(stream)

    def mailbox(self) -> Mailbox:
        return self._engine.mailbox()

    def create_sub(self, ranks: Sequence[int], settings: Settings, past: Past | None = None) -> Session:
        return self._host.open(self._host.daemon.create_sub(self._member, ranks, settings, past))

    def describe(self) -> dict[str, Any]:
        return self._member.describe()

    def explain(self, call: Call) -> Explanation:
        return self._engine.explain(call)

    def destroy(self) -> None:
        self._host.call(self._member.leave())

    def abort(self, reason: str, *, may_return: bool = False, error: HcommError | None = None) -> None:
        async def abort() -> None:
            self._member.abort(reason, because_of=error)
            await at_most(self._member.ended.wait(), _ABORT_WAIT_S)

        self._host.call(abort())

    def break_everywhere(self, error: HcommError) -> None:
        self._on_loop(lambda: self._member.break_everywhere(error))

    def suspend(self) -> None:
        self._on_loop(self._member.suspend)

    def clean(self) -> None:
        self._host.call(self._member.clean())

    def regroup(self, regrouping: Regrouping, timeout_s: float) -> Session:
        with reporting_shortage(self.rank):
            return self._host.open(self._host.daemon.epochs.regroup(self._member, regrouping, timeout_s))

    def standing(self) -> Standing:
        return self._on_loop(lambda: self._host.daemon.epochs.standing(self._member))

    def root(self) -> Root:
        return self._member.peers.root()

    def remember(self, state: ClientState) -> None:
        """Does nothing: this daemon ends with its client, so no other client can take over."""

    def lasting_workspace(self, tag: str, size_bytes: int) -> tuple[Array, bool] | None:
        return None

    def end_transfers(self) -> None:
        if mailbox := self._engine.started_mailbox:
            mailbox.leave()

    def _on_loop(self, function: Callable[[], T]) -> T:
        async def run() -> T:
            return function()

        return self._host.call(run())
