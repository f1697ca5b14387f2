"""Starts the processes of a job on this machine, watches them, and leaves none behind.

Each process leads a session of its own. So a terminal's Ctrl-C or Ctrl-Z reaches it once, through the launcher, and
one signal to its group reaches its children too.
"""

import contextlib
import math
import os
import queue
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import click

from hcomm.cli import sweeper
from hcomm.cli.relay import STDERR, STDOUT, Relay
from hcomm_proto import clock
from hcomm_proto.ipc import cores

RANKS_MAX = 1024
HCOMM_COMMAND = (sys.executable, "-P", "-m", "hcomm")
PASSED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)

DAEMON_START_S = 120.0
REPORT_GRACE_S = 2.0  # After a rank fails, for the others to raise hcomm's own error.
TERM_GRACE_S = 3.0  # From our SIGTERM to SIGKILL.
SIGNAL_GRACE_S = 30.0  # From a signal passed on to SIGKILL: time to write a checkpoint.
REPEATED_SIGNAL_S = 0.5  # Shells and timeout(1) may deliver one signal twice, to a process and to its group.


def launch(
    command: Sequence[str],
    size: int,
    *,
    daemons: bool = False,
    label_stdout: bool = True,
    failures_max: int = 0,
    stdin_rank: int | None = None,
    bind: bool = False,
) -> int:
    """Run `command` as each of `size` ranks, and return the job's exit code.

    Standard input goes to `stdin_rank`, or else to rank 0. With `bind`, each rank is pinned to its share of the CPUs.
    """
    try:
        with _reserved_address() as root, _Job(failures_max, _shares(size, bind)) as job:
            if not daemons or job.start_daemons(size):
                job.start_ranks(command, size, root, label_stdout, stdin_rank)
                job.supervise()
    except OSError as error:
        raise click.ClickException(f"cannot start {size} ranks of {command[0]!r}: {error}") from error
    return job.exit_code


