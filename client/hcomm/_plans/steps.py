"""Turns a plan's recorded calls into steps, by fusing small all-reduces. Every rank must arrive at the same steps."""

import dataclasses
import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from hcomm_proto.collective.call import Call
from hcomm_proto.collective.parts import Part, StridedPart
from hcomm_proto.dtypes import Array
from hcomm_proto.ops import Op

SMALL_BYTES_MAX = 64 << 10
FUSED_BYTES_MAX = 256 << 10
# A slice for a helper stream must be worth a hand-over between threads.
SLICE_BYTES_MIN = 4 << 20
HELPER_STREAMS_MAX = 3
ALIGNMENT_BYTES = 64


class Recorded(NamedTuple):
    """One call as the user recorded it."""

    call: Call
    inputs: Sequence[Part]
    outputs: Sequence[Part]

    @property
    def size_bytes(self) -> int:
        """The size of the array, if the call is an all-reduce."""
        return self.call.count * self.call.item_bytes

    def touches(self, memory: Array) -> bool:
        return any(np.shares_memory(array, memory) for _, _, array, _ in _spans([self]))


class Step(NamedTuple):
    """One call on the wire: for one recorded call, or for several all-reduces end to end."""

    call: Call
    members: list[Recorded]


class Footprint:
    """The memory that some calls read and write."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int, Array, bool]] = []

    def add(self, calls: Iterable[Recorded]) -> None:
        self._spans += _spans(calls)

    def depends_on(self, calls: Iterable[Recorded]) -> bool:
        """Whether one side writes memory that the other touches.

        The test is exact, so that the answer is the same however each rank's arrays are strided.
        """
        return any(
            start < other_stop and other_start < stop and (writes or other_writes) and np.shares_memory(array, other)
            for start, stop, array, writes in _spans(calls)
            for other_start, other_stop, other, other_writes in self._spans
        )


def helper_streams_for(call: Call) -> int:
    """How many helper streams could each take a slice of the call."""
    slices = call.count * call.item_bytes // SLICE_BYTES_MIN if call.op is Op.ALL_REDUCE else 0
    return min(max(slices - 1, 0), HELPER_STREAMS_MAX)


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES


def to_steps(tag: str, recorded: Sequence[Recorded], stream_names: Sequence[str], round_bytes: int) -> list[Step]:
    """The plan's steps. Each one's label has a digest of the whole plan, so any difference fails the first call."""
    groups = _fuse(recorded, min(FUSED_BYTES_MAX, round_bytes))
    whole = ascii(([[member.call.signature for member in group] for group in groups], stream_names))
    label = f"plan {tag}: {len(recorded)} calls, digest {hashlib.blake2b(whole.encode(), digest_size=8).hexdigest()}"
    return [
        Step(dataclasses.replace(group[0].call, count=sum(member.call.count for member in group), label=label), group)
        for group in groups
    ] or [Step(barrier := Call(Op.BARRIER, label=label), [Recorded(barrier, (), ())])]


def _fuse(recorded: Sequence[Recorded], fused_bytes_max: int) -> list[list[Recorded]]:
    groups: list[list[Recorded]] = []
    open_kind, room_bytes, footprint = None, 0, Footprint()
    for each in recorded:
        is_small = each.call.op is Op.ALL_REDUCE and each.size_bytes <= SMALL_BYTES_MAX
        kind = (each.call.dtype, each.call.reduction) if is_small else None
        if not kind or kind != open_kind or each.size_bytes > room_bytes or footprint.depends_on([each]):
            groups.append([])
            open_kind, room_bytes, footprint = kind, fused_bytes_max, Footprint()
        groups[-1].append(each)
        footprint.add([each])
        room_bytes -= each.size_bytes
    return groups


def _spans(calls: Iterable[Recorded]) -> list[tuple[int, int, Array, bool]]:
    arrays = [
        (part.array if isinstance(part, StridedPart) else part, writes)
        for each in calls
        for parts, writes in ((each.inputs, False), (each.outputs, True))
        for part in parts
    ]
    return [(*byte_bounds(array), array, writes) for array, writes in arrays if isinstance(array, np.ndarray)]
