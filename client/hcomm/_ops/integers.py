"""Scans of Python ints, which must not wrap round as int64 does.

The ranks gather each other's ints, and each works out its result in Python. A NumPy int64 scalar makes the same calls,
so that ranks may mix the two, but its own result wraps round.

`all_reduce` and `reduce` cannot work so. There an int must match another rank's int64 array, which makes no such calls.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from hcomm._ops.arrays import checked_output
from hcomm._ops.jobs import Job, Place
from hcomm_proto.collective.call import Call
from hcomm_proto.dtypes import BYTE, Array, DType
from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.ops import Op
from hcomm_proto.session import Lane

INT64: DType = np.dtype(np.int64)

_INT64_MIN, _INT64_MAX = -(1 << 63), (1 << 63) - 1
_INTEGER_TYPES = (int, np.int64, np.longlong)
# Each reduction's function, and its result for no ranks, which is that of int64.
_REDUCTIONS: dict[str, tuple[Callable[[int, int], int], int]] = {
    "sum": (operator.add, 0),
    "prod": (operator.mul, 1),
    "min": (min, _INT64_MAX),
    "max": (max, _INT64_MIN),
    "band": (operator.and_, -1),
    "bor": (operator.or_, 0),
    "bxor": (operator.xor, 0),
}


def is_integer(x: Any) -> bool:
    return type(x) is int or (isinstance(x, _INTEGER_TYPES) and not isinstance(x, bool))


def exact_reduction(place: Place, call: Call, x: Any, out: Any, timeout_s: float | None, rank_count: int) -> Job[Any]:
    """The job that reduces the integers of the first `rank_count` ranks. `call` describes it as one of an int64."""
    deliver = _delivery(x, out)
    return lambda lane: deliver(_reduced(call, _gather_integers(lane, place, call, int(x), timeout_s)[:rank_count]))


def _fits(value: Any) -> bool:
    return _INT64_MIN <= int(value) <= _INT64_MAX


def _reduced(call: Call, values: list[int]) -> int:
    function, identity = _REDUCTIONS[call.reduction]
    return functools.reduce(function, values) if values else identity


def _delivery(x: Any, out: Any) -> Callable[[int], Any]:
    """The function that turns the exact result into what the call returns: a scalar like `x`, or `out`."""
    if out is None and isinstance(x, int):
        return int
    target = None if out is None else checked_output(out, INT64, 1)

    def deliver(result: int) -> Any:
        if isinstance(x, int) and not _fits(result):
            raise InvalidArgumentError(
                f"the result has {result.bit_length()} bits and a sign, which the int64 of `out` cannot hold; "
                "leave `out` out, to get a Python int"
            )
        wrapped = (result - _INT64_MIN) % (1 << 64) + _INT64_MIN
        if target is None:
            return type(x)(wrapped)
        target[...] = wrapped
        return out

    return deliver


def _gather_integers(lane: Lane, place: Place, call: Call, value: int, timeout_s: float | None) -> list[int]:
    """Every rank's `value`. It takes one call, and a second if any of them is beyond int64."""

    def gather(own: Array) -> Array:
        rows = np.empty((place.size, len(own)), BYTE)
        lane.run(_gathering_call(call, len(own)), [own, *rows], timeout_s)
        return rows

    length_and_value = np.array([0, value] if _fits(value) else [value.bit_length() // 8 + 1, 0], INT64)
    lengths_and_values: list[int] = gather(length_and_value.view(BYTE)).view(INT64).ravel().tolist()
    if not (length_bytes := max(lengths_and_values[::2])):
        return lengths_and_values[1::2]
    rows = gather(np.frombuffer(value.to_bytes(length_bytes, signed=True), BYTE))
    return [int.from_bytes(row.tobytes(), signed=True) for row in rows]


@functools.lru_cache(maxsize=256)
def _gathering_call(call: Call, size_bytes: int) -> Call:
    """Its dtype names the user's call, so that it matches only the same one, and errors show which that was."""
    return Call(Op.ALL_GATHER, f"int for {call.op} with op={call.reduction}", size_bytes, 1, label=call.label)
