"""The arithmetic of reductions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hcomm_proto.dtypes import BFLOAT16, Array, DType

Kernel = Callable[..., Any]  # (left, right, out=target). The target may be either operand.

_BLOCK_ELEMENTS = 1 << 18  # Bounds NumPy's temporaries.
_FEW_ELEMENTS_MAX = 16  # Python goes through these sooner than NumPy gets started.
_KERNELS: dict[str, Kernel] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
# NumPy adds these one element at a time. From this many elements on, a call to numkong is worth its overhead.
_SIMD_ELEMENTS_MIN: dict[DType, int] = {np.dtype(np.float16): 64, BFLOAT16: 4096}


def kernel_for(reduction: str, dtype: DType, length: int) -> Kernel:
    """For blocks of about `length` elements. Whichever it is, the rounding is NumPy's."""
    kernel = _KERNELS.get(reduction, np.add)
    if kernel is np.add and length >= _SIMD_ELEMENTS_MIN.get(dtype, math.inf):
        import numkong  # It loads an OpenMP runtime, which most programs can do without.

        return numkong.add
    return kernel


def divide(values: Array, divisor: int) -> None:
    # Half-precision types cannot even hold the divisor exactly.
    np.divide(values, divisor, out=values, dtype=np.float32 if values.itemsize == 2 else None, casting="unsafe")


def nan_unifier(length: int) -> Callable[[Array], None]:
    """`unify_nans` for arrays of up to that length, by the quickest way."""
    return _unify_few_nans if length <= _FEW_ELEMENTS_MAX else unify_nans


def _unify_few_nans(values: Array) -> None:
    if (total := sum(values.tolist())) != total:
        unify_nans(values)


def unify_nans(values: Array) -> None:
    """Gives every NaN the same bits. Which operand's payload survives depends on NumPy's choice of loop."""
    if not len(values):
        return
    if values.dtype.kind == "c":
        values = values.view(values.real.dtype)
    largest = values.item(values.argmax())  # The quickest way that NumPy has to find a NaN.
    if largest != largest:
        for start in range(0, len(values), _BLOCK_ELEMENTS):
            block = values[start : start + _BLOCK_ELEMENTS]
            block[np.isnan(block)] = np.nan
