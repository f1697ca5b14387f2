"""The processes of a test: scripts, workers and daemons."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import time
from typing import Any, NamedTuple

import psutil
import pytest

from harness.fork_server import PYTHON
from harness.ranks import TESTS

DEADLINE_S = 60

_serial_numbers = itertools.count()


def wait_until(condition, timeout_s=DEADLINE_S):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout_s} s"
        time.sleep(0.01)
    return result


def environment(variables=None):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HCOMM_", "HCCL_"))}
    search_path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return {**inherited, "PYTHONPATH": search_path, **(variables or {})}


class Process:
    """`python ARGS`, with its output kept in files.

    `prefix` is a command to run it under. It is forked from `server`, if it has one and would not behave differently.
    """

    def __init__(self, directory, args, *, env=None, prefix=(), pass_fds=(), server=None):
        self.name = f"{type(self).__name__.lower()}-{next(_serial_numbers)}"
        self.reusable = not env and not prefix
        self._paths = [directory / f"{self.name}.{suffix}" for suffix in ("out", "err")]
        self._reported_chars = 0
        self.server = server
        args, env = list(map(str, args)), environment(env)
        with open(os.devnull) as stdin, self._paths[0].open("wb") as stdout, self._paths[1].open("wb") as stderr:
            options = {"env": env, "stdin": stdin, "stdout": stdout, "stderr": stderr, "pass_fds": pass_fds}
            if server and not prefix and server.can_start(env):
                self._popen = server.start(args, **options)
            else:
                self._popen = subprocess.Popen([*prefix, *PYTHON, *args], **options)
        self.pid = self._popen.pid

    @property
    def alive(self):
        return self._popen.poll() is None

    @property
    def stdout(self):
        return self._paths[0].read_text(errors="replace")

    @property
    def stderr(self):
        return self._paths[1].read_text(errors="replace")

    @property
    def new_stderr(self):
        """What it has written during this test."""
        return self.stderr[self._reported_chars :]

    def forget_stderr(self):
        self._reported_chars = len(self.stderr)

    def signal(self, number):
        self.reusable = False
        self._popen.send_signal(number)

    def wait(self, timeout_s=DEADLINE_S):
        """Its exit code."""
        try:
            return self._popen.wait(timeout_s)
        except subprocess.TimeoutExpired:
            self.dump_stacks()
            pytest.fail(f"{self.name} did not exit in {timeout_s} s")

    def dump_stacks(self):
        """Ends it, with every thread's stack on its stderr."""
        self.signal(signal.SIGABRT)
        self.signal(signal.SIGCONT)
        self._popen.wait(DEADLINE_S)

    def usage(self):
        process = psutil.Process(self.pid)
        return {
            "descriptors": process.num_fds(),
            "threads": process.num_threads(),
            "memory_bytes": process.memory_info().rss,
        }

    def close(self):
        self._popen.kill()
        self._popen.wait()


class Daemon(Process):
    """`hcomm daemon FLAGS`."""

    def __init__(self, directory, flags, **options):
        super().__init__(directory, ["-m", "hcomm", "daemon", *flags], **options)

    @property
    def addresses(self):
        """Those that it announces, once it has."""
        wait_until(lambda: self.stdout.endswith("\n") or not self.alive)
        announcement, _, addresses = self.stdout.partition(" on ")
        assert announcement == "hcomm daemon ready", self.stderr
        return addresses.split()

    def address(self, hosting):
        return next(address for address in self.addresses if address.startswith("unix:") == (hosting == "unix"))


class Message(NamedTuple):
    kind: str  # told, returned, raised or died
    value: Any
    details: str


class WorkerDiedError(Exception):
    pass


class Worker(Process):
    """Runs module-level functions, one at a time."""

    def __init__(self, directory, **options):
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            args = ["-c", "import harness.ranks; harness.ranks.serve()", theirs.fileno()]
            super().__init__(directory, args, pass_fds=[theirs.fileno()], **options)
        self.busy = False

    def start(self, function, *args):
        assert not self.busy
        self._connection.send((function, args))
        self.busy = True

    def tell(self, value=None):
        self._connection.send(value)

    def receive(self, deadline):
        """Its next message, or None at the deadline."""
        # A forked child may hold the connection open, so its end is no sure sign of the worker's.
        while not self._connection.poll(0.1) and self.alive:
            if time.monotonic() > deadline:
                return None
        try:
            message = Message(*self._connection.recv()) if self._connection.poll() else None
        except (EOFError, ConnectionError):
            message = None
        if message is None:
            error = WorkerDiedError(f"{self.name} exited with code {self.wait()}")
            message = Message("died", error, str(error))
        self.busy = message.kind == "told"
        return message

    def close(self):
        super().close()
        self._connection.close()
