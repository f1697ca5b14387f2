"""The collectives whose parts differ in size.

Each function checks its arguments and returns the job that runs the call. Where counts are optional, the ranks always
exchange them first, since no rank knows whether another left them out. That exchange is the call's preamble, and shares
its sequence number.
"""

import itertools
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from hcomm._ops.arrays import as_array, as_output, checked_integer, checked_output, checked_rank, cut, whole
from hcomm._ops.jobs import (
    COUNT,
    DirectJob,
    Job,
    JobWithPreamble,
    Place,
    job,
    make_all_to_all_call,
    make_counted_call,
    make_own_counts_call,
    make_preamble,
    or_refuse,
)
from hcomm._ops.outputs import cut_output, job_from_arrays, job_from_blocks, listed_outputs, whole_output
from hcomm._ops.row_types import RowType, decoded, encoded
from hcomm_proto.collective.parts import Part
from hcomm_proto.config.settings import checked_timeout
from hcomm_proto.dtypes import BYTE, Array, dtype_name
from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.ops import Op
from hcomm_proto.session import Lane

T = TypeVar("T")
Counts = tuple[int, ...]

_ROWS_MAX = 1 << 48
# What the root of `scatter_v` tells each rank: its rows, and the length and start of the text of `row_types`. A longer
# text follows whole, in a second preamble.
_PART_HEADER = struct.Struct("qq112s")


def all_gather_v(
    place: Place,
    /,
    x: Any,
    *,
    counts: Sequence[int] | None = None,
    out: Any = None,
    timeout: float | None = None,
    label: str | None = None,
) -> Job[list[Any]]:
    """Gives a list of every rank's `x`, which may differ in their first axis."""
    array, timeout_s = _with_rows(x, "x"), checked_timeout(timeout)

    def prepare(rows: Counts) -> Job[list[Any]]:
        call = make_counted_call(Op.ALL_GATHER, array.dtype, _row_size(array), label, "", rows)
        results, targets, outputs = _outputs(place, out, array, rows)
        return job_from_arrays(place, call, [array], targets, outputs, timeout_s, results)

    given = None if counts is None else _checked_counts(counts, "counts", place)
    if given and given[place.rank] != len(array):
        raise InvalidArgumentError(f"counts[{place.rank}]={given[place.rank]}, but this rank's x has {len(array)} rows")
    name = f"all_gather_v of {dtype_name(array.dtype)}"
    return _after_preamble(_preamble(place, Op.ALL_GATHER, name, [len(array)], timeout_s, label), given, prepare)


def all_to_all_v(
    place: Place,
    /,
    parts: Sequence[Any],
    *,
    recv_counts: Sequence[int] | None = None,
    out: Any = None,
    timeout: float | None = None,
    label: str | None = None,
) -> Job[list[Any]]:
    """Sends `parts[r]` to rank `r`, and gives a list of what each rank sent here."""
    arrays, timeout_s = _alike_parts(parts, place), checked_timeout(timeout)
    first = arrays[0]
    send_counts = tuple(len(array) for array in arrays)

    def prepare(counts: Counts) -> Job[list[Any]]:
        call = make_all_to_all_call(first.dtype, _row_size(first), label, send_counts, counts)
        results, targets, outputs = _outputs(place, out, first, counts)
        return job_from_arrays(place, call, arrays, targets, outputs, timeout_s, results)

    given = None if recv_counts is None else _checked_counts(recv_counts, "recv_counts", place)
    if given and given[place.rank] != send_counts[place.rank]:
        raise InvalidArgumentError(
            f"recv_counts[{place.rank}]={given[place.rank]}, but this rank sends itself {send_counts[place.rank]} rows"
        )
    preamble = _preamble(
        place, Op.ALL_TO_ALL, f"all_to_all_v of {dtype_name(first.dtype)}", send_counts, timeout_s, label
    )
    return _after_preamble(preamble, given, prepare)


def reduce_scatter_v(
    place: Place,
    /,
    x: Any,
    counts: Sequence[int],
    *,
    op: str = "sum",
    out: Any = None,
    timeout: float | None = None,
    label: str | None = None,
) -> Job[Any]:
    """Cuts the first axis into runs of `counts` rows, and gives run `rank` reduced over all ranks."""
    array, rows, timeout_s = _with_rows(x, "x"), _checked_counts(counts, "counts", place), checked_timeout(timeout)
    if sum(rows) != len(array):
        raise InvalidArgumentError(f"counts add up to {sum(rows)} rows, but x has {len(array)}")
    call = make_counted_call(Op.REDUCE_SCATTER, array.dtype, _row_size(array), label, op, rows)
    out = np.empty((rows[place.rank], *array.shape[1:]), array.dtype) if out is None else out
    sizes = [count * call.count for count in rows]
    target = checked_output(out, array.dtype, sizes[place.rank])
    output = whole_output(target, call.wire_dtype)
    return job_from_blocks(place, call, array, sizes, target, [output], timeout_s, out)


