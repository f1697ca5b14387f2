"""The parts that a call writes its result to, and what happens when elements of an output overlap each other.

In an expanded view or a sliding window, several elements have one address. Writing there while the call runs would
change input that it has yet to read, and would silently keep one value of several. So such an output's result goes to a
buffer, and is stored when the call is over. By then the other ranks need nothing more from this one, so it can refuse a
result that its array cannot hold without leaving them waiting.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

from hcomm._ops.arrays import cut, whole
from hcomm._ops.jobs import Job, Place, Recorder, apart, job
from hcomm_proto.collective.call import Call
from hcomm_proto.collective.parts import Part, StridedPart
from hcomm_proto.dtypes import BYTE, FLOATING_DTYPES, Array, DType
from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.session import Lane

T = TypeVar("T")

# For more arrays than this, sorting them by address is faster than comparing every pair.
_PAIRWISE_ARRAYS_MAX = 16
# NumPy's bound on the work of an exact overlap test. Past it, the answer is that the arrays may overlap.
_OVERLAP_WORK_MAX = 100


class BufferedResult:
    """The result of one call, for arrays whose elements may overlap. `buffers` has the bytes of each array."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays = arrays
        self.buffers = [np.empty(array.nbytes, BYTE) for array in arrays]

    def store(self, tolerance: float) -> None:
        """Copies it to the arrays. If different values land on one address, it restores the arrays, and raises.

        Values count as equal if they differ by at most `tolerance` times the largest that the array holds or gets.
        """
        triples = [
            (array, _unexpanded(array).copy(), buffer.view(array.dtype).reshape(array.shape))
            for array, buffer in zip(self._arrays, self.buffers, strict=True)
            if array.nbytes
        ]
        for array, _, result in triples:
            _words(array)[...] = _words(result)
        if all(_holds(array, before, result, tolerance) for array, before, result in triples):
            return
        for array, before, _ in triples:
            _unexpanded(array)[...] = before
        if len(triples) == 1:
            array = triples[0][0]
            cause = f"elements of the output overlap each other (shape {array.shape}, strides {array.strides})"
        else:
            cause = "the output arrays overlap each other or themselves"
        raise InvalidArgumentError(
            f"{cause}, and the result has different values for one address, so it was not stored; "
            "give each element memory of its own, as np.array(x) or tensor.clone() does"
        )


class BufferedPart(StridedPart):
    """Reads `array`, which stays as it was during the call, and writes buffer number `index` of `result`."""

    def __init__(self, array: Array, result: BufferedResult, index: int) -> None:
        super().__init__(array)
        self.result = result
        self._buffer = result.buffers[index]

    def write(self, offset_bytes: int, data: Array) -> None:
        start = self.start_bytes + offset_bytes
        self._buffer[start : start + len(data)] = data


def whole_output(array: Array, wire_dtype: DType) -> Part:
    """As `arrays.whole`, for an array that is written. It is buffered if its elements may overlap."""
    part = whole(array, wire_dtype)
    if type(part) is np.ndarray or not _may_overlap_itself(array):
        return part
    return BufferedPart(array, BufferedResult([array]), 0)


def cut_output(array: Array, wire_dtype: DType, sizes: Sequence[int]) -> list[Part]:
    """As `arrays.cut`, for an array that is written. It is buffered if its elements may overlap."""
    if not _may_overlap_itself(array):
        return cut(array, wire_dtype, sizes)
    part = BufferedPart(array, BufferedResult([array]), 0)
    return [part.starting_at(start * array.itemsize) for start in (0, *itertools.accumulate(sizes[:-1]))]


def listed_outputs(arrays: Sequence[Array], wire_dtype: DType) -> list[Part]:
    """A part for each of the arrays that one call writes."""
    if not any(map(_may_overlap_itself, arrays)) and not _may_overlap_each_other(arrays):
        return [whole(array, wire_dtype) for array in arrays]
    result = BufferedResult(arrays)
    return [BufferedPart(array, result, index) for index, array in enumerate(arrays)]


def writing_job(
    place: Place, call: Call, inputs: Sequence[Part], outputs: Sequence[Part], timeout_s: float | None, result: T
) -> Job[T]:
    """As `jobs.job`, but it also stores a buffered result after the call.

    `outputs` must come from `whole_output`, `cut_output` or `listed_outputs`.
    """
    running = job(call, [*inputs, *outputs], timeout_s, result)
    if not is_buffered(outputs):
        return running

    def run_and_store(lane: Lane) -> T:
        running(lane)
        if not isinstance(lane, Recorder):  # A plan stores the result each time that it runs.
            store(outputs[0], rounding_tolerance(call, place.size))
        return result

    return run_and_store


