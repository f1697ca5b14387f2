"""The collectives for a caller that supplies every output, and so knows every size, as `torch.distributed` does.

Parts may differ in size, as in `uneven`, but the ranks need not exchange their counts first.
"""

import math
from collections.abc import Sequence

from hcomm._ops.arrays import checked_rank
from hcomm._ops.jobs import Job, Place, make_all_to_all_call, make_call, make_counted_call
from hcomm._ops.outputs import cut_output, job_from_arrays, job_from_blocks, listed_outputs
from hcomm_proto.dtypes import BYTE, Array
from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.ops import Op


def of_lists(
    place: Place,
    op: Op,
    sources: Sequence[Array],
    targets: Sequence[Array],
    timeout_s: float | None,
    reduction: str = "",
    root: int = 0,
    label: str | None = None,
) -> Job[None]:
    """The job of a collective that has a list of arrays, one for each rank, as its input, its output or both."""
    if not sources and not targets:
        raise InvalidArgumentError(f"{op} has empty lists; give one tensor for each rank")
    arrays = [*sources, *targets]
    root, dtype = checked_rank(root, "root", place.size), arrays[0].dtype
    input_sizes, output_sizes = tuple(array.size for array in sources), tuple(array.size for array in targets)
    if any(array.dtype != dtype for array in arrays):
        raise InvalidArgumentError(f"the tensors of one {op} must all have one dtype")
    listed, (own, *_) = (
        (input_sizes, output_sizes) if op in (Op.SCATTER, Op.REDUCE_SCATTER) else (output_sizes, input_sizes)
    )
    if op is Op.ALL_TO_ALL:
        call = make_all_to_all_call(dtype, 1, label, input_sizes, output_sizes)
    elif len(set(listed)) > 1 and op in (Op.ALL_GATHER, Op.REDUCE_SCATTER):
        call = make_counted_call(op, dtype, 1, label, reduction, listed)
    else:
        call = make_call(op, dtype, own, label, reduction, root)
    call.check_fits(place.size)
    expected = call.part_bytes(place.rank, place.size)
    found = tuple(array.nbytes for array in sources), tuple(array.nbytes for array in targets)
    if found != expected or (op is Op.ALL_TO_ALL and input_sizes[place.rank] != output_sizes[place.rank]):
        raise InvalidArgumentError(
            f"{op} on {place.size} ranks cannot take inputs of {list(input_sizes)} elements and outputs of "
            f"{list(output_sizes)}; give one tensor for each rank, each of the size that is sent"
        )
    return job_from_arrays(place, call, sources, targets, listed_outputs(targets, call.wire_dtype), timeout_s, None)


def all_to_all_rows(
    place: Place,
    source: Array,
    target: Array,
    input_rows: Sequence[int],
    output_rows: Sequence[int],
    timeout_s: float | None,
) -> Job[None]:
    """The job of an all-to-all between two arrays, each split along its first axis.

    Rank `r` is sent `input_rows[r]` rows, and sends `output_rows[r]`. An empty list means equal shares.
    """
    input_sizes, output_sizes = _split_sizes(place, source, input_rows), _split_sizes(place, target, output_rows)
    if source.dtype != target.dtype or input_sizes[place.rank] != output_sizes[place.rank]:
        raise InvalidArgumentError(
            f"this rank sends itself {input_sizes[place.rank]} elements of {source.dtype}, but expects "
            f"{output_sizes[place.rank]} of {target.dtype}"
        )
    call = make_all_to_all_call(source.dtype, 1, None, input_sizes, output_sizes)
    return job_from_blocks(
        place, call, source, input_sizes, target, cut_output(target, BYTE, output_sizes), timeout_s, None
    )


def _split_sizes(place: Place, array: Array, rows: Sequence[int]) -> tuple[int, ...]:
    """The number of elements in each rank's share of `array`."""
    length = len(array) if array.ndim else -1
    rows = rows or [length // place.size] * place.size
    if len(rows) != place.size or sum(rows) != length or min(rows) < 0:
        raise InvalidArgumentError(
            f"a tensor of shape {array.shape} cannot be split into rows of {list(rows)} for {place.size} ranks"
        )
    return tuple(count * math.prod(array.shape[1:]) for count in rows)
