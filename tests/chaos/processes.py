"""Starts ranks and daemons by forking, since starting Python would cost more than all the rest of a fault.

The parent has imported hcomm, but must never use it: gRPC does not survive a fork.
"""

import contextlib
import ctypes
import faulthandler
import gc
import os
import signal
import socket
import traceback
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.hosts import Host

DUMP_STACKS = signal.SIGUSR2
_PR_SET_PDEATHSIG = 1


def end_with_parent(signal_number: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal_number)


class Child:
    """Runs `main` on `host`. Its stdin and stdout are the far end of `connection`, and its stderr is `log`."""

    def __init__(self, main: Callable[[], None], host: Host, environment: dict[str, str], log: int) -> None:
        self.connection, theirs = socket.socketpair()
        with theirs:
            self.pid = os.fork()
            if not self.pid:
                try:
                    _leave_parent(host, environment, [theirs.fileno(), theirs.fileno(), log])
                    main()
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
        self.process = psutil.Process(self.pid)

    def signal(self, number: int) -> None:
        os.kill(self.pid, number)

    def wants_core(self) -> bool:
        """Whether any of its threads is running, or waiting to."""
        for path in Path(f"/proc/{self.pid}/task").glob("*/stat"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if path.read_text().rpartition(")")[2].split()[0] == "R":
                    return True
        return False

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        os.waitpid(self.pid, 0)


def _leave_parent(host: Host, environment: dict[str, str], standard_descriptors: list[int]) -> None:
    gc.freeze()  # The parent's objects must not close their descriptors, whose numbers get reused here.
    end_with_parent(signal.SIGKILL)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.setpriority(os.PRIO_PROCESS, 0, 0)
    for number, descriptor in enumerate(standard_descriptors):
        os.dup2(descriptor, number)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    faulthandler.enable()
    faulthandler.register(DUMP_STACKS)
    host.enter()
    for name in [name for name in os.environ if name.startswith(("HCOMM_", "HCCL_"))]:
        del os.environ[name]
    os.environ.update(environment)
