"""The arithmetic of reductions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hcomm_proto.dtypes import Array

Kernel = Callable[..., Any]  # (left, right, out=target). The target may be either operand.

_BLOCK_ELEMENTS = 1 << 18  # Bounds NumPy's temporaries.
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


def kernel_for(reduction: str) -> Kernel:
    return _KERNELS.get(reduction, np.add)


def divide(values: Array, divisor: int) -> None:
    # Half-precision types cannot even hold the divisor exactly.
    np.divide(values, divisor, out=values, dtype=np.float32 if values.itemsize == 2 else None, casting="unsafe")


def unify_nans(values: Array) -> None:
    """Gives every NaN the same bits. Which operand's payload survives depends on NumPy's choice of loop."""
    if values.dtype.kind == "c":
        values = values.view(values.real.dtype)
    largest = values.item(values.argmax())  # The quickest way that NumPy has to find a NaN.
    if largest != largest:
        for start in range(0, len(values), _BLOCK_ELEMENTS):
            block = values[start : start + _BLOCK_ELEMENTS]
            block[np.isnan(block)] = np.nan
