"""The language that algorithms are written in.

A call's data is a list of input parts and a list of output parts (`hcomm_proto.ops.part_counts`). A *round* takes one
cache-sized window of every part, and a schedule is what one rank does in one round. The executor repeats it until the
parts are used up, so a chain of ranks is a pipeline with no further effort.

Steps run strictly in order. A receive blocks. A send does not wait for its receiver, unless `LINK_WINDOW_FRAMES`
frames to that peer are still unread.
"""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

# Every link takes at least this many unread frames. Schedules are proved free of deadlock under it.
LINK_WINDOW_FRAMES = 2
# A rank has at most this many scratch slots for each rank of the communicator.
SLOTS_PER_RANK = 2


class Space(Enum):
    """The memory that a block lies in: the call's input, its output, or the lane's scratch buffer."""

    INPUT = "input"
    OUTPUT = "output"
    SCRATCH = "scratch"


class Block(NamedTuple):
    """What one step reads or writes.

    In a single-part op (`SINGLE_PART_OPS`) `index` numbers the `Schedule.pieces` near-equal pieces of the window.
    Otherwise it numbers the parts of its space, so it is 0 where a space has one part. Blocks may differ in length.
    A scratch block lives in scratch buffer `slot`, and is as long as piece `index`, or as rank `index`'s part.
    """

    space: Space
    index: int  # type: ignore[assignment]
    slot: int = 0


class Send(NamedTuple):
    """One frame to each peer, in order; shared memory stages it once. No source: a bare header, first round only."""

    peers: tuple[int, ...]
    source: Block | None


class Receive(NamedTuple):
    """target = the peer's next frame. No target: a bare header, first round only."""

    peer: int
    target: Block | None


class ReceiveReduce(NamedTuple):
    """target = local (+) the peer's next frame, or the other way round if `received_first`."""

    peer: int
    target: Block
    local: Block
    received_first: bool = False


class Fold(NamedTuple):
    """target = the values of `ranks`, reduced in one pass and in the strict order.

    This rank's value is `own`, and each other's is its next frame. It takes none of the frames until all have come.
    """

    target: Block
    own: Block
    ranks: tuple[int, ...]


class Reduce(NamedTuple):
    """target = left (+) right."""

    target: Block
    left: Block
    right: Block


class Copy(NamedTuple):
    """target = source."""

    target: Block
    source: Block


class Identity(NamedTuple):
    """target = the identity of (+), in every element."""

    target: Block


Step = Send | Receive | ReceiveReduce | Fold | Reduce | Copy | Identity


@dataclass(frozen=True)
class Schedule:
    """The steps that one rank takes in one round of a call.

    In all-reduce, reduce and scans, they must also be right when the output is the same memory as the input.
    """

    steps: tuple[Step, ...]
    # The same on every rank, and at most the number of ranks. Above 1 only in single-part ops.
    pieces: int = 1
    # Peers may read sent input and output blocks in place, at any time until they have received them: whatever
    # overwrites such a block happens after that receive.
    lends: bool = False
    # Several ranks compute the same result. Their operand order agrees, but NaN payloads must be made to.
    redundant: bool = False
