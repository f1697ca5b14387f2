"""The prefix reduction. As in `collectives`, the function checks its arguments and returns the job."""

from typing import Any

from hcomm._ops.arrays import as_array
from hcomm._ops.collectives import _reduction
from hcomm._ops.jobs import Job, Place, make_call
from hcomm_proto.config.settings import checked_timeout
from hcomm_proto.ops import Op


def scan(
    place: Place,
    /,
    x: Any,
    *,
    op: str = "sum",
    exclusive: bool = False,
    out: Any = None,
    timeout: float | None = None,
    label: str | None = None,
) -> Job[Any]:
    """As `all_reduce`, over ranks 0 to this one, or with `exclusive` over those before it."""
    array = as_array(x, "x")
    call = make_call(Op.EXCLUSIVE_SCAN if exclusive else Op.SCAN, array.dtype, array.size, label, op)
    return _reduction(place, call, x, array, out, checked_timeout(timeout))