def job_from_arrays(
    place: Place,
    call: Call,
    sources: Sequence[Array],
    targets: Sequence[Array],
    outputs: Sequence[Part],
    timeout_s: float | None,
    result: T,
) -> Job[T]:
    """The job of a call that has one input part for each of `sources`.

    `targets` are the arrays that it writes, and `outputs` their parts. A source that overlaps a target is copied first.
    """
    return apart(
        sources,
        targets,
        lambda *xs: writing_job(place, call, [whole(x, call.wire_dtype) for x in xs], outputs, timeout_s, result),
    )


def job_from_blocks(
    place: Place,
    call: Call,
    source: Array,
    sizes: Sequence[int],
    target: Array,
    outputs: Sequence[Part],
    timeout_s: float | None,
    result: T,
) -> Job[T]:
    """As `job_from_arrays`, where the input parts are consecutive blocks of `source`, of `sizes` elements."""
    return apart(
        [source],
        [target],
        lambda x: writing_job(place, call, cut(x, call.wire_dtype, sizes), outputs, timeout_s, result),
    )


def is_buffered(outputs: Sequence[Part]) -> bool:
    """Whether a call's result goes to a buffer first. Its outputs are all buffered, or none is."""
    return bool(outputs) and type(outputs[0]) is BufferedPart


def store(output: Part, tolerance: float = 0) -> None:
    """Stores the whole result that `output` is a part of, if it was buffered."""
    if type(output) is BufferedPart:
        output.result.store(tolerance)


def rounding_tolerance(call: Call, size: int) -> float:
    """How far apart two results of equal inputs may be, relative to the size of the values.

    An algorithm may take the ranks in another order for each stretch of an array, and floats then round differently.
    The error grows with the other ranks' values, which this rank never sees, so the bound is generous.
    """
    if size <= 2 or call.dtype not in FLOATING_DTYPES or call.reduction not in ("sum", "prod", "avg"):
        return 0
    epsilon = 2**-7 if call.dtype == "bfloat16" else float(np.finfo(call.wire_dtype).eps)
    return max(math.sqrt(epsilon), 4 * math.sqrt(size) * epsilon)


def run_all(steps: Iterable[Callable[[], object]]) -> None:
    """Runs every step even if one raises `InvalidArgumentError`, and then raises the first such error.

    Stopping early would leave other ranks waiting for the later steps.
    """
    refusals = []
    for step in steps:
        try:
            step()
        except InvalidArgumentError as refusal:
            refusals.append(refusal)
    if refusals:
        raise refusals[0]


def _may_overlap_itself(array: Array) -> bool:
    """Whether two elements may share an address.

    They cannot if each stride is at least the span of the smaller ones, as in any slice or transpose of a plain array.
    """
    if array.flags.forc:
        return False
    span_bytes = array.itemsize
    for stride_bytes, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride_bytes < span_bytes:
            return True
        span_bytes += stride_bytes * (length - 1)
    return False


def _may_overlap_each_other(arrays: Sequence[Array]) -> bool:
    if len(arrays) <= _PAIRWISE_ARRAYS_MAX:
        pairs = itertools.combinations(arrays, 2)
        return any(np.may_share_memory(*pair, _OVERLAP_WORK_MAX) for pair in pairs)  # type: ignore[arg-type]
    bounds = sorted(byte_bounds(array) for array in arrays if array.size)
    return any(start < stop for (_, stop), (start, _) in itertools.pairwise(bounds))


def _unexpanded(array: Array) -> Array:
    """The same memory, without the repeats that a stride of 0 makes."""
    return array[(..., *(slice(None) if stride else slice(1) for stride in array.strides))]


def _words(array: Array) -> Array:
    """The bits of each element, along a new last axis. They copy and compare quickly, whatever the dtype."""
    return array[..., np.newaxis].view(f"u{math.gcd(array.itemsize, 8)}")


def _holds(array: Array, before: Array, result: Array, tolerance: float) -> bool:
    """Whether `array`, to which `result` has been copied, reads back as `result`."""
    if np.array_equal(_words(array), _words(result)):
        return True
    with np.errstate(all="ignore"):
        # Equal values may differ in their bits: in the sign of a zero, in padding, or as two NaNs.
        is_equal = (array == result) | ((array != array) & (result != result))
        if tolerance:
            largest = max(float(np.abs(each).max(where=np.isfinite(each), initial=0)) for each in (before, result))
            is_equal |= np.abs(array - result) <= tolerance * largest
    return bool(is_equal.all())
