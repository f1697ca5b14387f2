"""Merges the output of many processes into ours, line by line, each line under its writer's label."""

import os
import select
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

STDOUT, STDERR = 1, 2
# An unfinished line is held back so that lines never mix, but a prompt or a progress bar must still appear.
HOLD_S = 1.0
PROMPT_HOLD_S = 0.02  # For a process that someone types to. It is enough for the pieces of one `print`.
HOLD_BYTES = 1 << 20
READ_BYTES = 1 << 20  # The most that a pipe can hold, so one read empties it.


@dataclass(eq=False)
class _Source:
    pipe: IO[bytes]
    target_fd: int
    label: bytes
    inspect: Callable[[bytes], bytes]
    hold_s: float


class Relay:
    """Copies pipes on threads of its own, so that a reader who stalls holds up the writers and nothing else."""

    def __init__(self, on_error: Callable[[], None]) -> None:
        self.error: OSError | None = None  # The first write that failed.
        self._on_error = on_error
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._finish_fd = os.eventfd(0)
        self._unfinished: dict[int, _Source] = {}  # Whose line the cursor is in, by file.
        self._file_of = {STDOUT: STDOUT, STDERR: STDOUT if os.path.sameopenfile(STDOUT, STDERR) else STDERR}

    def add(
        self,
        pipe: IO[bytes],
        target_fd: int,
        label: str,
        inspect: Callable[[bytes], bytes] = bytes,
        *,
        prompts: bool = False,
    ) -> None:
        """Copy `pipe` until it ends. `inspect` sees each run of lines first, and returns what to write of it.

        If the writer `prompts` for input, its unfinished lines are shown without a wait that a person would notice.
        """
        source = _Source(pipe, target_fd, label.encode(), inspect, PROMPT_HOLD_S if prompts else HOLD_S)
        thread = threading.Thread(target=self._copy, args=(source,), daemon=True)
        thread.start()
        self._threads.append(thread)

    def finish(self) -> None:
        """Write what the pipes hold now. Their ends are not awaited: a process that left the job may hold one open."""
        os.eventfd_write(self._finish_fd, 1)
        for thread in self._threads:
            thread.join()
        os.close(self._finish_fd)

    def _copy(self, source: _Source) -> None:
        pipe_fd = source.pipe.fileno()
        poller = select.poll()
        poller.register(pipe_fd, select.POLLIN)
        poller.register(self._finish_fd, select.POLLIN)
        held, due, ended = b"", 0.0, False
        while not ended:
            ready = dict(poller.poll(max(0.0, due - time.monotonic()) * 1000 if held else None))
            data = os.read(pipe_fd, READ_BYTES) if pipe_fd in ready else b""
            ended = self._finish_fd in ready or (pipe_fd in ready and not data)
            lines, newline, rest = (held + data).rpartition(b"\n")
            self._write(source, lines + newline)
            if newline or not held:
                due = time.monotonic() + source.hold_s
            held = rest
            if ended or len(held) >= HOLD_BYTES or time.monotonic() >= due:
                self._write(source, held)
                held = b""
        with self._lock:
            if self._unfinished.get(self._file_of[source.target_fd]) is source:
                del self._unfinished[self._file_of[source.target_fd]]
                self._write_all(source.target_fd, b"\n")
        source.pipe.close()

    def _write(self, source: _Source, text: bytes) -> None:
        text = source.inspect(text)
        if not text:
            return
        labelled = text[:-1].replace(b"\n", b"\n" + source.label) + text[-1:]
        file = self._file_of[source.target_fd]
        with self._lock:
            previous = self._unfinished.pop(file, None)
            if previous is not source:
                labelled = (b"\n" if previous else b"") + source.label + labelled
            if not text.endswith(b"\n"):
                self._unfinished[file] = source
            self._write_all(source.target_fd, labelled)

    def _write_all(self, fd: int, data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[os.write(fd, rest) :]
        except OSError as error:
            if self.error is None:
                self.error = error
                self._on_error()
