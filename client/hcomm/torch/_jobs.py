"""torch's collectives as jobs. It gives each part as a tensor of its own, and knows every size beforehand."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from hcomm._ops import uneven
from hcomm._ops.arrays import checked_rank, cut, whole
from hcomm._ops.jobs import Job, Place, apart, make_call, or_refuse
from hcomm._ops.outputs import cut_output, listed_outputs, run_all, writing_job
from hcomm.torch._tensors import view
from hcomm_proto.dtypes import BYTE, Array
from hcomm_proto.errors import InvalidArgumentError, NotSupportedError
from hcomm_proto.ops import Op
from hcomm_proto.session import Lane


def in_turn(jobs: Sequence[Job[Any]]) -> Job[Any]:
    return jobs[0] if len(jobs) == 1 else lambda lane: run_all(partial(each, lane) for each in jobs)


def unless_resized(queued: Job[Any], tensors: Sequence[Any]) -> Job[Any]:
    """A job holds addresses, and resizing a storage frees what they point to. `tensors` may have lists in it."""
    places = [(storage, storage.data_ptr(), storage.nbytes()) for storage in _storages(tensors)]

    def checked() -> Job[Any]:
        if any((storage.data_ptr(), storage.nbytes()) != (address, size) for storage, address, size in places):
            raise InvalidArgumentError("a tensor was resized while its call was queued; wait for the call first")
        return queued

    return lambda lane: or_refuse(lane, checked)(lane)


def _storages(tensors: Sequence[Any]) -> Iterator[Any]:
    for each in tensors:
        if isinstance(each, list | tuple):
            yield from _storages(each)
        elif each is not None and not each.is_sparse and each.numel():
            yield each.untyped_storage()


def of_lists(
    place: Place,
    op: Op,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    timeout_s: float | None,
    reduction: str = "",
    root: int = 0,
) -> Job[None]:
    """For an op with a list of tensors, one for each rank, on one side or both."""
    if not inputs and not outputs:
        raise InvalidArgumentError(f"{op} has empty lists; give one tensor for each rank")
    sources, targets = [view(tensor) for tensor in inputs], [view(tensor) for tensor in outputs]
    root, dtype = checked_rank(root, "root", place.size), (sources + targets)[0].dtype
    given, taken = tuple(array.size for array in sources), tuple(array.size for array in targets)
    if any(array.dtype != dtype for array in sources + targets):
        raise InvalidArgumentError(f"the tensors of one {op} must all have one dtype")
    listed, (own, *_) = (given, taken) if op in (Op.SCATTER, Op.REDUCE_SCATTER) else (taken, given)
    if op is Op.ALL_TO_ALL:
        call = make_call(op, dtype, 1, None, "", 0, (), given, taken)
    elif len(set(listed)) > 1 and op in (Op.ALL_GATHER, Op.REDUCE_SCATTER):
        call = make_call(op, dtype, 1, None, reduction, 0, listed)
    else:
        call = make_call(op, dtype, own, None, reduction, root)
    call.check_fits(place.size)
    due = call.part_bytes(place.rank, place.size)
    found = tuple(array.nbytes for array in sources), tuple(array.nbytes for array in targets)
    if found != due or (op is Op.ALL_TO_ALL and given[place.rank] != taken[place.rank]):
        raise InvalidArgumentError(
            f"{op} on {place.size} ranks cannot take inputs of {list(given)} elements and outputs of {list(taken)}; "
            "give one tensor for each rank, each of the size that is sent"
        )
    parts = listed_outputs(targets, call.wire_dtype)
    return apart(
        sources,
        targets,
        lambda *xs: writing_job(place, call, [whole(x, call.wire_dtype) for x in xs], parts, timeout_s, None),
    )


def all_to_all_single(
    place: Place,
    output: Any,
    tensor: Any,
    output_rows: Sequence[int],
    input_rows: Sequence[int],
    timeout_s: float | None,
) -> Job[None]:
    source, target = view(tensor), view(output)
    given, taken = _split_sizes(place, source, input_rows), _split_sizes(place, target, output_rows)
    if source.dtype != target.dtype or given[place.rank] != taken[place.rank]:
        raise InvalidArgumentError(
            f"this rank sends itself {given[place.rank]} elements of {source.dtype}, but expects {taken[place.rank]} "
            f"of {target.dtype}"
        )
    call = make_call(Op.ALL_TO_ALL, source.dtype, 1, None, "", 0, (), given, taken)
    parts = cut_output(target, BYTE, taken)
    return apart([source], [target], lambda x: writing_job(place, call, cut(x, BYTE, given), parts, timeout_s, None))


def sparse_all_reduce(place: Place, tensor: Any, reduction: str, timeout_s: float | None) -> Job[None]:
    """Every rank gathers all entries, and adds them up in rank order."""
    if reduction != "sum":
        raise NotSupportedError("a sparse all_reduce can only sum; pass a dense tensor")
    label = f"sparse {tuple(tensor.shape)}"[:100]

    def run(lane: Lane) -> None:
        own = tensor.detach().coalesce()
        gathered = []
        for rows in (own.indices().T, own.values()):
            arrays = uneven.all_gather_v(place, view(rows), timeout=timeout_s, label=label)(lane)
            gathered.append(rows.new_empty((sum(map(len, arrays)), *rows.shape[1:])))
            np.concatenate(arrays, out=view(gathered[-1]))
        with torch.no_grad():
            total = torch.sparse_coo_tensor(gathered[0].T, gathered[1], tensor.shape, check_invariants=False)
            tensor.copy_(total.coalesce())

    return run


def _split_sizes(place: Place, array: Array, rows: Sequence[int]) -> tuple[int, ...]:
    length = len(array) if array.ndim else -1
    rows = rows or [length // place.size] * place.size
    if len(rows) != place.size or sum(rows) != length or min(rows) < 0:
        raise InvalidArgumentError(
            f"a tensor of shape {array.shape} cannot be split into rows of {list(rows)} for {place.size} ranks"
        )
    return tuple(count * math.prod(array.shape[1:]) for count in rows)
