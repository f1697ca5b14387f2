"""`Communicator.explain`: what the daemon says of a collective's algorithm, and what a plan would need for it."""

import dataclasses
import itertools

from numpy.typing import DTypeLike

from hcomm._ops.arrays import checked_dtype, checked_integer
from hcomm._ops.jobs import make_call
from hcomm._plans import steps
from hcomm._state.state import CommunicatorState
from hcomm_proto.collective.call import find_op
from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.ops import REDUCING_OPS, SINGLE_PART_OPS, Op
from hcomm_proto.session import Explanation, Reach


def explain(state: CommunicatorState, op: str, nbytes: int, dtype: DTypeLike) -> Explanation:
    state.queue.check_open()
    collective, element = find_op(op), checked_dtype(dtype)
    if not 0 <= checked_integer(nbytes, "nbytes") < 1 << 62:
        raise InvalidArgumentError(f"nbytes={nbytes} is not the size of an array")
    reduction = "" if collective not in REDUCING_OPS else "max" if element.kind == "b" else "sum"
    count = int(nbytes) // max(element.itemsize, 1)
    call = make_call(collective, None if collective is Op.BARRIER else element, count, None, reduction)
    staged_bytes = sum(map(steps.aligned, itertools.chain(*call.part_bytes(*state.place))))
    is_staged = nbytes <= steps.SMALL_BYTES_MAX and (
        collective is Op.ALL_REDUCE or state.session.reach is not Reach.EVERYTHING
    )
    return dataclasses.replace(
        state.session.explain(call),
        scratch_bytes=is_staged * (steps.aligned(int(nbytes)) if collective in SINGLE_PART_OPS else staged_bytes),
        helper_streams=steps.helper_streams_for(call),
    )
