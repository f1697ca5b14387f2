"""The process that forks the ranks, tells the caller how each ends, and kills them all when the caller hangs up.

It leads the job's process group. It never uses gRPC, and has no thread until it has forked.
"""

import contextlib
import gc
import linecache
import os
import pickle
import signal
import socket
import sys
import threading

from hcomm._spawn import rank as ranks
from hcomm._spawn.messages import EXIT, Task


def main(caller_descriptor: int) -> None:
    """Runs the task that is on standard input. Only the ranks return from this."""
    task: Task = pickle.load(sys.stdin.buffer)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    sys.argv = task.argv
    linecache.cache.update(task.sources)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the caller ignores it, exit codes would be thrown away.
    caller = socket.socket(fileno=caller_descriptor)
    caller.setblocking(True)  # The caller may have set a default timeout.
    root_sockets = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    gc.freeze()  # Or each rank's collections would copy the pages of all that has been imported.
    running: dict[int, int] = {}
    for rank in range(len(task.files)):
        if not (pid := os.fork()):
            caller.close()
            ranks.main(task, rank, root_sockets)
            return
        running[pid] = rank
    try:
        _supervise(caller, running)
    finally:
        os.killpg(0, signal.SIGKILL)  # Also whatever the ranks have started.


def _supervise(caller: socket.socket, running: dict[int, int]) -> None:
    """`running` has the rank of each process id."""

    def reap() -> None:
        while running:
            pid, status = os.wait()
            with contextlib.suppress(OSError):
                caller.send(EXIT.pack(running.pop(pid), os.waitstatus_to_exitcode(status)))

    reaper = threading.Thread(target=reap)
    reaper.start()
    with contextlib.suppress(OSError):
        caller.recv(1)
    for pid in running.copy():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    reaper.join()
