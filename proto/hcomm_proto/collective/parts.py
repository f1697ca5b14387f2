"""Parts and transfers: the data of a call, as the engine sees it.

A part is one input or output of a call, such as the block that is for one rank. It is addressed as a run of bytes in
index order, whatever the strides of its array.
"""

import bisect
import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol, Self, TypeAlias

import numpy as np

from hcomm_proto.dtypes import BYTE, Array
from hcomm_proto.limits import NOTIFY_MAX

# What stands for the dtype in the message of an object. No array's dtype has this name.
OBJECT_DTYPE = "pickle"
# The outcome of a receive that was withdrawn, and of a `POLL` or `CANCEL` that found nothing.
NO_MATCH = -1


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


class GatheredPart:
    """An `IndirectPart` that can only be sent: the bytes of several contiguous arrays, one after another."""

    def __init__(self, buffers: Sequence[bytes | memoryview]) -> None:
        self.arrays = tuple(np.frombuffer(buffer, BYTE) for buffer in buffers)
        *self._offsets_bytes, self.size_bytes = itertools.accumulate(map(len, self.arrays), initial=0)

    def read(self, offset_bytes: int, into: Array) -> None:
        while len(into):
            index = bisect.bisect_right(self._offsets_bytes, offset_bytes) - 1
            run = self.arrays[index][offset_bytes - self._offsets_bytes[index] :][: len(into)]
            into[: len(run)] = run
            into, offset_bytes = into[len(run) :], offset_bytes + len(run)

    def write(self, offset_bytes: int, data: Array) -> None:
        raise TypeError("a gathered part cannot be written")


class Action(IntEnum):
    """What a receive does, as in v1/daemon.proto. Only `MOVE` has data, and every send is one."""

    MOVE = 0
    PROBE = 1  # Waits for a message, and leaves it where it is.
    POLL = 2  # The same without waiting.
    CANCEL = 3  # Withdraws another receive, unless that has been matched.


class Purpose(IntEnum):
    """What a transfer is for, as in v1/daemon.proto. A send matches only a receive of the same purpose."""

    MESSAGE = 0
    NOTIFY = 1
    REQUEST = 2
    ACCESS = 3


@dataclass(eq=False, slots=True)
class Transfer:
    """One send or receive. If `part` is an array, it is of bytes. On success, `outcome` is a rank or `NO_MATCH`.

    A receive whose `tag` is None takes any. By the time that it has succeeded, `tag` and `size_bytes` are the
    message's, and so is a probe's `dtype`. A receive of any size then has a new array as its `part`, unless that was
    indirect and the message is too large to be sent eagerly. If there is no memory for that array, the message is
    dropped, and `part` stays empty. `target` is the receive that a `CANCEL` withdraws.
    """

    sending: bool
    peer: int | None
    tag: int | None
    dtype: str
    size_bytes: int
    part: Part
    timeout_s: float | None
    purpose: Purpose = Purpose.MESSAGE
    action: Action = Action.MOVE
    is_any_size: bool = False
    target: "Transfer | None" = None
    outcome: Future[int] = field(default_factory=Future)

    def __str__(self) -> str:
        peer = "any rank" if self.peer is None else f"rank {self.peer}"
        if self.purpose is Purpose.NOTIFY:
            return f"notify {(self.tag or 0) & NOTIFY_MAX} {'to' if self.sending else 'from'} {peer}"
        if self.purpose:
            return f"a one-sided access with {peer}"
        if self.action is Action.CANCEL:
            return "the cancelling of a receive"
        tag = "any tag" if self.tag is None else f"tag={self.tag}"
        if self.action:
            return f"probe from {peer} ({tag})"
        name, direction = ("send", "to") if self.sending else ("recv", "from")
        if self.dtype == OBJECT_DTYPE:
            size = f"{self.size_bytes} bytes, " if self.size_bytes else ""
            return f"{name}_object {direction} {peer} ({size}{tag})"
        return f"{name} {direction} {peer} ({self.size_bytes} bytes of {self.dtype}, {tag})"
