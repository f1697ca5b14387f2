"""Reconfiguration: taking a communicator into its next epoch, on which the ranks' daemons agree.

`resume` keeps the communicator, and replaces its session. `shrink` and `grow` close it, and make a successor.
`Communicator` documents all three.
"""

import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from hcomm._ops import uneven
from hcomm._ops.arrays import checked_integer, checked_rank
from hcomm._state.state import DEFAULT_STREAM, CommunicatorState, StateFactory
from hcomm._streams.interrupts import abort_interrupted, hcomm_error_behind
from hcomm_proto import clock
from hcomm_proto.config.settings import checked_timeout
from hcomm_proto.dtypes import BYTE
from hcomm_proto.errors import (
    CommTimeoutError,
    HcommError,
    InvalidArgumentError,
    MismatchError,
    NotFoundError,
    NotSupportedError,
    PeerLostError,
)
from hcomm_proto.limits import RANKS_MAX
from hcomm_proto.session import Session
from hcomm_proto.v1.rendezvous_pb2 import Regrouping

_FIRST_PAUSE_S, _PAUSE_S_MAX = 0.005, 0.1
# How long queued calls get to finish. They may be waiting for the very rank that is to be left out.
_DRAIN_S = 1.0


def previous_ranks(session: Session) -> list[int | None]:
    return [past.rank if past.HasField("rank") else None for past in session.previous]


def previous_completed(session: Session) -> list[dict[str, int] | None]:
    return [{DEFAULT_STREAM: 0, **past.completed} if past.HasField("rank") else None for past in session.previous]


def resume(state: CommunicatorState, timeout: float | None) -> None:
    timeout_s = checked_timeout(timeout) or state.settings.connect_timeout
    with _next_epoch(state, Regrouping(purpose=Regrouping.RESUME), timeout_s) as session:
        if session.size != state.place.size or None in previous_ranks(session):
            raise MismatchError(f"the others have gone on with other members, so {state.name} cannot be resumed")
        for queue in state.queues():
            queue.rebind(session)
        with state.lock:
            state.queue.check_open()
            state.session = session
        state.one_sided.target.rebind(session)
        state.store_origin_in_daemon()


def checked_exclusions(exclude: Any, size: int) -> set[int]:
    if not isinstance(exclude, Iterable):
        raise InvalidArgumentError(f"exclude={exclude!r:.100} must be a list of ranks")
    return {checked_rank(rank, "exclude entry", size) for rank in exclude}


def shrink(state: CommunicatorState, exclude: Any, timeout: float | None, new_state: StateFactory) -> CommunicatorState:
    ranks = checked_exclusions(exclude, state.place.size)
    timeout_s = checked_timeout(timeout) or state.settings.timeout
    return _successor(state, Regrouping(purpose=Regrouping.SHRINK, exclude=ranks), timeout_s, new_state)


def grow(state: CommunicatorState, count: Any, timeout: float | None, new_state: StateFactory) -> CommunicatorState:
    try:
        if count is not None and not 0 < (count := checked_integer(count, "count")) <= RANKS_MAX - state.place.size:
            raise InvalidArgumentError(
                f"count={count} must be from 1 to {RANKS_MAX - state.place.size}, or None for all that wait"
            )
        timeout_s, connect_timeout_s = checked_timeout(timeout), state.settings.connect_timeout
    except InvalidArgumentError as error:
        state.queue.refuse("grow", error)
        raise
    _drain(state, None)
    deadline_s = clock.running_s() + (timeout_s or connect_timeout_s)
    is_retry = False
    while _await_newcomers(state, count, deadline_s, is_retry=is_retry):
        with suppress(NotFoundError):  # They went away meanwhile, and every member was told so.
            return _successor(state, Regrouping(purpose=Regrouping.GROW, count=count), connect_timeout_s, new_state)
        if count is None:
            break
        is_retry = True
    return state


