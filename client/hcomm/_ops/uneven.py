"""The collectives whose parts differ in size, and those that send Python objects.

Each function checks its arguments and returns the job that runs the call. Where counts are optional, the ranks always
exchange them first, since no rank knows whether another left them out. That exchange is the call's preamble, and shares
its sequence number.
"""

import itertools
import math
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from hcomm._ops.arrays import as_array, as_output, checked_integer, checked_output, checked_rank, cut
from hcomm._ops.jobs import Job, Place, job, make_all_to_all_call, make_call, make_counted_call, or_refuse
from hcomm._ops.outputs import cut_output, job_from_arrays, job_from_blocks, listed_outputs, whole_output
from hcomm_proto.collective.parts import Part
from hcomm_proto.config.settings import checked_timeout
from hcomm_proto.dtypes import BYTE, Array, DType, dtype_name
from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.ops import Op
from hcomm_proto.session import Lane

T = TypeVar("T")
Counts = tuple[int, ...]

_ROWS_MAX = 1 << 48
_COUNT: DType = np.dtype(np.int64)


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
    return _gather_rows(place, "all_gather_v", _with_rows(x, "x"), counts, out, checked_timeout(timeout), label)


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
    arrays = [_with_rows(part, f"parts[{index}]") for index, part in enumerate(_one_for_each(parts, "parts", place))]
    timeout_s, first = checked_timeout(timeout), arrays[0]
    for index, array in enumerate(arrays):
        if (array.dtype, array.shape[1:]) != (first.dtype, first.shape[1:]):
            raise InvalidArgumentError(
                f"parts[{index}] has rows of shape {array.shape[1:]} and dtype {array.dtype}, but parts[0] has "
                f"{first.shape[1:]} and {first.dtype}; parts may differ only in their first axis"
            )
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


def broadcast_object(
    place: Place, /, obj: Any, *, root: int = 0, timeout: float | None = None, label: str | None = None
) -> Job[Any]:
    """Gives the root's `obj`, through pickle."""
    root, timeout_s = checked_rank(root, "root", place.size), checked_timeout(timeout)
    pickled = _pickled(obj if place.rank == root else None)
    preamble = make_call(Op.BROADCAST, _COUNT, 1, label, "", root, (), (), (), "broadcast_object")

    def run_both(lane: Lane) -> Any:
        size_bytes = np.array([len(pickled)], _COUNT)
        job(preamble, [size_bytes.view(BYTE)], timeout_s, None)(lane)
        data = pickled if place.rank == root else or_refuse(lane, lambda: np.empty(size_bytes.item(), BYTE))
        job(make_call(Op.BROADCAST, BYTE, len(data), label, "", root), [data], timeout_s, None)(lane)
        return obj if place.rank == root else pickle.loads(data.data)

    return run_both


def all_gather_object(
    place: Place, /, obj: Any, *, timeout: float | None = None, label: str | None = None
) -> Job[list[Any]]:
    """Gives a list of every rank's `obj`, through pickle."""
    gathering = _gather_rows(place, "all_gather_object", _pickled(obj), None, None, checked_timeout(timeout), label)
    return lambda lane: [pickle.loads(data.data) for data in gathering(lane)]


def _gather_rows(
    place: Place, name: str, array: Array, counts: Any, out: Any, timeout_s: float | None, label: str | None
) -> Job[list[Any]]:
    def prepare(rows: Counts) -> Job[list[Any]]:
        call = make_counted_call(Op.ALL_GATHER, array.dtype, _row_size(array), label, "", rows)
        results, targets, outputs = _outputs(place, out, array, rows)
        return job_from_arrays(place, call, [array], targets, outputs, timeout_s, results)

    given = None if counts is None else _checked_counts(counts, "counts", place)
    if given and given[place.rank] != len(array):
        raise InvalidArgumentError(f"counts[{place.rank}]={given[place.rank]}, but this rank's x has {len(array)} rows")
    preamble = _preamble(place, Op.ALL_GATHER, f"{name} of {dtype_name(array.dtype)}", [len(array)], timeout_s, label)
    return _after_preamble(preamble, given, prepare)


def _preamble(
    place: Place, op: Op, name: str, own_counts: Sequence[int], timeout_s: float | None, label: str | None
) -> Job[Counts]:
    """The job that exchanges counts, and returns the one that each rank has for this rank."""
    call = make_call(op, _COUNT, 1, label, "", 0, (), (), (), name)

    def exchange_counts(lane: Lane) -> Counts:
        found = np.empty(place.size, _COUNT)
        inputs = cut(np.array(own_counts, _COUNT), BYTE, [1] * len(own_counts))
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
        pairs = zip(_one_for_each(out, "out", place), sizes, strict=True)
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


def _with_rows(value: Any, name: str) -> Array:
    array = as_array(value, name)
    if not array.ndim:
        raise InvalidArgumentError(f"{name} has no first axis to count rows along; pass np.atleast_1d({name})")
    return array


def _row_size(array: Array) -> int:
    return math.prod(array.shape[1:])


def _one_for_each(values: Any, name: str, place: Place) -> list[Any]:
    listed = list(itertools.islice(values, place.size + 1)) if isinstance(values, Iterable) else None
    if listed is None or len(listed) != place.size:
        found = f"{len(values)} entries" if hasattr(values, "__len__") else repr(values)[:100]
        raise InvalidArgumentError(f"{name} must have one entry for each of the {place.size} ranks, not {found}")
    return listed


def _checked_counts(values: Any, name: str, place: Place) -> Counts:
    counts = tuple(checked_integer(value, name) for value in _one_for_each(values, name, place))
    if wrong := [count for count in counts if not 0 <= count <= _ROWS_MAX]:
        raise InvalidArgumentError(f"{name} has {wrong[0]}, but a count of rows runs from 0 to {_ROWS_MAX}")
    return counts


def _pickled(obj: Any) -> Array:
    try:
        return np.frombuffer(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), BYTE)
    except Exception as error:
        raise InvalidArgumentError(f"obj, a {type(obj).__name__}, cannot be pickled: {error}") from error
