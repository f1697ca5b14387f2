"""The messages between an origin and a target."""

import struct
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from hcomm_proto.collective.parts import Part, Purpose, Transfer
from hcomm_proto.dtypes import BYTE, Array

_REQUEST = struct.Struct("<?QQQQ")
REQUEST_BYTES = _REQUEST.size
NOTHING = np.empty(0, BYTE)


class Request(NamedTuple):
    """An origin's request to read or write a range of a registered array."""

    writes: bool
    key: int
    offset_bytes: int
    size_bytes: int
    # Counts the origin's accesses. What the origin sends has twice this as its tag, and what the target sends one more.
    number: int

    def pack(self) -> Array:
        return np.frombuffer(_REQUEST.pack(*self), BYTE)


class Answer(IntEnum):
    """The target's reply to a request."""

    GRANTED = 0
    UNKNOWN = 1
    OUT_OF_BOUNDS = 2
    READ_ONLY = 3


def judge(request: Request, size_bytes: int, read_only: bool) -> Answer:
    """The answer to a request for an array that is registered."""
    if request.offset_bytes + request.size_bytes > size_bytes:
        return Answer.OUT_OF_BOUNDS
    return Answer.READ_ONLY if request.writes and read_only else Answer.GRANTED


def message(
    purpose: Purpose, sending: bool, peer: int | None, tag: int, part: Part, size_bytes: int, timeout_s: float | None
) -> Transfer:
    """A send or receive of raw bytes. Its `purpose` keeps it from matching users' own."""
    return Transfer(sending, peer, tag, "bytes", size_bytes, part, timeout_s, purpose)
