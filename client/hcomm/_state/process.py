"""What belongs to the whole process: its communicators, its embedded daemon, and how they end at exit and at a fork."""

import atexit
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable

from hcomm._remote import RemoteDaemon
from hcomm._state.state import CommunicatorState
from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import InvalidArgumentError, NotFoundError
from hcomm_proto.ipc import grpc_copy
from hcomm_proto.session import Backend
from hcomm_service.embedded import EmbeddedDaemon

_FORKED = (
    "this process was forked from the one that owns this communicator; "
    "make the call in the parent, or join a new communicator here"
)

_lock = threading.Lock()
_communicators: dict[CommunicatorState, int] = {}  # Each with the thread that made it.
_embedded: EmbeddedDaemon | None = None
_in_use = False
_is_grpc_inherited = False
# The daemons and communicators of the processes that this one was forked from. Freeing them would call into their gRPC.
_inherited: list[object] = []

# What to call at exit, once every communicator has ended and while other threads can still run.
after_leaving: list[Callable[[], None]] = []


class _LeavingWhenReleased:
    """Ends the communicators after all exit handlers, since those may use them, whenever they were registered.

    `atexit` runs its handlers newest first, and releases their arguments only after the last.
    """

    def __del__(self) -> None:
        _leave_all()


def backend(settings: Settings) -> Backend:
    """The daemon to join through: the separate one that `settings` names, or else this process's embedded one."""
    global _embedded, _in_use, _is_grpc_inherited
    with _lock:
        if _is_grpc_inherited:
            grpc_copy.replace_inherited()
            _is_grpc_inherited = False
        if not _in_use:
            _in_use = True
            atexit.register(id, _LeavingWhenReleased())
            # A forked worker ends without running `atexit`.
            if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
                multiprocessing.util.Finalize(None, _leave_all, exitpriority=0)
        if settings.daemon:
            return RemoteDaemon(settings)
        _embedded = _embedded or EmbeddedDaemon()
        return _embedded


def register(state: CommunicatorState) -> None:
    _communicators[state] = threading.get_ident()


def unregister(state: CommunicatorState) -> None:
    _communicators.pop(state, None)


def communicators() -> list[CommunicatorState]:
    return list(_communicators.copy())


def of_same_world(state: CommunicatorState) -> list[CommunicatorState]:
    """The open communicators that descend from the same world as `state`, itself included."""
    return [each for each in communicators() if each.origin.world_id == state.origin.world_id]


def check_name_is_free(name: str, rank: int) -> None:
    if any((state.name, state.place.rank) == (name, rank) for state in _communicators.copy()):
        raise InvalidArgumentError(
            f"this process is rank {rank} of {name!r} already; destroy that, or use another name"
        )


def find(name: str) -> CommunicatorState:
    """The open communicator of that name. If several of its ranks are in this process, the one this thread made."""
    known = _communicators.copy()
    named = [state for state in known if state.name == name]
    own = named if len(named) == 1 else [state for state in named if known[state] == threading.get_ident()]
    if not named:
        names = ", ".join(sorted({repr(state.name) for state in known})) or "none"
        raise NotFoundError(f"no communicator here is called {name!r}; this process has {names}")
    if len(own) != 1:
        raise InvalidArgumentError(f"{len(named)} ranks of {name!r} are in this process; keep each one's handle")
    return own[0]


def end(state: CommunicatorState, error: BaseException | None) -> None:
    """Ends a `with` block or the process: destroys the latest successor, or aborts it because of `error`."""
    state = state.latest[0]
    if error is None or (isinstance(error, SystemExit) and not error.code):
        state.destroy()
    else:
        state.abort(traceback.format_exception_only(error)[-1].strip(), cause=error, may_return=True)


def _leave_all() -> None:
    global _embedded
    if not _in_use:  # A forked child inherits the exit handler.
        return
    # At a prompt, the last error is one that the user has already seen and gone on from.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for state in reversed(_communicators.copy()):
        end(state, error)
    daemon, _embedded = _embedded, None  # A worker may come here twice.
    if daemon:
        daemon.stop()
    for finish in after_leaving:
        finish()


def _start_afresh_in_forked_child() -> None:
    global _lock, _embedded, _in_use, _is_grpc_inherited
    for state in _communicators:
        state.close_in_forked_child(_FORKED)
    _inherited.extend([_embedded, *_communicators])
    _communicators.clear()
    _is_grpc_inherited |= _in_use
    _lock, _embedded, _in_use = threading.Lock(), None, False


os.register_at_fork(after_in_child=_start_afresh_in_forked_child)
