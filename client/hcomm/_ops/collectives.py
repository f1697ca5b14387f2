"""The collectives whose parts are all of one size.

Each function checks its arguments and returns the job that runs the call. Its docstring tells what that job does.
"""

from typing import Any

import numpy as np

from hcomm._ops import integers
from hcomm._ops.arrays import SCALAR_TYPES, as_array, as_output, checked_output, checked_rank, same_elements, whole
from hcomm._ops.jobs import Job, Place, job, make_call
from hcomm._ops.outputs import cut_output, job_from_arrays, job_from_blocks, whole_output, writing_job
from hcomm_proto.collective.call import Call
from hcomm_proto.config.settings import checked_timeout
from hcomm_proto.dtypes import WIDE, Array
from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.ops import Op


def all_reduce(
    place: Place, /, x: Any, *, op: str = "sum", out: Any = None, timeout: float | None = None, label: str | None = None
) -> Job[Any]:
    """Reduces `x` over all ranks: in place, or into `out`. A scalar gives a new scalar."""
    array = reduced_array(x, op)
    call = make_call(Op.ALL_REDUCE, array.dtype, array.size, label, op)
    return reducing(place, call, x, array, out, checked_timeout(timeout))


def reduce(
    place: Place,
    /,
    x: Any,
    *,
    root: int = 0,
    op: str = "sum",
    out: Any = None,
    timeout: float | None = None,
    label: str | None = None,
) -> Job[Any]:
    """As `all_reduce`, but only `root` gets the result. Other ranks get None, and keep `x`."""
    array, timeout_s = reduced_array(x, op), checked_timeout(timeout)
    call = make_call(Op.REDUCE, array.dtype, array.size, label, op, checked_rank(root, "root", place.size))
    if place.rank == call.root:
        return reducing(place, call, x, array, out, timeout_s)
    return job(call, [whole(array, call.wire_dtype)], timeout_s, None)


def broadcast(
    place: Place, /, x: Any, *, root: int = 0, timeout: float | None = None, label: str | None = None
) -> Job[Any]:
    """Overwrites `x` with the root's. A scalar gives a new scalar."""
    root, is_scalar = checked_rank(root, "root", place.size), isinstance(x, SCALAR_TYPES)
    array = as_array(x, "x") if place.rank == root or is_scalar else as_output(x, "x")
    call = make_call(Op.BROADCAST, array.dtype, array.size, label, "", root)
    if place.rank == root:
        running = job(call, [whole(array, call.wire_dtype)], checked_timeout(timeout), x)
    else:
        running = writing_job(place, call, [], [whole_output(array, call.wire_dtype)], checked_timeout(timeout), x)
    return _giving_scalar(running, x, array) if is_scalar else running


def all_gather(
    place: Place, /, x: Any, *, out: Any = None, timeout: float | None = None, label: str | None = None
) -> Job[Any]:
    """Gives every rank's `x`, in an array of shape `(size, *x.shape)`."""
    array = as_array(x, "x")
    call = make_call(Op.ALL_GATHER, array.dtype, array.size, label)
    return _gathering(place, call, array, out, checked_timeout(timeout))


def gather(
    place: Place, /, x: Any, *, root: int = 0, out: Any = None, timeout: float | None = None, label: str | None = None
) -> Job[Any]:
    """As `all_gather`, but only `root` gets the result. Other ranks get None."""
    array, timeout_s = as_array(x, "x"), checked_timeout(timeout)
    call = make_call(Op.GATHER, array.dtype, array.size, label, "", checked_rank(root, "root", place.size))
    if place.rank == call.root:
        return _gathering(place, call, array, out, timeout_s)
    return job(call, [whole(array, call.wire_dtype)], timeout_s, None)


def scatter(
    place: Place, /, x: Any, *, root: int = 0, out: Any, timeout: float | None = None, label: str | None = None
) -> Job[Any]:
    """Fills `out` with block `rank` of the root's `x`. Other ranks pass None for `x`."""
    root, timeout_s = checked_rank(root, "root", place.size), checked_timeout(timeout)
    if place.rank == root:
        array = as_array(x, "x")
        call = make_call(Op.SCATTER, array.dtype, _block_size(array, place), label, "", root)
        return _scattering(place, call, array, out, timeout_s)
    target = as_output(out, "out")
    call = make_call(Op.SCATTER, target.dtype, target.size, label, "", root)
    return writing_job(place, call, [], [whole_output(target, call.wire_dtype)], timeout_s, out)


