"""Tells a separate daemon what this process's threads are doing, whenever it asks."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from hcomm._remote.connection import Connection
from hcomm._remote.ring_lane import RingLane
from hcomm._remote.ring_mailbox import RingMailbox
from hcomm_proto.errors import HcommError
from hcomm_proto.threads import describe_threads
from hcomm_proto.v1.daemon_pb2 import ReportThreadsRequest


def start_reporting_threads(connection: Connection, handle: bytes, lanes: Callable[[], Iterable[object]]) -> None:
    """Answers on a thread of its own until the session ends. `lanes` gives the session's lanes and its mailbox."""

    def answer() -> None:
        report = None
        with suppress(HcommError, ValueError):  # The session has ended, or its channel is closed.
            while True:
                connection.start("ReportThreads", ReportThreadsRequest(handle=handle, report=report))
                blocked_ids = [ident for lane in lanes() for ident in _blocked_threads(lane)]
                report = describe_threads(blocked_ids, with_stacks=True)

    with suppress(RuntimeError):  # No thread can be started. The rank works without this one.
        threading.Thread(target=answer, name="hcomm-stacks", daemon=True).start()


def _blocked_threads(lane: object) -> list[int]:
    """Only compiled lanes need asking. A wait in one of the others shows on the thread's stack."""
    if isinstance(lane, RingMailbox):
        return lane.blocked_threads()
    return [lane.blocked_thread] if isinstance(lane, RingLane) else []
