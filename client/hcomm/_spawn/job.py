"""The caller's side of the processes of one `spawn`."""

import contextlib
import linecache
import math
import os
import pickle
import selectors
import signal
import socket
import subprocess
import sys
import time
from typing import BinaryIO, NamedTuple

from hcomm._spawn import environment
from hcomm._spawn.messages import EXIT, RankFiles, Task
from hcomm._spawn.output import Output
from hcomm_proto.config.settings import Config
from hcomm_proto.errors import HcommError
from hcomm_proto.ipc import forks
from hcomm_proto.ipc.regions import new_memfd

_REPORT_GRACE_S = 2.0  # After a rank fails, for the others to report errors of their own, and to clean up.
_REAPING_S = 5.0
# Waking now and then runs the handler of a signal that the kernel gave to another thread.
_WAKE_S = 0.2
_SUPERVISOR = "import sys; sys.path[:] = sys.argv[2:]; from hcomm._spawn.supervisor import main; main(int(sys.argv[1]))"


class Exit(NamedTuple):
    """How and when a rank's process ended."""

    status: int  # The exit code, or minus the signal.
    monotonic_s: float


class Job:
    """Ranks under a supervisor. Closing the `ExitStack` that it was given frees its descriptors."""

    def __init__(self, n_ranks: int, held: contextlib.ExitStack) -> None:
        self.outcomes = [held.enter_context(_memory_file()) for _ in range(n_ranks)]
        self.exits: dict[int, Exit] = {}  # Without the ranks that had to be killed.
        self._held = held
        self._outputs: list[Output] = []

    def run(self, pickled_call: bytes, config: Config | None) -> None:
        """Returns once all ranks have ended, or one has failed. However it ends, it leaves no process behind."""
        self._start(pickled_call, config)
        try:
            self._watch()
        finally:
            self._stop()

    def _start(self, pickled_call: bytes, config: Config | None) -> None:
        with contextlib.ExitStack() as passed:
            files = [
                RankFiles(self._pipe(rank, passed, "stdout"), self._pipe(rank, passed, "stderr"), outcome.fileno())
                for rank, outcome in enumerate(self.outcomes)
            ]
            sources = {name: each for name, each in linecache.cache.copy().items() if len(each) == 4 and not each[1]}
            task = passed.enter_context(_memory_file())
            pickle.dump(Task(pickled_call, config, files, sys.argv, sources), task)
            task.seek(0)
            # The supervisor ends the job when this closes, which the caller's death also brings about.
            ours, theirs = map(forks.parent_only, socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            self._connection = self._held.enter_context(ours)
            passed.enter_context(theirs)
            self._supervisor = subprocess.Popen(
                [sys.executable, "-c", _SUPERVISOR, str(theirs.fileno()), *map(str, sys.path)],
                env=environment.of_ranks(len(files)),
                stdin=task,
                stdout=files[0].stdout,
                stderr=files[0].stderr,
                pass_fds=[theirs.fileno(), *(descriptor for each in files for descriptor in each)],
                start_new_session=True,  # So Ctrl-C reaches only the caller, and one signal reaches the whole job.
            )

    def _pipe(self, rank: int, passed: contextlib.ExitStack, stream_name: str) -> int:
        reading, writing = os.pipe()
        self._held.callback(os.close, reading)
        passed.callback(os.close, writing)
        self._outputs.append(Output(reading, rank, getattr(sys, stream_name)))
        return writing

    def _watch(self) -> None:
        deadline_s = math.inf
        with selectors.PollSelector() as selector:
            selector.register(self._connection, selectors.EVENT_READ)
            for output in self._outputs:
                selector.register(output.descriptor, selectors.EVENT_READ, output)
            while len(self.exits) < len(self.outcomes) and time.monotonic() < deadline_s:
                for key, _ in selector.select(_WAKE_S):
                    if key.data is None:
                        if self.has_failed(self._receive_exit()):
                            deadline_s = min(deadline_s, time.monotonic() + _REPORT_GRACE_S)
                    elif not key.data.copy():
                        selector.unregister(key.fd)

    def has_failed(self, rank: int) -> bool:
        """Whether the rank's process has ended of itself, other than in good order after writing its result."""
        has_written = os.fstat(self.outcomes[rank].fileno()).st_size > 0
        return rank in self.exits and (self.exits[rank].status != 0 or not has_written)

    def _receive_exit(self) -> int:
        if not (packet := self._connection.recv(EXIT.size)):
            raise HcommError("the process that starts spawn's ranks was killed or has failed; see its output")
        rank, status = EXIT.unpack(packet)
        self.exits[rank] = Exit(status, time.monotonic())
        return int(rank)

    def _stop(self) -> None:
        try:
            # The supervisor kills and reaps the ranks, and then ends. A container may have no other process that reaps.
            self._connection.shutdown(socket.SHUT_WR)
            self._connection.settimeout(_REAPING_S)
            with contextlib.suppress(TimeoutError):
                while self._connection.recv(EXIT.size):
                    pass
        finally:
            # Before the supervisor is reaped, so that its group's id cannot have been reused.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._supervisor.pid, signal.SIGKILL)
            self._supervisor.wait()
        for output in self._outputs:
            output.finish()


def _memory_file() -> BinaryIO:
    return open(new_memfd("hcomm-spawn"), "r+b")
