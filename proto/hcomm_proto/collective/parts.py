"""Parts and transfers: the data of a call, as the engine sees it.

A part is one input or output of a call, such as the block that is for one rank. It is addressed as a run of bytes in
index order, whatever the strides of its array.
"""

import copy
import math
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol, Self, TypeAlias

import numpy as np

from hcomm_proto.dtypes import BYTE, Array
from hcomm_proto.limits import NOTIFY_MAX


class IndirectPart(Protocol):
    """A part that is not contiguous in this process, so must be copied piece by piece. `into` and `data` are bytes."""

    def read(self, offset_bytes: int, into: Array) -> None: ...

    def write(self, offset_bytes: int, data: Array) -> None: ...


# One input or output of a call. If it is an array, that is contiguous and has one dimension.
Part: TypeAlias = Array | IndirectPart


def read_part(part: Part, offset_bytes: int, into: Array) -> None:
    """Fills the byte array `into` from `part`, starting at `offset_bytes`."""
    if isinstance(part, np.ndarray):
        into[:] = part.view(BYTE)[offset_bytes : offset_bytes + len(into)]
    else:
        part.read(offset_bytes, into)


def write_part(part: Part, offset_bytes: int, data: Array) -> None:
    """Copies the byte array `data` into `part`, starting at `offset_bytes`."""
    if isinstance(part, np.ndarray):
        part.view(BYTE)[offset_bytes : offset_bytes + len(data)] = data
    else:
        part.write(offset_bytes, data)


class StridedPart:
    """An `IndirectPart` for an array with any strides: its elements in C order, from `start_bytes` on."""

    def __init__(self, array: Array, start_bytes: int = 0) -> None:
        # Copy by words: a segment's size is a power of two, so it can split a 12-byte element, but never a word.
        self._word = np.dtype(f"u{math.gcd(array.itemsize, 8)}")
        self._words = array[..., np.newaxis].view(self._word)
        self.start_bytes = start_bytes
        self.array = array

    def starting_at(self, start_bytes: int) -> Self:
        """The same array's elements from `start_bytes` on."""
        part = copy.copy(self)
        part.start_bytes = start_bytes
        return part

    def read(self, offset_bytes: int, into: Array) -> None:
        for box, run in self._pairs(offset_bytes, into):
            run[...] = box

    def write(self, offset_bytes: int, data: Array) -> None:
        for box, run in self._pairs(offset_bytes, data):
            box[...] = run

    def _pairs(self, offset_bytes: int, flat: Array) -> Iterator[tuple[Array, Array]]:
        """Pairs each slice of the array with the piece of `flat` that corresponds to it, in the same shape."""
        words = flat.view(self._word)
        start = (self.start_bytes + offset_bytes) // self._word.itemsize
        for box in _boxes(self._words, start, start + len(words)):
            yield box, words[: box.size].reshape(box.shape)
            words = words[box.size :]


def _boxes(array: Array, start: int, stop: int) -> Iterator[Array]:
    """The fewest plain slices of `array` that cover flat indices [start, stop), in order."""
    if start == stop:
        return
    if array.ndim == 1:
        yield array[start:stop]
        return
    row_size = array.size // len(array)
    (first, head), (last, tail) = divmod(start, row_size), divmod(stop, row_size)
    if first == last:
        yield from _boxes(array[first], head, tail)
        return
    if head:
        yield from _boxes(array[first], head, row_size)
        first += 1
    if first < last:
        yield array[first:last]
    if tail:
        yield from _boxes(array[last], 0, tail)


class Purpose(IntEnum):
    """What a transfer is for, as in v1/daemon.proto. A send matches only a receive of the same purpose."""

    MESSAGE = 0
    NOTIFY = 1
    REQUEST = 2
    ACCESS = 3


@dataclass(eq=False, slots=True)
class Transfer:
    """One send or receive. If `part` is an array, it is of bytes. On success, `outcome` is the peer's rank."""

    sending: bool
    peer: int | None
    tag: int
    dtype: str
    size_bytes: int
    part: Part
    timeout_s: float | None
    purpose: Purpose = Purpose.MESSAGE
    outcome: Future[int] = field(default_factory=Future)

    def __str__(self) -> str:
        peer = "any rank" if self.peer is None else f"rank {self.peer}"
        if self.purpose is Purpose.NOTIFY:
            return f"notify {self.tag & NOTIFY_MAX} {'to' if self.sending else 'from'} {peer}"
        if self.purpose:
            return f"a one-sided access with {peer}"
        call = f"send to {peer}" if self.sending else f"recv from {peer}"
        return f"{call} ({self.size_bytes} bytes of {self.dtype}, tag={self.tag})"
