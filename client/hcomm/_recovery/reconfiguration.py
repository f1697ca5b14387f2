"""Taking a communicator into its next epoch: in place for `resume`, and as a successor for `shrink` and `grow`."""

import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from hcomm._ops.arrays import checked_integer, checked_rank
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

if TYPE_CHECKING:
    from hcomm._communicator import Communicator

_FIRST_PAUSE_S, _PAUSE_S_MAX = 0.005, 0.1
# Queued calls may be waiting for the very rank that is to be left out.
_DRAIN_S = 1.0


def previous_ranks(session: Session) -> list[int | None]:
    return [past.rank if past.HasField("rank") else None for past in session.previous]


def resume(comm: "Communicator", timeout: float | None) -> None:
    timeout_s = checked_timeout(timeout) or comm._settings.connect_timeout
    with _regrouped(comm, Regrouping(purpose=Regrouping.RESUME), timeout_s) as session:
        if session.size != comm.size or None in previous_ranks(session):
            raise MismatchError(f"the others have gone on with other members, so {comm.name} cannot be resumed")
        for queue in comm._queues():
            queue.rebind(session)
        with comm._lock:
            comm._queue.check_open()
            comm._session = session
        comm._one_sided._target.rebind(session)
        comm._leave_note()


def shrink(comm: "Communicator", exclude: Any, timeout: float | None) -> "Communicator":
    if not isinstance(exclude, Iterable):
        raise InvalidArgumentError(f"exclude={exclude!r:.100} must be a list of ranks")
    ranks = {checked_rank(rank, "exclude entry", comm.size) for rank in exclude}
    timeout_s = checked_timeout(timeout) or comm._settings.timeout
    return _successor(comm, Regrouping(purpose=Regrouping.SHRINK, exclude=ranks), timeout_s)


def grow(comm: "Communicator", count: Any, timeout: float | None) -> "Communicator":
    try:
        if count is not None and not 0 < (count := checked_integer(count, "count")) <= RANKS_MAX - comm.size:
            raise InvalidArgumentError(
                f"count={count} must be from 1 to {RANKS_MAX - comm.size}, or None for all that wait"
            )
        timeout_s, connect_timeout_s = checked_timeout(timeout), comm._settings.connect_timeout
    except InvalidArgumentError as error:
        comm._queue.refuse("grow", error)
        raise
    _drain(comm, None)
    deadline_s = time.monotonic() + (timeout_s or connect_timeout_s)
    is_retry = False
    while _await_newcomers(comm, count, deadline_s, is_retry=is_retry):
        with suppress(NotFoundError):  # They went away meanwhile, and every member was told so.
            return _successor(comm, Regrouping(purpose=Regrouping.GROW, count=count), connect_timeout_s)
        if count is None:
            break
        is_retry = True
    return comm


def _await_newcomers(comm: "Communicator", count: int | None, deadline_s: float, *, is_retry: bool) -> bool:
    """Whether some wait, or `count` of them. Every member gets the same answer, and stays in its epoch."""
    pause_s = _FIRST_PAUSE_S
    while True:
        own = " ".join(["expired" * (time.monotonic() >= deadline_s), *comm._session.standing().newcomers]).encode()
        views = comm.all_gather_v(np.frombuffer(own, BYTE), label=f"grow({count or ''})")
        words = {word for view in views for word in view.tobytes().decode().split()}
        waiting = len(words - {"expired"})
        if count is None:
            return waiting > 0
        if "expired" in words and (waiting < count or is_retry):
            raise CommTimeoutError(
                f"grow({count}) ran out of time with {waiting} waiting; {comm.name} goes on as it was. "
                "Start newcomers with hcomm.join(comm.root_info), or raise `timeout`"
            )
        if waiting >= count:
            return True
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, _PAUSE_S_MAX)


def _successor(comm: "Communicator", wish: Regrouping, timeout_s: float) -> "Communicator":
    with _regrouped(comm, wish, timeout_s) as session:
        with comm._lock:
            comm._queue.check_open()
            comm._close(f"communicator {comm.name} has a successor; use what shrink or grow returned")
        successor = type(comm)(session, comm._settings, comm._origin.of_successor(previous_ranks(session)))
        successor._workspaces, successor._latest = comm._workspaces, comm._latest
        successor._latest[0] = successor
        overrun_sizes = comm._one_sided._target.deregister_all(_DRAIN_S)
        comm._end()
    for size_bytes in overrun_sizes:
        warnings.warn(
            f"a rank on this host is frozen in the middle of an access to a registered array of {size_bytes} bytes, "
            "and may write to it if it wakes; go on with a copy of that array",
            RuntimeWarning,
            stacklevel=4,
        )
    return successor


@contextmanager
def _regrouped(comm: "Communicator", wish: Regrouping, timeout_s: float) -> Iterator[Session]:
    """If the members do not meet, `comm` can try again. Anything else ends it, or peers would wait in vain."""
    comm._is_asked_to_suspend = False
    _drain(comm, _DRAIN_S)
    session = None
    try:
        session = comm._session.regroup(wish, timeout_s)
        yield session
    except BaseException as error:
        names_us = isinstance(error, PeerLostError) and error.ranks == (comm.rank,)
        is_excluded = names_us and wish.purpose != Regrouping.GROW
        if session or is_excluded or not isinstance(error, HcommError):
            reason = "it is excluded" if is_excluded else f"it was interrupted while meeting again by {error!r}"
            comm.abort(reason)
            if session:
                session.abort(reason)
        raise
    if comm._is_asked_to_suspend:  # Meanwhile, by another thread or a signal handler.
        session.suspend()


def _drain(comm: "Communicator", timeout_s: float | None) -> None:
    comm._queue.check_open()
    if comm._is_in_interrupted_call():
        raise NotSupportedError("a signal handler can suspend, but not meet again: do that once the call has raised")
    deadline_s = time.monotonic() + (timeout_s or 0)
    for queue in comm._queues():
        queue.drain(timeout_s and max(deadline_s - time.monotonic(), 0))
