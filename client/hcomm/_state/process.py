"""What belongs to the whole process: its communicators, its embedded daemon, and how they end at exit and at a fork."""

import atexit
import multiprocessing.util
import os
import sys
import threading
import traceback
from typing import TYPE_CHECKING

from hcomm._remote import RemoteDaemon
from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import ClosedError, InvalidArgumentError, NotFoundError
from hcomm_proto.session import Backend
from hcomm_service.embedded import EmbeddedDaemon

if TYPE_CHECKING:
    from hcomm._communicator import Communicator

_FORKED = (
    "this process was forked from one that uses hcomm, and gRPC does not survive a fork; "
    "make the call in the parent, or start this process with multiprocessing's 'spawn' method"
)

_lock = threading.Lock()
_communicators: dict["Communicator", int] = {}  # Each with the thread that made it.
_embedded: EmbeddedDaemon | None = None
_in_use = False
_forked = False


def backend(settings: Settings) -> Backend:
    global _embedded, _in_use
    if _forked:
        raise ClosedError(_FORKED)
    with _lock:
        if not _in_use:
            _in_use = True
            atexit.register(_leave_all)
            if multiprocessing.parent_process():  # A forked worker ends without running `atexit`.
                multiprocessing.util.Finalize(None, _leave_all, exitpriority=0)
        if settings.daemon:
            return RemoteDaemon(settings)
        _embedded = _embedded or EmbeddedDaemon()
        return _embedded


def register(comm: "Communicator") -> None:
    _communicators[comm] = threading.get_ident()


def unregister(comm: "Communicator") -> None:
    _communicators.pop(comm, None)


def communicators() -> list["Communicator"]:
    return [] if _forked else list(_communicators.copy())


def relatives(comm: "Communicator") -> list["Communicator"]:
    """The open communicators of its family, itself included."""
    return [each for each in communicators() if each._origin.family == comm._origin.family]


def check_name_is_free(name: str, rank: int) -> None:
    if any((comm.name, comm.rank) == (name, rank) for comm in _communicators.copy()):
        raise InvalidArgumentError(
            f"this process is rank {rank} of {name!r} already; destroy that, or use another name"
        )


def find(name: str) -> "Communicator":
    """Where several threads are ranks of it, the one that this thread made."""
    known = _communicators.copy()
    named = [comm for comm in known if comm.name == name]
    own = named if len(named) == 1 else [comm for comm in named if known[comm] == threading.get_ident()]
    if not named:
        names = ", ".join(sorted({repr(comm.name) for comm in known})) or "none"
        raise NotFoundError(f"no communicator here is called {name!r}; this process has {names}")
    if len(own) != 1:
        raise InvalidArgumentError(f"{len(named)} ranks of {name!r} are in this process; keep each one's handle")
    return own[0]


def end(comm: "Communicator", error: BaseException | None) -> None:
    """Leaves in good order, or aborts with `error` as the reason. It is the latest successor that does."""
    comm = comm._latest[0]
    if error is None or (isinstance(error, SystemExit) and not error.code):
        comm.destroy()
    else:
        comm._abort(traceback.format_exception_only(error)[-1].strip(), may_return=True)


def _leave_all() -> None:
    global _embedded
    if _forked:
        return
    # At a prompt, the last error is one that the user has already seen and gone on from.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for comm in reversed(_communicators.copy()):
        end(comm, error)
    daemon, _embedded = _embedded, None  # A spawned worker comes here twice.
    if daemon:
        daemon.stop()


def _disown_all() -> None:
    global _forked
    _forked = _in_use
    for comm in _communicators:
        comm._disown(_FORKED)


os.register_at_fork(after_in_child=_disown_all)
