"""Suspending, in a way that a signal handler can.

The code that the handler interrupted may hold a lock that the work needs, and cannot go on until the handler returns.
So another thread does the work, and is not waited for without end.
"""

import concurrent.futures
from contextlib import suppress

from hcomm._state import process
from hcomm._state.state import CommunicatorState
from hcomm._streams.work import in_thread, running_future
from hcomm_proto.errors import ClosedError, HcommError

_WAIT_S = 5.0


def suspend(state: CommunicatorState) -> None:
    """Suspends one communicator, on every rank."""
    state.queue.check_open()
    state.is_asked_to_suspend = True
    with suppress(ClosedError):  # Its epoch has just ended, and the next will be suspended.
        for done in concurrent.futures.wait([in_thread(state.session.suspend)], _WAIT_S).done:
            done.result()


def suspend_all() -> None:
    """Suspends and cleans every communicator of this process. Safe from any thread, and from a signal handler."""
    states = process.communicators()
    for state in states:
        state.is_asked_to_suspend = True
    sessions, suspended = [state.session for state in states], running_future()

    def work() -> None:
        for session in sessions:
            with suppress(HcommError):  # It has just ended.
                session.suspend()
        suspended.set_result(None)
        for session in sessions:
            with suppress(HcommError):
                session.clean()

    cleaned = in_thread(work)
    interrupts_a_call = any(state.is_in_interrupted_call() for state in states)
    concurrent.futures.wait([suspended if interrupts_a_call else cleaned], _WAIT_S)