def _await_newcomers(state: CommunicatorState, count: int | None, deadline_s: float, *, is_retry: bool) -> bool:
    """Whether any newcomers are waiting; with a `count`, it waits until that many are.

    A newcomer may be known to only some members, and their deadlines differ. So they gather what each one sees, and all
    reach the same answer.
    """
    pause_s = _FIRST_PAUSE_S
    while True:
        own = " ".join(["expired" * (clock.running_s() >= deadline_s), *state.session.standing().newcomers]).encode()
        views = state.queue.run(
            uneven.all_gather_v(state.place, np.frombuffer(own, BYTE), label=f"grow({count or ''})")
        )
        words = {word for view in views for word in view.tobytes().decode().split()}
        waiting = len(words - {"expired"})
        if count is None:
            return waiting > 0
        if "expired" in words and (waiting < count or is_retry):
            raise CommTimeoutError(
                f"grow({count}) ran out of time with {waiting} waiting; {state.name} goes on as it was. "
                "Start newcomers with hcomm.join(comm.root_info), or raise `timeout`"
            )
        if waiting >= count:
            return True
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, _PAUSE_S_MAX)


def _successor(
    state: CommunicatorState, regrouping: Regrouping, timeout_s: float, new_state: StateFactory
) -> CommunicatorState:
    """Reconfigures, and replaces `state` by a new communicator, which inherits its workspaces."""
    with _next_epoch(state, regrouping, timeout_s) as session:
        with state.lock:
            state.queue.check_open()
            state.close_queues(f"communicator {state.name} has a successor; use what shrink or grow returned")
        successor = new_state(session, state.settings, state.origin.of_successor(previous_ranks(session)))
        successor.workspaces, successor.latest = state.workspaces, state.latest
        successor.latest[0] = successor
        overrun_sizes = state.one_sided.target.deregister_all(_DRAIN_S)
        state.release()
    for size_bytes in overrun_sizes:
        warnings.warn(
            f"a rank on this host is frozen in the middle of an access to a registered array of {size_bytes} bytes, "
            "and may write to it if it wakes; go on with a copy of that array",
            RuntimeWarning,
            stacklevel=4,
        )
    return successor


@contextmanager
def _next_epoch(state: CommunicatorState, regrouping: Regrouping, timeout_s: float) -> Iterator[Session]:
    """Agrees on the next epoch with the other ranks, and yields its session.

    If they cannot agree, the communicator is left as it is, to try again. Any other failure aborts it, since the other
    ranks would wait for this one in vain.
    """
    state.is_asked_to_suspend = False
    _drain(state, _DRAIN_S)
    session: Session | None = None

    def abort_both_epochs(reason: str, *, cause: BaseException | None = None) -> None:
        state.abort(reason, cause=cause)
        if session:
            session.abort(reason, error=hcomm_error_behind(cause))

    try:
        session = state.session.regroup(regrouping, timeout_s)
        yield session
    except BaseException as error:
        names_us = isinstance(error, PeerLostError) and error.ranks == (state.place.rank,)
        is_excluded = names_us and regrouping.purpose != Regrouping.GROW
        if is_excluded:
            abort_both_epochs("it is excluded", cause=error)
        else:
            abort_interrupted(abort_both_epochs, error, "while meeting again", unless=None if session else HcommError)
        raise
    if state.is_asked_to_suspend:  # Meanwhile, by another thread or a signal handler.
        session.suspend()


def _drain(state: CommunicatorState, timeout_s: float | None) -> None:
    """Lets queued collectives finish, for up to `timeout_s` in all."""
    state.queue.check_open()
    if state.is_in_interrupted_call():
        raise NotSupportedError("a signal handler can suspend, but not meet again: do that once the call has raised")
    deadline_s = clock.running_s() + (timeout_s or 0)
    for queue in state.queues():
        queue.drain(timeout_s and max(deadline_s - clock.running_s(), 0))
