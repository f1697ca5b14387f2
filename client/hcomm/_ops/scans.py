"""The prefix reduction. As in `collectives`, the function checks its arguments and returns the job."""

from typing import Any

from hcomm._ops.collectives import reduced_array, reducing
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
    array = reduced_array(x, op)
    return reducing(place, make_call(kind, array.dtype, array.size, label, op), x, array, out, timeout_s)
