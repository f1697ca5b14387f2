"""One spawned rank: it joins, calls the function, and writes down the outcome."""

import contextlib
import os
import pickle
import socket
import sys
import time
import traceback
from typing import Any, BinaryIO

import cloudpickle

from hcomm._communicator import Communicator
from hcomm._init.api import comm_init_root_info, get_root_info
from hcomm._spawn.calls import load_call
from hcomm._spawn.messages import Failure, Task
from hcomm_proto.errors import InvalidArgumentError, PeerLostError

_ROOT_INFO_BYTES_MAX = 1 << 16

# Whether this process is importing the modules that its function needs.
is_loading = False


def main(task: Task, rank: int, root_sockets: tuple[socket.socket, socket.socket]) -> None:
    """Returns if the function does. Otherwise it ends the process at once, whatever threads the function has left."""
    pid, outcome = os.getpid(), _take_files(task, rank)
    try:
        with contextlib.ExitStack() as joined:
            try:
                comm = joined.enter_context(_join(task, rank, root_sockets))
                function, args = _load(task.pickled_call)
                result = function(comm, *args)
                joined.close()  # Queued calls may still be writing the result.
                if os.getpid() == pid:
                    _write_result(outcome, result)
            except BaseException as error:
                if os.getpid() == pid:
                    _write_failure(outcome, error)  # Before the abort, which makes the other ranks fail.
                raise
    except BaseException:
        if os.getpid() != pid:  # A child that the function forked ends as it would in a script.
            raise
        os._exit(1)


def _take_files(task: Task, rank: int) -> int:
    """Closes the other ranks' descriptors, and gives that of this rank's outcome."""
    own = task.files[rank]
    os.dup2(own.stdout, sys.stdout.fileno())
    os.dup2(own.stderr, sys.stderr.fileno())
    for descriptor in {descriptor for files in task.files for descriptor in files} - {own.outcome}:
        os.close(descriptor)
    os.set_inheritable(own.outcome, False)
    return own.outcome


def _join(task: Task, rank: int, root_sockets: tuple[socket.socket, socket.socket]) -> Communicator:
    """Rank 0 opens the rendezvous, and sends one packet of root info for each other rank to take."""
    sending, receiving = root_sockets
    with sending, receiving:
        if rank == 0:
            root_info = str(get_root_info(task.config))
            for _ in task.files[1:]:
                sending.send(root_info.encode())
        else:
            root_info = receiving.recv(_ROOT_INFO_BYTES_MAX).decode()
    return comm_init_root_info(len(task.files), root_info, rank, task.config)


def _load(pickled_call: bytes) -> Any:
    global is_loading
    is_loading = True
    try:
        return load_call(pickled_call)
    finally:
        is_loading = False


def _emptied(outcome: int) -> BinaryIO:
    os.ftruncate(outcome, 0)
    os.lseek(outcome, 0, os.SEEK_SET)
    return open(outcome, "wb", closefd=False)


def _write_result(outcome: int, result: object) -> None:
    with _emptied(outcome) as file:
        pickle.dump(None, file)
        try:
            cloudpickle.dump(result, file)
        except Exception as error:
            raise InvalidArgumentError(
                f"the function's result cannot be pickled ({error}); return plain data, such as arrays"
            ) from error


def _write_failure(outcome: int, error: BaseException) -> None:
    raised_s, pickled = time.monotonic(), b""
    with contextlib.suppress(Exception):
        pickled = cloudpickle.dumps(error)
    summary = "".join(traceback.format_exception_only(error)).strip()
    # Without the frame of `main`, the traceback starts in the function.
    lines = traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
    with _emptied(outcome) as file:
        pickle.dump(Failure(_follows_a_loss(error), raised_s, summary, "".join(lines).rstrip(), pickled), file)


def _follows_a_loss(error: BaseException) -> bool:
    """Whether a PeerLostError is the error, is in its group, or was being handled when it was raised."""
    seen, pending = set(), [error]
    while pending:
        if isinstance(each := pending.pop(), PeerLostError):
            return True
        seen.add(id(each))
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        linked = (each.__cause__, each.__context__, *members)
        pending += [other for other in linked if other is not None and id(other) not in seen]
    return False