def gather_v(
    place: Place, /, x: Any, *, root: int = 0, out: Any = None, timeout: float | None = None, label: str | None = None
) -> JobWithPreamble[Any]:
    """As `all_gather_v`, but only `root` gets the list. Other ranks get None."""
    array, root, timeout_s = _with_rows(x, "x"), checked_rank(root, "root", place.size), checked_timeout(timeout)
    row_size, is_root = _row_size(array), place.rank == root

    def gathering(counts: Counts) -> Job[Any]:
        call = make_own_counts_call(Op.GATHER, array.dtype, row_size, label, root, (len(array),), counts)
        if not is_root:
            return job(call, [whole(array, BYTE)], timeout_s, None)
        results, targets, outputs = _outputs(place, out, array, counts)
        return job_from_arrays(place, call, [array], targets, outputs, timeout_s, results)

    def plan() -> Job[Any]:
        if is_root and not isinstance(out, list | tuple):
            raise InvalidArgumentError("in a plan, gather_v needs `out` on the root: a list of each rank's array")
        counts = [target.size // max(row_size, 1) for target in given]
        return gathering(tuple(len(array) if rank == root else count for rank, count in enumerate(counts)))

    given = _given_outputs(place, out) if is_root else []
    preamble = make_preamble(Op.GATHER, f"gather_v of {dtype_name(array.dtype)}", label, root)
    counts = np.full((1 + is_root * place.size, 1), len(array), COUNT)
    return JobWithPreamble(
        DirectJob(preamble, list(counts.view(BYTE)), timeout_s, counts[1:]),
        lambda found: gathering(tuple(memoryview(found).cast("q"))),
        plan,
    )


def scatter_v(
    place: Place,
    /,
    parts: Sequence[Any] | None,
    *,
    root: int = 0,
    out: Any = None,
    timeout: float | None = None,
    label: str | None = None,
) -> JobWithPreamble[Any]:
    """Gives `parts[rank]` of the root. Other ranks pass None, and learn its shape and dtype in the preamble."""
    root, timeout_s = checked_rank(root, "root", place.size), checked_timeout(timeout)
    arrays = _alike_parts(parts, place) if place.rank == root else []
    own_text = encoded(RowType(arrays[0].dtype, arrays[0].shape[1:])) if arrays else b""
    given = None if out is None else as_output(out, "out")

    def scattering(rows: int, row: RowType) -> Job[Any]:
        row_size, send_counts = math.prod(row.shape), tuple(map(len, arrays))
        call = make_own_counts_call(Op.SCATTER, row.dtype, row_size, label, root, send_counts, (rows,))
        result = np.empty((rows, *row.shape), row.dtype) if out is None else out
        target = checked_output(result, row.dtype, rows * row_size)
        return job_from_arrays(place, call, arrays, [target], [whole_output(target, BYTE)], timeout_s, result)

    def prepare(found: bytes) -> Job[Any]:
        rows, text_bytes, start = _PART_HEADER.unpack(found)
        if text_bytes <= len(start):
            return scattering(rows, decoded(start[:text_bytes]))
        count = -(-text_bytes // COUNT.itemsize)
        text = np.frombuffer(bytearray(own_text.ljust(count * COUNT.itemsize)), BYTE)
        sharing = job(make_preamble(Op.BROADCAST, "scatter_v", label, root, count=count), [text], timeout_s, text)

        def share_text_and_scatter(lane: Lane) -> Any:
            shared = sharing(lane)[:text_bytes].tobytes()
            return or_refuse(lane, lambda: scattering(rows, decoded(shared)))(lane)

        return share_text_and_scatter

    def plan() -> Job[Any]:
        if not arrays and given is None:
            raise InvalidArgumentError("in a plan, scatter_v needs `out` off the root, with the shape of its part")
        own = arrays[root] if arrays else _with_rows(given, "out")
        return scattering(len(own), RowType(own.dtype, own.shape[1:]))

    headers = [np.frombuffer(_PART_HEADER.pack(len(array), len(own_text), own_text), BYTE) for array in arrays]
    header = np.empty(_PART_HEADER.size, BYTE)
    preamble = make_preamble(Op.SCATTER, "scatter_v", label, root, count=_PART_HEADER.size // COUNT.itemsize)
    return JobWithPreamble(DirectJob(preamble, [*headers, header], timeout_s, header), prepare, plan)


def _preamble(
    place: Place, op: Op, name: str, own_counts: Sequence[int], timeout_s: float | None, label: str | None
) -> Job[Counts]:
    """The job that exchanges counts, and returns the one that each rank has for this rank."""
    call = make_preamble(op, name, label)

    def exchange_counts(lane: Lane) -> Counts:
        found = np.empty(place.size, COUNT)
        inputs = cut(np.array(own_counts, COUNT), BYTE, [1] * len(own_counts))
        job(call, inputs + cut(found, BYTE, [1] * place.size), timeout_s, None)(lane)
        return tuple(found.tolist())

    return exchange_counts


def _after_preamble(preamble: Job[Counts], given: Counts | None, prepare: Callable[[Counts], Job[T]]) -> Job[T]:
    """The job that runs `preamble`, and then the job that `prepare` makes from the counts.

    Counts that the user has `given` are used instead of those exchanged. If they are wrong, the call fails as a
    mismatch.
    """
    prepared = prepare(given) if given else None

    def run_both(lane: Lane) -> T:
        found = preamble(lane)
        return (prepared or or_refuse(lane, lambda: prepare(found)))(lane)

    return run_both


def _outputs(place: Place, out: Any, like: Array, counts: Counts) -> tuple[list[Any], list[Array], list[Part]]:
    """Checks or allocates `out`. Returns the user's list of results, the arrays that are written, and their parts."""
    sizes = [count * _row_size(like) for count in counts]
    if isinstance(out, list | tuple):
        pairs = zip(one_for_each(out, "out", place), sizes, strict=True)
        targets = [checked_output(each, like.dtype, size) for each, size in pairs]
        return out if isinstance(out, list) else list(out), targets, listed_outputs(targets, BYTE)
    shape = (sum(counts), *like.shape[1:])
    target = (
        np.empty(shape, like.dtype) if out is None else checked_output(as_output(out, "out"), like.dtype, sum(sizes))
    )
    try:
        rows = np.reshape(target, shape, copy=False)
    except ValueError:
        raise InvalidArgumentError(
            f"out has shape {target.shape} and strides that cannot be cut into rows; give it shape {shape}"
        ) from None
    bounds = itertools.pairwise([0, *itertools.accumulate(counts)])
    return [rows[start:stop] for start, stop in bounds], [target], cut_output(target, BYTE, sizes)


def _given_outputs(place: Place, out: Any) -> list[Array]:
    """The arrays of an `out` that is a list or one packed array, checked as far as they can be without the counts."""
    listed = one_for_each(out, "out", place) if isinstance(out, list | tuple) else [] if out is None else [out]
    return [as_output(each, "out") for each in listed]


def _alike_parts(parts: Any, place: Place) -> list[Array]:
    """An array for each rank. They may differ only in their first axis."""
    arrays = [_with_rows(part, f"parts[{index}]") for index, part in enumerate(one_for_each(parts, "parts", place))]
    first = arrays[0]
    for index, array in enumerate(arrays):
        if (array.dtype, array.shape[1:]) != (first.dtype, first.shape[1:]):
            raise InvalidArgumentError(
                f"parts[{index}] has rows of shape {array.shape[1:]} and dtype {array.dtype}, but parts[0] has "
                f"{first.shape[1:]} and {first.dtype}; parts may differ only in their first axis"
            )
    return arrays


def _with_rows(value: Any, name: str) -> Array:
    array = as_array(value, name)
    if not array.ndim:
        raise InvalidArgumentError(f"{name} has no first axis to count rows along; pass np.atleast_1d({name})")
    return array


def _row_size(array: Array) -> int:
    return math.prod(array.shape[1:])


def one_for_each(values: Any, name: str, place: Place) -> list[Any]:
    listed = list(itertools.islice(values, place.size + 1)) if isinstance(values, Iterable) else None
    if listed is None or len(listed) != place.size:
        found = f"{len(values)} entries" if hasattr(values, "__len__") else repr(values)[:100]
        raise InvalidArgumentError(f"{name} must have one entry for each of the {place.size} ranks, not {found}")
    return listed


def _checked_counts(values: Any, name: str, place: Place) -> Counts:
    counts = tuple(checked_integer(value, name) for value in one_for_each(values, name, place))
    if wrong := [count for count in counts if not 0 <= count <= _ROWS_MAX]:
        raise InvalidArgumentError(f"{name} has {wrong[0]}, but a count of rows runs from 0 to {_ROWS_MAX}")
    return counts
