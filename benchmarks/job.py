"""Starts the ranks of one contender, and calls functions in them.

Between calls the ranks sleep on a socket, so the jobs of all contenders can stay up and take short turns.
"""

import contextlib
import copy
import itertools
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
import psutil

from benchmarks import certificates, mpi
from benchmarks.contenders import Contender
from benchmarks.hosts import Host
from hcomm.cli.launcher import HCOMM_COMMAND

CHECKOUT = Path(__file__).parent.parent
START_TIMEOUT_S = 180
CALL_TIMEOUT_S = 600
EXIT_TIMEOUT_S = 20

Result = TypeVar("Result")

# Several jobs may share hosts.
_root_ports = itertools.count(7700)


class Job:
    def __init__(
        self, contender: Contender, connections: list[Connection], deaths: int, launcher_pids: list[int]
    ) -> None:
        self._deaths_left = deaths
        self.contender = contender
        self._connections = connections
        self._launcher_pids = launcher_pids

    def playing(self, contender: Contender) -> "Job":
        """The same ranks as a contender that differs only in its settings, and gets a communicator of its own."""
        other = copy.copy(self)
        other.contender = contender
        return other

    def pids(self) -> list[int]:
        """Of its launchers, ranks and daemons."""
        launchers = map(psutil.Process, self._launcher_pids)
        return [process.pid for launcher in launchers for process in (launcher, *launcher.children(recursive=True))]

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
        if placed and contender.library == "mpi":
            starts = [(mpi.launch_command_across(contender, placed, Path(directory)), environment)]
        elif placed:
            environment |= placed[0].job_variables(size, next(_root_ports))
            starts = [
                ([*host.prefix, sys.executable], environment | {"HCOMM_RANK": str(rank)})
                for rank, host in enumerate(placed)
            ]
        launchers = [
            subprocess.Popen(
                [*command, "-m", "benchmarks.rank", address],
                cwd=contender.checkout or CHECKOUT,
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
            yield Job(contender, connections, deaths, [launcher.pid for launcher in launchers])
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
    if contender.library == "mpi":
        return mpi.launch_command(contender, size)
    daemons = ["--daemons"] if contender.daemons else []
    return [*HCOMM_COMMAND, "run", "-n", str(size), f"--max-failures={deaths}", *daemons]


def _environment(contender: Contender, directory: str) -> dict[str, str]:
    roots = [os.path.join(contender.checkout, root) for root in ("proto", "", "client")]
    return {
        **{name: value for name, value in os.environ.items() if name != "HCOMM_DAEMON"},
        "OMP_NUM_THREADS": "1",
        # A run starts about a hundred processes, and each would otherwise compile hcomm's sources again.
        "PYTHONDONTWRITEBYTECODE": "",
        "HCOMM_LINK": contender.link,
        "GLOO_SOCKET_IFNAME": "lo",
        "GLOO_STORE_FILE": os.path.join(directory, "store"),
        **({"HCOMM_TLS": str(certificates.make(Path(directory, "tls")))} if contender.tls else {}),
        **({"PYTHONPATH": os.pathsep.join(roots)} if contender.checkout else {}),
        **(mpi.variables(contender) if contender.library == "mpi" else {}),
    }
