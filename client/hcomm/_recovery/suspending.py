"""Suspending, in a way that a signal handler can.

The code that the handler interrupted may hold a lock that the work needs, and cannot go on until the handler returns.
So another thread does the work, and is not waited for without end.
"""

import concurrent.futures
from collections.abc import Callable
from contextlib import suppress

from hcomm._state import process
from hcomm._streams.work import in_thread, running_future
from hcomm_proto.errors import HcommError

_WAIT_S = 5.0


def without_blocking_for_ever(work: Callable[[], None]) -> None:
    for done in concurrent.futures.wait([in_thread(work)], _WAIT_S).done:
        done.result()


def suspend_all() -> None:
    """Suspends and cleans every communicator of this process. Safe from any thread, and from a signal handler."""
    comms = process.communicators()
    for comm in comms:
        comm._is_asked_to_suspend = True
    sessions, suspended = [comm._session for comm in comms], running_future()

    def work() -> None:
        for session in sessions:
            with suppress(HcommError):  # It has just ended.
                session.suspend()
        suspended.set_result(None)
        for session in sessions:
            with suppress(HcommError):
                session.clean()

    cleaned = in_thread(work)
    interrupts_a_call = any(comm._is_in_interrupted_call() for comm in comms)
    concurrent.futures.wait([suspended if interrupts_a_call else cleaned], _WAIT_S)