def reduce_scatter(
    place: Place, /, x: Any, *, op: str = "sum", out: Any = None, timeout: float | None = None, label: str | None = None
) -> Job[Any]:
    """Cuts the first axis into `size` blocks, and gives block `rank` reduced over all ranks."""
    array = as_array(x, "x")
    call = make_call(Op.REDUCE_SCATTER, array.dtype, _block_size(array, place), label, op)
    out = np.empty((len(array) // place.size, *array.shape[1:]), array.dtype) if out is None else out
    return _scattering(place, call, array, out, checked_timeout(timeout))


def all_to_all(
    place: Place, /, x: Any, *, out: Any = None, timeout: float | None = None, label: str | None = None
) -> Job[Any]:
    """Cuts the first axis into `size` blocks. Block `r` of the result is block `rank` of rank `r`'s `x`."""
    array, timeout_s = as_array(x, "x"), checked_timeout(timeout)
    call = make_call(Op.ALL_TO_ALL, array.dtype, _block_size(array, place), label)
    out = np.empty(array.shape, array.dtype) if out is None else out
    target, sizes = checked_output(out, array.dtype, array.size), [call.count] * place.size
    outputs = cut_output(target, call.wire_dtype, sizes)
    return job_from_blocks(place, call, array, sizes, target, outputs, timeout_s, out)


def barrier(place: Place, /, *, timeout: float | None = None, label: str | None = None) -> Job[None]:
    """Ends once every rank has called it."""
    return job(make_call(Op.BARRIER, None, 0, label), [], checked_timeout(timeout), None)


def reduced_array(x: Any, reduction: Any) -> Array:
    """The array that stands for the user's `x` in a reduction."""
    return integers.widen(x) if integers.is_widened(x, reduction) else as_array(x, "x")


def reducing(place: Place, call: Call, x: Any, array: Array, out: Any, timeout_s: float | None) -> Job[Any]:
    """The job of a rank that gets a reduction's result. `array` is from `reduced_array`."""
    if array is not x and array.dtype is WIDE:
        return integers.giving_int(job(call, [array, array], timeout_s, None), array, out)
    if out is None:
        is_scalar = array is not x and isinstance(x, SCALAR_TYPES)
        part = whole_output(array if is_scalar else as_output(x, "x"), call.wire_dtype)
        running = writing_job(place, call, [part], [part], timeout_s, x)
        return _giving_scalar(running, x, array) if is_scalar else running
    target = checked_output(out, array.dtype, array.size)
    output = whole_output(target, call.wire_dtype)
    if np.may_share_memory(array, target) and same_elements(array, target):
        return writing_job(place, call, [output], [output], timeout_s, out)
    return job_from_arrays(place, call, [array], [target], [output], timeout_s, out)


def _gathering(place: Place, call: Call, array: Array, out: Any, timeout_s: float | None) -> Job[Any]:
    """The job of a rank that gets every rank's array."""
    out = np.empty((place.size, *array.shape), array.dtype) if out is None else out
    target = checked_output(out, array.dtype, place.size * array.size)
    outputs = cut_output(target, call.wire_dtype, [array.size] * place.size)
    own = outputs[place.rank]
    if isinstance(own, np.ndarray) and np.may_share_memory(array, own) and same_elements(array, own):
        return job(call, [own, *outputs], timeout_s, out)
    return job_from_arrays(place, call, [array], [target], outputs, timeout_s, out)


def _scattering(place: Place, call: Call, array: Array, out: Any, timeout_s: float | None) -> Job[Any]:
    """The job of a rank that gives a block of `array` to each rank, and gets one block."""
    target, sizes = checked_output(out, array.dtype, call.count), [call.count] * place.size
    output = whole_output(target, call.wire_dtype)
    return job_from_blocks(place, call, array, sizes, target, [output], timeout_s, out)


def _block_size(array: Array, place: Place) -> int:
    """The number of elements in each block, when the first axis is divided equally among the ranks."""
    if not array.ndim or len(array) % place.size:
        raise InvalidArgumentError(
            f"x has shape {array.shape}, but its first axis must divide into {place.size} equal blocks, one for each "
            "rank; pad it, or use the _v form"
        )
    return array.size // place.size


def _giving_scalar(running: Job[Any], x: Any, array: Array) -> Job[Any]:
    """Wraps a job so that it returns the one element of `array`, as the kind of scalar that `x` is."""

    def run_scalar(lane: Any) -> Any:
        running(lane)
        return array[()] if isinstance(x, np.generic) else array.item()

    return run_scalar
