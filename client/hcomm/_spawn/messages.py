"""What passes between the caller of `spawn` and its processes.

The task, and each rank's outcome, is a file in memory, so no writer waits for a reader. An outcome is two pickles: a
`Failure` and nothing more, or None and then the result.
"""

import struct
from typing import NamedTuple

from hcomm_proto.config.settings import Config

# From the supervisor, as a rank ends: the rank, and its exit code or minus its signal.
EXIT = struct.Struct("ii")


class RankFiles(NamedTuple):
    """The descriptors that one rank writes to."""

    stdout: int
    stderr: int
    outcome: int


class Task(NamedTuple):
    """What the supervisor is to run."""

    # The function and its arguments. Only ranks unpickle them, since that may start threads, which a fork would lose.
    pickled_call: bytes
    config: Config | None
    files: list[RankFiles]
    argv: list[str]
    # The entries of `linecache` that have no file, such as a notebook's cells, so that tracebacks show their lines.
    sources: dict[str, tuple[int, float | None, list[str], str]]


class Failure(NamedTuple):
    """An exception that ended a rank."""

    # Whether it follows from the loss of another rank.
    is_consequence: bool
    monotonic_s: float
    summary: str
    traceback: str
    # Empty if the exception cannot be pickled.
    pickled_error: bytes
