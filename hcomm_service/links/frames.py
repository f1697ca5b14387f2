"""The header that every frame has on every link. `Chunk` in v1/link.proto describes it for other languages."""

import hashlib
import struct
from enum import IntEnum
from typing import NamedTuple, Self

HEADER = struct.Struct("<IIQ16sQqII")  # `Header` in link.pxd is the same for compiled code.
HEADER_BYTES = HEADER.size

TRANSFER_LANE_ID = 0
# The `kind` of a message's first frame has the transfer's purpose above this bit.
PURPOSE_SHIFT = 8


class Kind(IntEnum):
    """What a frame is for. link.pxd has the same values for compiled code."""

    COLLECTIVE = 0
    EAGER = 1  # A whole small message.
    OFFER = 2  # A message that waits for its receive. `sequence` numbers it.
    ACCEPT = 3
    DECLINE = 4
    DATA = 5  # The next piece of an accepted message.
    CREDIT = 6  # `whole_bytes` of eager messages were received.
    LEAVING = 7  # No more messages will be sent.


class Header(NamedTuple):
    """The header of a frame. link.pxd has the same layout for compiled code."""

    epoch: int
    lane_id: int
    sequence: int
    signature: bytes
    whole_bytes: int
    tag: int
    payload_bytes: int
    kind: int

    @classmethod
    def parse(cls, header: bytes) -> Self:
        return cls._make(HEADER.unpack(header))


def lane_id_of(stream: str) -> int:
    return int.from_bytes(hashlib.blake2b(stream.encode(), digest_size=4).digest()) | 1
