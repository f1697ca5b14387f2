"""Which element types can be reduced, and how."""

from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from hcomm_proto.errors import InvalidArgumentError, NotSupportedError
from hcomm_proto.ops import REDUCTIONS

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]

BYTE: DType = np.dtype(np.uint8)
# The 128-bit integer in which a Python int is added or multiplied. `Call` in v1/common.proto explains it.
WIDE_NAME = "int128"
WIDE: DType = np.dtype([("int128_low", np.uint64), ("int128_high", np.int64)])
WIDE_REDUCTIONS = ("sum", "prod")

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_FLOATS = ["float16", "bfloat16", "float32", "float64"]
_COMPLEXES = ["complex64", "complex128"]
FLOATING_DTYPES = frozenset(_FLOATS + _COMPLEXES)

_REDUCTIONS_BY_DTYPE = {
    **dict.fromkeys(_INTEGERS, ("sum", "prod", "min", "max", "band", "bor", "bxor")),
    **dict.fromkeys(_FLOATS, ("sum", "prod", "min", "max", "avg")),
    **dict.fromkeys(_COMPLEXES, ("sum", "avg")),
    "bool": ("min", "max", "band", "bor", "bxor"),
}


def find_dtype(name: Any) -> DType:
    """As `np.dtype`, but it also knows bfloat16. That needs ml_dtypes, a slow import that is put off until then."""
    if isinstance(name, str) and "bfloat16" in name:
        import ml_dtypes  # noqa: F401

    element: DType = np.dtype(name)
    return element


def reducible_dtype(name: str, reduction: str) -> DType:
    """The dtype called `name`, if `reduction` applies to it."""
    if reduction not in REDUCTIONS:
        raise InvalidArgumentError(f"op={reduction!r} is not a reduction; use one of {', '.join(REDUCTIONS)}")
    if name not in _REDUCTIONS_BY_DTYPE:
        raise NotSupportedError(
            f"dtype {name} cannot be reduced; convert the array to one of {', '.join(_REDUCTIONS_BY_DTYPE)}, "
            "in this machine's byte order"
        )
    if reduction not in (allowed := _REDUCTIONS_BY_DTYPE[name]):
        raise NotSupportedError(f"op={reduction!r} does not apply to dtype {name}, which takes {', '.join(allowed)}")
    return find_dtype(name)


@lru_cache(maxsize=256)
def dtype_name(dtype: DType) -> str:
    """The name that ranks compare. It includes the byte order where that is not the machine's."""
    if dtype.hasobject:
        raise NotSupportedError(
            f"dtype {dtype} holds Python objects, which have no fixed bytes; use broadcast_object or all_gather_object"
        )
    return WIDE_NAME if dtype == WIDE else str(dtype)