@contextlib.contextmanager
def _reserved_address() -> Iterator[str]:
    """A loopback address that rank 0 can listen on, any number of times, and that no other job is given."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reservation.getsockname()[1]}"


class _Share(NamedTuple):
    """A rank's part of the machine, which is also its daemon's."""

    cpus: set[int] | None  # None if it is not pinned.
    thread_count: int


def _shares(size: int, bind: bool) -> list[_Share]:
    thread_count = cores.threads_per_rank(size)
    if not bind:
        return [_Share(None, thread_count)] * size
    return [_Share(cpus, min(thread_count, len(cpus))) for cpus in cores.divide_cpus(os.sched_getaffinity(0), size)]


@dataclass(eq=False)
class _Process:
    name: str
    popen: subprocess.Popen[bytes]
    status: int | None = None  # Once it has ended: the exit code, or minus the signal.
    ready: bool = False
    lost_a_peer: bool = False

    @property
    def how_it_ended(self) -> str:
        assert self.status is not None
        if self.status < 0:
            return f"{self.name} was killed by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"{self.name} exited with code {self.status}"

    def note_lost_peer(self, stderr: bytes) -> bytes:
        self.lost_a_peer |= b"PeerLostError" in stderr
        return stderr


class _Job:
    """The processes of one job. Leaving the `with` block stops them all, and sets `exit_code`.

    Threads and signal handlers only post events. The main thread acts on them, in `_wait`.
    """

    def __init__(self, failures_max: int, shares: Sequence[_Share]) -> None:
        self.exit_code = 0
        self._shares = shares
        self._failures_max = failures_max
        self._ranks: list[_Process] = []
        self._daemons: list[_Process] = []
        self._watchers: list[threading.Thread] = []
        self._failures: list[_Process] = []  # In order of exit, without those that the launcher stopped.
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stopping = False
        self._signal: int | None = None
        self._signal_time = 0.0
        self._kill_now = False

    def __enter__(self) -> Self:
        self._directory = tempfile.mkdtemp(prefix="hcomm-")
        sweep_fd, self._groups_fd = os.pipe()
        self._sweeper = subprocess.Popen(
            [sys.executable, "-I", "-S", sweeper.__file__, self._directory], stdin=sweep_fd, start_new_session=True
        )
        os.close(sweep_fd)
        self._relay = Relay(on_error=self._wake)
        messages_fd, self._messages_fd = os.pipe()
        os.set_blocking(self._messages_fd, False)
        self._relay.add(os.fdopen(messages_fd, "rb"), STDERR, "hcomm: ")
        self._old_handlers = {
            number: signal.signal(number, lambda number, _: self._events.put(lambda: self._on_signal(number)))
            for number in (*PASSED_SIGNALS, signal.SIGTSTP)
            if signal.getsignal(number) is not signal.SIG_IGN  # As under nohup.
        }
        return self

    def __exit__(self, *_: object) -> None:
        self._stop(self._ranks)
        self._stop(self._daemons)
        os.close(self._groups_fd)
        self._sweeper.wait()
        for watcher in self._watchers:
            watcher.join()
        # Reaped only now, so that no group id could be reused while it might still be signalled.
        for process in self._ranks + self._daemons:
            process.popen.wait()
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler)
        self._relay.finish()
        os.close(self._messages_fd)
        self._conclude()

    def start_daemons(self, count: int) -> bool:
        """Start a daemon for each rank, and say whether they all came to serve."""
        for rank in range(count):
            self._start_daemon(rank)

        def all_ready() -> bool:
            return all(daemon.ready for daemon in self._daemons)

        self._wait(lambda: all_ready() or self._must_stop(), DAEMON_START_S)
        if not all_ready() and not self._must_stop():
            late = ", ".join(daemon.name for daemon in self._daemons if not daemon.ready)
            raise TimeoutError(f"not ready after {DAEMON_START_S:g} s: {late}")
        return not self._must_stop()

    def start_ranks(
        self, command: Sequence[str], size: int, root: str, label_stdout: bool, stdin_rank: int | None
    ) -> None:
        has_token = any(os.environ.get(name, "").strip() for name in ("HCOMM_TOKEN", "HCOMM_TOKEN_FILE"))
        token = {} if has_token else {"HCOMM_TOKEN": secrets.token_hex(32)}
        for rank in range(size):
            variables = {"HCOMM_RANK": str(rank), "HCOMM_SIZE": str(size), "HCOMM_ROOT": root, **token}
            if self._daemons:
                variables["HCOMM_DAEMON"] = f"unix:{self._socket_path(rank)}"
            reads_stdin = rank == (stdin_rank or 0)
            prompts = reads_stdin and (stdin_rank is not None or os.isatty(0))
            process = self._spawn(f"rank {rank}", command, variables, self._shares[rank], reads_stdin=reads_stdin)
            self._ranks.append(process)
            assert process.popen.stdout and process.popen.stderr
            self._relay.add(process.popen.stdout, STDOUT, f"[{rank}] " if label_stdout else "", prompts=prompts)
            self._relay.add(process.popen.stderr, STDERR, f"[{rank}] ", process.note_lost_peer, prompts=prompts)

    def supervise(self) -> None:
        """Wait until the ranks have ended or, after a failure or a signal, until their grace period is over."""
        self._wait(lambda: not _running(self._ranks) or self._must_stop())
        if self._has_failed() and not self._signal:
            self._wait(lambda: not _running(self._ranks) or bool(self._signal), REPORT_GRACE_S)
        if self._signal:
            self._wait(lambda: not _running(self._ranks) or self._kill_now, SIGNAL_GRACE_S)
            self._send(_running(self._ranks), signal.SIGKILL)
            self._wait(lambda: not _running(self._ranks))
        elif self._has_failed() and (rest := _running(self._ranks)):
            self._print(f"stopping {', '.join(process.name for process in rest)}")

    def _socket_path(self, rank: int) -> str:
        return os.path.join(self._directory, f"{rank}.sock")

    def _start_daemon(self, rank: int) -> None:
        command = [*HCOMM_COMMAND, "daemon", "--socket", self._socket_path(rank)]
        process = self._spawn(f"daemon {rank}", command, {}, self._shares[rank])
        self._daemons.append(process)

        def take_ready_line(stdout: bytes) -> bytes:
            lines = stdout.splitlines(keepends=True)
            others = [line for line in lines if not line.startswith(b"hcomm daemon ready")]
            if others != lines:
                process.ready = True
                self._wake()
            return b"".join(others)

        assert process.popen.stdout and process.popen.stderr
        self._relay.add(process.popen.stdout, STDERR, f"[{process.name}] ", take_ready_line)
        self._relay.add(process.popen.stderr, STDERR, f"[{process.name}] ")

    def _spawn(
        self,
        name: str,
        command: Sequence[str],
        variables: Mapping[str, str],
        share: _Share,
        *,
        reads_stdin: bool = False,
    ) -> _Process:
        def prepare_child() -> None:
            # The child tells the sweeper itself, so it is known however early the launcher dies.
            os.write(self._groups_fd, b"%d\n" % os.getpid())
            if share.cpus:
                os.sched_setaffinity(0, share.cpus)

        # OpenBLAS, MKL and BLIS follow this too, unless the user has set a variable of their own.
        threads = os.environ.get("OMP_NUM_THREADS") or str(share.thread_count)
        popen = subprocess.Popen(
            command,
            env={**os.environ, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": threads, **variables},
            stdin=None if reads_stdin else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=prepare_child,
        )
        process = _Process(name, popen)
        watcher = threading.Thread(target=self._watch, args=(process,), daemon=True)
        watcher.start()
        self._watchers.append(watcher)
        return process

    def _watch(self, process: _Process) -> None:
        result = os.waitid(os.P_PID, process.popen.pid, os.WEXITED | os.WNOWAIT)
        assert result is not None
        status = result.si_status if result.si_code == os.CLD_EXITED else -result.si_status
        self._events.put(lambda: self._note_exit(process, status))

    def _note_exit(self, process: _Process, status: int) -> None:
        process.status = status
        is_rank = process in self._ranks
        if self._stopping or (is_rank and status == 0):
            return
        if not self._signal:
            self._print(process.how_it_ended)
        # Once ranks run, a daemon's death is theirs to report or to survive.
        if is_rank or not self._ranks:
            self._failures.append(process)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGTSTP:
            self._pause()
        else:
            self._pass_on(number)

    def _pause(self) -> None:
        """Stop the job and then the launcher, as Ctrl-Z asks. It returns when the launcher is continued."""
        # The kernel would discard SIGTSTP, since a group whose parent is in another session counts as orphaned.
        self._send(self._ranks + self._daemons, signal.SIGSTOP)
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, handler)
        self._send(self._daemons + self._ranks, signal.SIGCONT)

    def _pass_on(self, number: int) -> None:
        """Forward the first signal to the ranks. A later one asks for them to be killed at once."""
        if self._signal is None:
            self._signal, self._signal_time = number, time.monotonic()
            self._send(self._ranks, number)
        elif time.monotonic() - self._signal_time > REPEATED_SIGNAL_S:
            self._kill_now = True

    def _stop(self, processes: Sequence[_Process]) -> None:
        """Ask `processes` to end. The sweeper kills what remains of them and of their children."""
        self._stopping = True
        self._send(processes, signal.SIGTERM)
        self._wait(lambda: not _running(processes) or self._kill_now, TERM_GRACE_S)

    def _conclude(self) -> None:
        """Set the exit code, from the process that failed first of its own accord."""
        # A failing rank tells its peers before it exits, and they may well exit sooner.
        culprit = min(self._failures, key=lambda process: process.lost_a_peer, default=None)
        verdict = None
        is_survived = not self._has_failed() and any(rank.status == 0 for rank in self._ranks)
        if culprit is not None and culprit.status is not None and not is_survived:
            self.exit_code = 128 - culprit.status if culprit.status < 0 else culprit.status or 1
            if len(self._failures) > 1 and not self._signal:
                verdict = f"first failure: {culprit.how_it_ended}"
        elif self._signal and not self._ranks:
            self.exit_code = 128 + self._signal
        elif isinstance(self._relay.error, BrokenPipeError):
            self.exit_code = 128 + signal.SIGPIPE
        elif self._relay.error:
            self.exit_code, verdict = 1, f"cannot write the job's output: {self._relay.error}"
        if verdict:
            with contextlib.suppress(OSError):
                os.write(STDERR, f"hcomm: {verdict}\n".encode())

    def _has_failed(self) -> bool:
        return len(self._failures) > (self._failures_max if self._ranks else 0)

    def _must_stop(self) -> bool:
        return bool(self._has_failed() or self._signal or self._relay.error)

    def _wait(self, until: Callable[[], bool], timeout_s: float = math.inf) -> None:
        """Handle events until `until()` holds, or `timeout_s` of running time is over."""
        deadline_s = clock.running_s() + timeout_s
        while not until() and (left_s := deadline_s - clock.running_s()) > 0:
            # Waking at each tick keeps the clock going, and runs the handler of a signal that another thread got.
            with contextlib.suppress(queue.Empty):
                self._events.get(timeout=min(left_s, clock.TICK_S))()

    def _wake(self) -> None:
        self._events.put(lambda: None)

    def _print(self, message: str) -> None:
        """Print through the relay, so that a full stderr cannot keep the launcher from its job."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._messages_fd, f"{message}\n".encode())

    @staticmethod
    def _send(processes: Sequence[_Process], number: int) -> None:
        for process in processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.popen.pid, number)


def _running(processes: Sequence[_Process]) -> list[_Process]:
    return [process for process in processes if process.status is None]
