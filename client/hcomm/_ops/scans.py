"""The prefix reduction. As in `collectives`, the function checks its arguments and returns the job."""

from typing import Any

from hcomm._ops.arrays import as_array
from hcomm._ops.collectives import reducing
from hcomm._ops.integers import INT64, exact_reduction, is_integer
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
    kind, timeout_s = Op.EXCLUSIVE_SCAN if exclusive else Op.SCAN, checked_timeout(timeout)
    if is_integer(x):
        rank_count = place.rank + (not exclusive)
        return exact_reduction(place, make_call(kind, INT64, 1, label, op), x, out, timeout_s, rank_count)
    array = as_array(x, "x")
    return reducing(place, make_call(kind, array.dtype, array.size, label, op), x, array, out, timeout_s)
