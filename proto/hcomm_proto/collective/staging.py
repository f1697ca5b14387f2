"""The staging layout: how a call whose arrays the engine cannot reach passes through a buffer of fixed size."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from hcomm_proto.collective.call import Call
from hcomm_proto.collective.parts import Part, read_part, write_part
from hcomm_proto.dtypes import Array
from hcomm_proto.limits import SEGMENT_BYTES_MAX
from hcomm_proto.ops import SINGLE_PART_OPS

_SPLIT_SEGMENT_BYTES_MIN = 64
# A stream's memory, in segments: four for frames in flight, two for scratch, two for staging.
_SEGMENTS_PER_BUFFER = 8


def floor_power_of_two(value: int) -> int:
    return 1 << max(value.bit_length() - 1, 0)


class Geometry(NamedTuple):
    """The most of one part that a segment holds. Powers of two, so that the engine's rounds nest in segments."""

    rank: int
    size: int
    segment_bytes: int
    split_segment_bytes: int

    @classmethod
    def for_buffer(cls, rank: int, size: int, buffer_bytes: int) -> Self:
        whole = min(floor_power_of_two(buffer_bytes // _SEGMENTS_PER_BUFFER), SEGMENT_BYTES_MAX)
        return cls(rank, size, whole, max(floor_power_of_two(whole // size), _SPLIT_SEGMENT_BYTES_MIN))

    @property
    def staging_bytes(self) -> int:
        return 2 * max(self.segment_bytes, self.size * self.split_segment_bytes)


class Segment(NamedTuple):
    """One segment's place in the staging buffer, as byte arrays, and the same as the engine takes it."""

    inputs: list[Array]
    outputs: list[Array]
    all_inputs: Array
    all_outputs: Array
    parts: list[Array]


class StagedCall:
    """Lays each segment of a call out in `buffer`: inputs end to end, then outputs. One part is reduced in place."""

    def __init__(self, call: Call, geometry: Geometry, buffer: Array) -> None:
        self.call = call
        self._buffer = buffer
        self._input_bytes, self._output_bytes = call.part_bytes(geometry.rank, geometry.size)
        self.size_bytes = max(sum(self._input_bytes), sum(self._output_bytes))
        self._in_place = call.op in SINGLE_PART_OPS
        self._step_bytes = geometry.segment_bytes if self._in_place else geometry.split_segment_bytes
        self.offsets = range(0, max((1, *self._input_bytes, *self._output_bytes)), self._step_bytes)
        self._first = self._lay_out(0)

    def segment(self, offset_bytes: int) -> Segment:
        return self._lay_out(offset_bytes) if offset_bytes else self._first

    def copy_in(self, offset_bytes: int, segment: Segment, parts: Sequence[Part]) -> None:
        for part, window in zip(parts, segment.inputs, strict=False):
            read_part(part, offset_bytes, window)

    def copy_out(self, offset_bytes: int, segment: Segment, parts: Sequence[Part]) -> None:
        for index, window in enumerate(segment.outputs, len(segment.inputs)):
            write_part(parts[index], offset_bytes, window)

    def _lay_out(self, offset_bytes: int) -> Segment:
        inputs, all_inputs = self._pack(self._input_bytes, offset_bytes, 0)
        outputs, all_outputs = self._pack(self._output_bytes, offset_bytes, 0 if self._in_place else len(all_inputs))
        parts = [window.view(self.call.wire_dtype) for window in inputs + outputs]
        return Segment(inputs, outputs, all_inputs, all_outputs, parts)

    def _pack(self, sizes_bytes: Sequence[int], offset_bytes: int, start: int) -> tuple[list[Array], Array]:
        windows = []
        stop = start
        for size_bytes in sizes_bytes:
            length = min(max(size_bytes - offset_bytes, 0), self._step_bytes)
            windows.append(self._buffer[stop : stop + length])
            stop += length
        return windows, self._buffer[start:stop]
