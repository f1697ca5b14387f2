"""Suspending communicators, safely even from a signal handler.

The code that a handler interrupted may hold a lock that suspending needs, and cannot release it until the handler
returns. So another thread does the work, and the caller waits for it only for a limited time.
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
    """Suspends every communicator of this process, and frees its links.

    It is safe from any thread, and from a signal handler. If the handler interrupted a call, the links are freed once
    that call has raised. Each communicator works again after its `resume`.
    """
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
