"""Sums and products of Python ints, which must not wrap round as int64 does.

An int goes to the engine as one 128-bit element, which matches an int64 on the other ranks. `Call` in v1/common.proto
describes that element, and how it shows an overflow.
"""

from typing import Any

import numpy as np

from hcomm._ops.arrays import checked_output
from hcomm._ops.jobs import Job
from hcomm_proto.dtypes import WIDE, WIDE_REDUCTIONS, Array
from hcomm_proto.errors import InvalidArgumentError

_HALF = 1 << 64
_INT64_MAX = (1 << 63) - 1
# A value from here on has overflowed, and only its low half is right.
_OVERFLOWED = _INT64_MAX * _HALF
_LEAST = -(1 << 127)


def is_widened(x: Any, reduction: Any) -> bool:
    """Whether `x` is a Python int that `reduction` could take beyond int64."""
    return (
        isinstance(x, int) and not isinstance(x, bool) and isinstance(reduction, str) and reduction in WIDE_REDUCTIONS
    )


def widen(value: int) -> Array:
    """A new array that holds `value`. One that is too large is marked, not refused, so that every rank hears of it."""
    if not _LEAST <= value < _OVERFLOWED:
        value = _OVERFLOWED + value % _HALF
    return np.frombuffer(bytearray(value.to_bytes(WIDE.itemsize, "little", signed=True)), WIDE)


def exact_value(wide: Array) -> int:
    if (value := int.from_bytes(wide.tobytes(), "little", signed=True)) >= _OVERFLOWED:
        raise InvalidArgumentError(
            "an int, or a sum or product of the ranks' ints, does not fit in 128 bits; "
            "get the ints with all_gather_object, and combine them in Python"
        )
    return value


def giving_int(running: Job[Any], wide: Array, out: Any) -> Job[Any]:
    """Wraps a job that leaves its result in `wide`, so that it returns that as an int, or writes it to `out`."""
    target = None if out is None else checked_output(out, np.dtype(np.int64), 1)

    def run_int(lane: Any) -> Any:
        running(lane)
        value = exact_value(wide)
        if target is None:
            return value
        if not -_INT64_MAX - 1 <= value <= _INT64_MAX:
            raise InvalidArgumentError(
                f"the result is {value}, which the int64 of `out` cannot hold; leave `out` out, to get a Python int"
            )
        target[...] = value
        return out

    return run_int
