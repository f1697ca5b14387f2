"""Staging: passing a call of any size through a buffer of fixed size.

The engine cannot use an array directly if it is strided, or in another process. Such a call is cut into segments, each
with the same range of bytes from every part. One after another, they are copied into the buffer, run, and copied out.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

from hcomm_proto.collective.call import Call
from hcomm_proto.collective.parts import Part, read_part, write_part
from hcomm_proto.dtypes import Array
from hcomm_proto.limits import FRAME_BYTES_MAX, SEGMENT_BYTES_MAX
from hcomm_proto.ops import SINGLE_PART_OPS

_SPLIT_SEGMENT_BYTES_MIN = 64
# A stream's memory, in segments: four for frames in flight, two for scratch, two for staging.
# Over long links, a batch of frames is in flight for each of two steps, and staging takes the other half.
_SEGMENTS_PER_BUFFER = 8


def floor_power_of_two(value: int) -> int:
    return 1 << max(value.bit_length() - 1, 0)


def _split(whole_bytes: int, size: int) -> int:
    return max(floor_power_of_two(whole_bytes // size), _SPLIT_SEGMENT_BYTES_MIN)


class Geometry(NamedTuple):
    """How one rank cuts calls into segments.

    A segment holds at most `segment_bytes` of a call that has a single part, and `split_segment_bytes` of each part of
    any other. Both are powers of two, so that none of the engine's rounds straddles two segments.

    Over long links the engine runs up to `batch_rounds_max` rounds together. A batch must not straddle two segments
    either, so segments are then twice as large. Rounds stay as they are, since they can decide the order of a sum.
    """

    rank: int
    size: int
    segment_bytes: int
    split_segment_bytes: int
    # The most of a single part that one round takes.
    round_bytes_max: int
    batch_rounds_max: int

    @classmethod
    def for_buffer(cls, rank: int, size: int, buffer_bytes: int, *, has_long_links: bool = False) -> Self:
        """The geometry that keeps a stream's memory within the `buffer_size` setting."""
        round_bytes = min(floor_power_of_two(buffer_bytes // _SEGMENTS_PER_BUFFER), SEGMENT_BYTES_MAX)
        geometry = cls(rank, size, round_bytes, _split(round_bytes, size), round_bytes, 1)
        if not has_long_links:
            return geometry
        whole = min(2 * round_bytes, SEGMENT_BYTES_MAX)
        batch_rounds = whole // min(floor_power_of_two(geometry.frame_bytes_max * size), round_bytes)
        return cls(rank, size, whole, _split(whole, size), round_bytes, batch_rounds)

    @property
    def frame_bytes_max(self) -> int:
        """The largest payload that one frame of a collective may have."""
        return min(FRAME_BYTES_MAX, _split(self.round_bytes_max, self.size))

    @property
    def staging_bytes(self) -> int:
        return 2 * max(self.segment_bytes, self.size * self.split_segment_bytes)


class Segment(NamedTuple):
    """Bytes `start_bytes` to `stop_bytes` of every part of a call, as views of the staging buffer.

    `inputs` and `outputs` have a byte array for each part, which is shorter where the part ends sooner. `all_inputs`
    and `all_outputs` span them. `parts` are the inputs and then the outputs, in the dtype that the engine takes.
    """

    inputs: list[Array]
    outputs: list[Array]
    all_inputs: Array
    all_outputs: Array
    parts: list[Array]
    start_bytes: int
    stop_bytes: int

    @property
    def span(self) -> tuple[int, int, list[Array]]:
        """The segment in the form that the engine's `run_segments` takes."""
        return self.start_bytes, self.stop_bytes, self.parts


class StagedCall:
    """A call cut into segments, each laid out in `buffer` with its inputs end to end and then its outputs.

    For a call with a single part, the output takes the place of the input. `offsets` has the start of each segment.
    """

    def __init__(self, call: Call, geometry: Geometry, buffer: Array) -> None:
        call.check_own_counts(geometry.rank, geometry.size)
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

    def segments(self, load: Callable[[Segment], None], unload: Callable[[Segment], None]) -> Iterator[Segment]:
        """Yields each segment in turn, for the caller to run.

        All segments use the same buffer. So `load` puts a segment's inputs there just before it is yielded, and
        `unload` takes its outputs away when the caller asks for the next one.
        """
        for offset_bytes in self.offsets:
            segment = self.segment(offset_bytes)
            load(segment)
            yield segment
            unload(segment)

    def segments_of(self, parts: Sequence[Part]) -> Iterator[Segment]:
        """As `segments`, copying from and to `parts`: the call's inputs, and then its outputs."""
        return self.segments(
            lambda segment: self.copy_in(segment.start_bytes, segment, parts),
            lambda segment: self.copy_out(segment.start_bytes, segment, parts),
        )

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
        return Segment(inputs, outputs, all_inputs, all_outputs, parts, offset_bytes, offset_bytes + self._step_bytes)

    def _pack(self, sizes_bytes: Sequence[int], offset_bytes: int, start: int) -> tuple[list[Array], Array]:
        windows = []
        stop = start
        for size_bytes in sizes_bytes:
            length = min(max(size_bytes - offset_bytes, 0), self._step_bytes)
            windows.append(self._buffer[stop : stop + length])
            stop += length
        return windows, self._buffer[start:stop]
