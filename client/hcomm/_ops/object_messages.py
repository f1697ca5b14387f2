"""The layout of the *message* in which an object travels, in a send or in a collective.

The message of an object that has no large arrays is its pickle. Any other starts with a table of 64-bit numbers: 0,
which no pickle starts with, the number of parts, and the size of each. The parts follow: the pickle, and then the
arrays. They are sent from where they lie, and the receiver's arrays are views of the message.
"""

import struct
from typing import Any, NamedTuple

import numpy as np

from hcomm._ops.pickling import unpickled
from hcomm_proto.collective.parts import GatheredPart, Part, read_part
from hcomm_proto.dtypes import BYTE, Array
from hcomm_proto.errors import InvalidArgumentError

# Each part starts at a multiple of this, so that arrays of every dtype arrive aligned.
_ALIGNMENT_BYTES = 64
_TABLE_START = struct.Struct("<QQ")


class Message(NamedTuple):
    """An object that is ready to be sent."""

    part: Part
    size_bytes: int

    def joined(self) -> "Message":
        """The same message in one array, which shares no memory with the object."""
        if isinstance(self.part, np.ndarray):
            return self
        read_part(self.part, 0, whole := np.empty(self.size_bytes, BYTE))
        return self._replace(part=whole)


def packed(parts: bytes | list[bytes | memoryview]) -> Message:
    """The message for what `pickled` has returned."""
    if isinstance(parts, bytes):
        return Message(np.frombuffer(parts, BYTE), len(parts))
    table = _TABLE_START.pack(0, len(parts)) + struct.pack(f"<{len(parts)}Q", *map(len, parts))
    runs: list[bytes | memoryview] = [table]
    for part in parts:
        runs += bytes(-len(runs[-1]) % _ALIGNMENT_BYTES), part
    gathered = GatheredPart(runs)
    return Message(gathered, gathered.size_bytes)


def unpacked(message: bytes | Array, sender: int) -> Any:
    """The object in a message."""
    memory = message.data if isinstance(message, np.ndarray) else memoryview(message)
    if not memory or memory[0]:
        return unpickled(memory, None, sender)
    if memory.readonly:  # Its arrays would be too.
        memory = memoryview(bytearray(memory))
    try:
        _, count = _TABLE_START.unpack_from(memory)
        data_bytes, *apart_bytes = struct.unpack_from(f"<{count}Q", memory, _TABLE_START.size)
    except (struct.error, ValueError) as error:
        raise InvalidArgumentError(f"the message from rank {sender} does not hold an object", [sender]) from error
    parts, offset_bytes = [], _TABLE_START.size + 8 * count
    for size_bytes in (data_bytes, *apart_bytes):
        offset_bytes += -offset_bytes % _ALIGNMENT_BYTES
        parts.append(memory[offset_bytes : offset_bytes + size_bytes])
        offset_bytes += size_bytes
    return unpickled(parts[0], parts[1:], sender)
