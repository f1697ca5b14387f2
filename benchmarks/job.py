"""Starts the ranks of one contender, and calls functions in them.

Between calls the ranks sleep on a socket, so the jobs of all contenders can stay up and take short turns.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import click

from benchmarks.contenders import Contender
from benchmarks.hosts import Host
from hcomm.cli.launcher import HCOMM_COMMAND

CHECKOUT = Path(__file__).parent.parent
MPIRUN = Path(sys.executable).with_name("mpirun")
START_TIMEOUT_S = 180
CALL_TIMEOUT_S = 600
EXIT_TIMEOUT_S = 20

Result = TypeVar("Result")


class Job:
    def __init__(self, contender: Contender, connections: list[Connection], deaths: int) -> None:
        self._deaths_left = deaths
        self.contender = contender
        self._connections = connections

    def call(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        """Call `function(contender, *args)` on every rank at once."""
        results = []
        waiting = list(self._connections)
        try:
            for connection in waiting:
                connection.send((function, (self.contender, *args)))
            while waiting:
                ready = wait(waiting, CALL_TIMEOUT_S)
                if not ready:
                    raise click.ClickException(f"{self.contender.name} gave no answer in {CALL_TIMEOUT_S} s")
                waiting.remove(ready[0])
                try:
                    results.append(ready[0].recv())
                except EOFError:
                    if not self._deaths_left:
                        raise
                    self._deaths_left -= 1
        except (EOFError, ConnectionError) as error:
            raise click.ClickException(f"a rank of {self.contender.name} failed: see its output") from error
        return results


@contextlib.contextmanager
def started(contender: Contender, size: int, placed: Sequence[Host] = (), deaths: int = 0) -> Iterator[Job]:
    """Ranks that have imported hcomm and joined nothing yet. `placed` gives the host of each, if not this one."""
    with tempfile.TemporaryDirectory(prefix="hcomm-bench-") as directory, socket.socket(socket.AF_UNIX) as listener:
        directory_fd = os.open(directory, os.O_PATH)
        address = f"/proc/{os.getpid()}/fd/{directory_fd}/driver"  # Short, however long TMPDIR is.
        listener.bind(address)
        listener.listen(size)
        listener.settimeout(0.2)
        environment = _environment(contender, directory)
        starts = [(_launch_command(contender, size, deaths), environment)]
        if placed:
            environment |= placed[0].job_variables(size)
            starts = [
                ([*host.prefix, sys.executable], environment | {"HCOMM_RANK": str(rank)})
                for rank, host in enumerate(placed)
            ]
        launchers = [
            subprocess.Popen(
                [*command, "-m", "benchmarks.rank", address],
                cwd=CHECKOUT,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
            )
            for command, variables in starts
        ]
        connections: list[Connection] = []
        try:
            deadline = time.monotonic() + START_TIMEOUT_S
            while len(connections) < size:
                if any(launcher.poll() is not None for launcher in launchers) or time.monotonic() > deadline:
                    raise click.ClickException(f"the ranks of {contender.name} did not start")
                with contextlib.suppress(TimeoutError):
                    connections.append(Connection(listener.accept()[0].detach()))
            yield Job(contender, connections, deaths)
            for connection in connections:
                connection.close()
            for launcher in launchers:
                launcher.wait(EXIT_TIMEOUT_S)
        finally:
            for launcher in launchers:
                launcher.terminate()
                launcher.wait()
            os.close(directory_fd)


def _launch_command(contender: Contender, size: int, deaths: int) -> list[str]:
    if contender.library != "mpi":
        return [
            *HCOMM_COMMAND,
            "run",
            "-n",
            str(size),
            f"--max-failures={deaths}",
            *(["--daemons"] if contender.daemons else []),
        ]
    command = [str(MPIRUN), "-n", str(size), "--allow-run-as-root", "--oversubscribe"]
    command += ["--mca", "btl_tcp_if_include", "lo"]
    command += ["--mca", "pml", "ob1", "--mca", "btl", "self,sm" if contender.link == "shm" else "self,tcp"]
    if size > len(os.sched_getaffinity(0)):
        # Otherwise a waiting rank spins away the time slice of the rank that it waits for.
        command += ["--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
    return [*command, sys.executable, "-m", "mpi4py"]


def _environment(contender: Contender, directory: str) -> dict[str, str]:
    return {
        **{name: value for name, value in os.environ.items() if name != "HCOMM_DAEMON"},
        "OMP_NUM_THREADS": "1",
        "HCOMM_LINK": contender.link,
        "GLOO_SOCKET_IFNAME": "lo",
        "GLOO_STORE_FILE": os.path.join(directory, "store"),
    }
