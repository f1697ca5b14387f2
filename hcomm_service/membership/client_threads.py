"""Finds out what the threads of a rank's program are doing, whether it runs in this process or is a client of it."""

import asyncio
import math
import os
import socket
import time
import weakref

from hcomm_proto.errors import HcommError
from hcomm_proto.threads import describe_threads
from hcomm_proto.v1.peer_pb2 import ThreadsReport
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.engine.engine import Engine
from hcomm_service.engine.stalls import waits_in_another_communicator
from hcomm_service.tasks import first_result

# For how long a client's answer is passed on, before the client is asked again.
_FRESH_S = 0.3
_ANSWER_BYTES_MAX = 2 << 20


class _Client:
    """A client in another process. It keeps a call open, which the daemon ends in order to ask it."""

    def __init__(self) -> None:
        self.is_asked = asyncio.Event()
        self.answer = ThreadsReport()
        self.answered_s = -math.inf


_clients: weakref.WeakKeyDictionary[Engine, _Client] = weakref.WeakKeyDictionary()


async def await_question(engine: Engine, answer: ThreadsReport | None, ended: asyncio.Event) -> None:
    """Takes a client's answer to the last question, and returns when there is another, or once `ended` is set."""
    client = _clients.setdefault(engine, _Client())
    if answer is not None:
        is_too_long = answer.ByteSize() > _ANSWER_BYTES_MAX
        client.answer = ThreadsReport(unknown_because="its client's answer is too long") if is_too_long else answer
        client.answered_s = time.monotonic()
        client.is_asked.clear()
    await first_result([client.is_asked.wait(), ended.wait()], despite=HcommError)


def report(peers: Peers, engine: Engine, *, with_stacks: bool) -> ThreadsReport | None:
    """The threads of the rank's program. None if a client has been asked, and has yet to answer."""
    info, threads = peers.membership.members[peers.rank], ThreadsReport()
    if client := _clients.get(engine):
        if time.monotonic() - client.answered_s > _FRESH_S:
            client.is_asked.set()
            return None
        threads.CopyFrom(client.answer)
        if not with_stacks:
            del threads.stacks[:]
    elif (info.host_name, info.pid) == (socket.gethostname(), os.getpid()):
        blocked_ids = [lane.blocked_thread for lane in engine.lanes if lane.is_running]
        blocked_ids += engine.started_mailbox.blocked_threads() if engine.started_mailbox else []
        threads = describe_threads(blocked_ids, with_stacks=with_stacks)
    else:
        return ThreadsReport(unknown_because="its client does not report its threads")
    if threads.awaiting_count and waits_in_another_communicator(engine.context):
        threads.other_count, threads.awaiting_count = min(threads.other_count + threads.awaiting_count, 2**32 - 1), 0
    return threads
