"""The send and the receive of an object. It is one message, so it is matched, ordered and withdrawn as an array is.

The message of an object that has no large arrays is its pickle. Any other starts with a table of 64-bit numbers: 0,
which no pickle starts with, the number of parts, and the size of each. The parts follow: the pickle, and then the
arrays. They are sent from where they lie, and the receiver's arrays are views of the message.
"""

import struct
from typing import Any, NamedTuple

import numpy as np

from hcomm._ops.arrays import checked_rank
from hcomm._ops.jobs import Place
from hcomm._ops.pickling import pickled, unpickled
from hcomm._ops.transfers import NO_DATA, Batch, checked_source, checked_tag
from hcomm_proto.collective.parts import OBJECT_DTYPE, GatheredPart, Part, Transfer
from hcomm_proto.config.settings import checked_timeout
from hcomm_proto.dtypes import BYTE, Array
from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.limits import EAGER_BYTES_MAX

# Each part starts at a multiple of this, so that arrays of every dtype arrive aligned.
_ALIGNMENT_BYTES = 64
_TABLE_START = struct.Struct("<QQ")


class Received(NamedTuple):
    """What `recv_object` gives.

    Attributes:
        value: The object.
        src: The sender's rank.
        tag: The tag that it was sent with.
    """

    value: Any
    src: int
    tag: int


def send_object(place: Place, /, obj: Any, dst: int, *, tag: int = 0, timeout: float | None = None) -> Batch[None]:
    """Sends `obj` to rank `dst`. It may wait for the matching `recv_object`."""
    peer, tag, timeout_s = checked_rank(dst, "dst", place.size), checked_tag(tag), checked_timeout(timeout)
    return send_pickled(*pickled(obj), peer, tag, timeout_s)


def send_pickled(data: bytes, apart: list[memoryview], peer: int, tag: int, timeout_s: float | None) -> Batch[None]:
    """The rest of `send_object`, once its arguments are checked and its object is pickled."""
    runs = _laid_out([data, *apart]) if apart else [data]
    size_bytes = sum(map(len, runs))
    is_gathered = apart and size_bytes > EAGER_BYTES_MAX
    part: Part = GatheredPart(runs) if is_gathered else np.frombuffer(b"".join(runs), BYTE)
    transfer = Transfer(True, peer, tag, OBJECT_DTYPE, size_bytes, part, timeout_s)

    def result() -> None:
        transfer.outcome.result()

    return Batch([transfer], result)


def recv_object(
    place: Place, /, src: int | None = None, *, tag: int | None = 0, timeout: float | None = None
) -> Batch[Received]:
    """Receives the next object from `src` (None for any rank) that has `tag` (None for any)."""
    peer, wanted_tag = checked_source(place, src, tag)
    transfer = Transfer(False, peer, wanted_tag, OBJECT_DTYPE, 0, NO_DATA, checked_timeout(timeout), is_any_size=True)

    def result() -> Received:
        sender = transfer.outcome.result()
        message, transfer.part = transfer.part, NO_DATA  # A `Work` keeps the transfer, but need not keep the pickle.
        assert isinstance(message, np.ndarray) and transfer.tag is not None
        return Received(unpacked(message, sender), sender, transfer.tag)

    return Batch([transfer], result, transfer)


def unpacked(message: bytes | Array, sender: int) -> Any:
    """The object in a message."""
    memory = message.data if isinstance(message, np.ndarray) else memoryview(message)
    if not memory or memory[0]:
        return unpickled(memory, (), sender)
    if memory.readonly:  # Its arrays would be too.
        memory = memoryview(bytearray(memory))
    try:
        _, count = _TABLE_START.unpack_from(memory)
        data_bytes, *apart_bytes = struct.unpack_from(f"<{count}Q", memory, _TABLE_START.size)
    except (struct.error, ValueError) as error:
        raise InvalidArgumentError(f"the message from rank {sender} is not from send_object", [sender]) from error
    parts, offset_bytes = [], _TABLE_START.size + 8 * count
    for size_bytes in (data_bytes, *apart_bytes):
        offset_bytes += -offset_bytes % _ALIGNMENT_BYTES
        parts.append(memory[offset_bytes : offset_bytes + size_bytes])
        offset_bytes += size_bytes
    return unpickled(parts[0], parts[1:], sender)


def _laid_out(parts: list[bytes | memoryview]) -> list[bytes | memoryview]:
    """The runs of bytes that make up a message: the table, and each part with the padding before it."""
    table = _TABLE_START.pack(0, len(parts)) + struct.pack(f"<{len(parts)}Q", *map(len, parts))
    runs: list[bytes | memoryview] = [table]
    for part in parts:
        runs += bytes(-len(runs[-1]) % _ALIGNMENT_BYTES), part
    return runs
