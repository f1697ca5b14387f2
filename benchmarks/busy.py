"""One busy process on each core, as data loaders and BLAS threads are in a real job."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

import click

LIFETIME_MAX_S = 600

# It looks for its parent about once a millisecond, so it ends even if the benchmark is killed.
_SPIN = """
import os, sys, time
parent, core, lifetime_s = map(int, sys.argv[1:])
os.sched_setaffinity(0, [core])
deadline_s = time.monotonic() + lifetime_s
print(flush=True)
while os.getppid() == parent and time.monotonic() < deadline_s:
    for _ in range(50_000):
        pass
"""


@contextlib.contextmanager
def on_every_core() -> Iterator[list[subprocess.Popen]]:
    with contextlib.ExitStack() as running:
        processes = []
        for core in sorted(os.sched_getaffinity(0)):
            command = [sys.executable, "-I", "-S", "-c", _SPIN, str(os.getpid()), str(core), str(LIFETIME_MAX_S)]
            processes.append(
                running.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True))
            )
            running.callback(processes[-1].kill)
        for process in processes:
            process.stdout.readline()
        yield processes
        if any(process.poll() is not None for process in processes):
            raise click.ClickException(f"a busy process ended early: a cell may take {LIFETIME_MAX_S} s at most")


def lead_own_session(_: object) -> None:
    """Give the calling rank as large a share of a core as a busy process has.

    Linux may share a core equally among sessions first, and only then among their processes. Each busy process has a
    session of its own, and so has each rank of hcomm and Gloo. Open MPI's ranks would have to split one share.
    """
    if os.getsid(0) != os.getpid():
        os.setpgid(0, os.getpgid(os.getppid()))  # The leader of a process group may not start a session.
        os.setsid()
