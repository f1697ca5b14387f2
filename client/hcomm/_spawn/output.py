"""Shows what ranks print through `sys.stdout` and `sys.stderr`, which a notebook or a test may have replaced."""

import codecs
import io
import os
from typing import TextIO

_READ_BYTES = 1 << 20  # The most that a pipe can hold, so one read empties it.
_HELD_CHARS_MAX = 1 << 20


class Output:
    """One pipe of one rank. It is copied in whole lines, so that those of different ranks never mix."""

    def __init__(self, descriptor: int, rank: int, target: TextIO) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self._label = f"[{rank}] "
        self._target = target
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def copy(self) -> bool:
        """Shows the lines that have come, and says whether more may come."""
        try:
            data = os.read(self.descriptor, _READ_BYTES)
        except BlockingIOError:
            return True
        # A carriage return ends a line too, so that a progress bar moves.
        lines = io.StringIO(self._held + self._decoder.decode(data), newline="").readlines()
        self._held = lines.pop() if lines and not lines[-1].endswith(("\n", "\r")) else ""
        self._show(lines)
        if len(self._held) > _HELD_CHARS_MAX:
            self._end_line()
        return bool(data)

    def finish(self) -> None:
        """Shows what is left. It does not wait for the pipe's end, which a process that left the job may hold open."""
        self.copy()
        self._end_line()

    def _end_line(self) -> None:
        held, self._held = self._held, ""
        self._show([f"{held}\n"] if held else [])

    def _show(self, lines: list[str]) -> None:
        if lines:
            print("".join(self._label + line for line in lines), end="", file=self._target, flush=True)
