"""From what users pass to the parts that the engine takes."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hcomm_proto.collective.parts import Part, StridedPart
from hcomm_proto.dtypes import BYTE, Array, DType, dtype_name, find_dtype
from hcomm_proto.errors import InvalidArgumentError, NotSupportedError

SCALAR_TYPES = (int, float, complex, np.generic)


def as_array(value: Any, name: str) -> Array:
    """A view of the caller's memory. A scalar gives a new array."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise NotSupportedError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(...)")
    if isinstance(value, (np.ndarray, *SCALAR_TYPES)):
        return np.asarray(value)
    try:
        return np.from_dlpack(value, copy=False) if hasattr(value, "__dlpack__") else np.asarray(memoryview(value))
    except TypeError:
        if hasattr(value, "__dlpack__"):  # It predates `copy`, and so never copies.
            return np.from_dlpack(value)
        raise InvalidArgumentError(
            f"{name} must be a NumPy array, or have the buffer protocol or DLPack, not {type(value).__name__}"
        ) from None
    except (BufferError, RuntimeError, ValueError) as error:
        raise NotSupportedError(f"{name} cannot be viewed as an array in host memory: {error}") from error


def as_output(value: Any, name: str) -> Array:
    array = as_array(value, name)
    if not array.flags.writeable or (array is not value and isinstance(value, SCALAR_TYPES)):
        advice = "pass a writable array" if name == "out" else "pass a writable array, or give `out`"
        raise InvalidArgumentError(f"{name} is read-only, but the result goes there; {advice}")
    return array


def checked_output(out: Any, dtype: DType, size: int) -> Array:
    array = as_output(out, "out")
    if array.dtype != dtype or array.size != size:
        raise InvalidArgumentError(
            f"out has {array.size} elements of {array.dtype} (shape {array.shape}), but the result is {size} of {dtype}"
        )
    return array


def whole(array: Array, wire_dtype: DType) -> Part:
    flags = array.flags
    if flags.c_contiguous and flags.aligned:
        flat = array if array.ndim == 1 else array.reshape(-1)
        return flat if flat.dtype is wire_dtype else flat.view(wire_dtype) if flat.nbytes else np.empty(0, wire_dtype)
    return StridedPart(array) if array.nbytes else np.empty(0, wire_dtype)


def cut(array: Array, wire_dtype: DType, sizes: Sequence[int]) -> list[Part]:
    """Consecutive runs of `sizes` elements."""
    flat = whole(array, wire_dtype)
    bounds = [0, *itertools.accumulate(size * array.itemsize for size in sizes)]
    if isinstance(flat, np.ndarray):
        return [flat[start // flat.itemsize : stop // flat.itemsize] for start, stop in itertools.pairwise(bounds)]
    return [StridedPart(array, start) for start in bounds[:-1]]


def as_bytes(array: Array) -> tuple[str, Part]:
    return dtype_name(array.dtype), whole(array, BYTE)


def same_elements(first: Array, second: Array) -> bool:
    """For arrays of equal size and dtype: whether each index names the same memory in both."""
    laid_out_alike = first.flags.c_contiguous and second.flags.c_contiguous
    laid_out_alike = laid_out_alike or (first.shape, first.strides) == (second.shape, second.strides)
    return laid_out_alike and first.ctypes.data == second.ctypes.data


def checked_integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidArgumentError(f"{name}={value!r:.100} must be a whole number") from None


def checked_rank(value: Any, name: str, size: int) -> int:
    rank = value if type(value) is int else checked_integer(value, name)
    if not 0 <= rank < size:
        raise InvalidArgumentError(f"{name}={rank} is out of range: ranks run from 0 to {size - 1}")
    return rank


def checked_dtype(dtype: Any) -> DType:
    try:
        element = find_dtype(dtype)
    except TypeError:
        raise InvalidArgumentError(f"dtype={dtype!r:.100} is not a NumPy dtype") from None
    dtype_name(element)
    return element


def checked_shape(shape: Any) -> tuple[int, ...]:
    lengths = tuple(checked_integer(length, "shape") for length in (shape if isinstance(shape, Iterable) else [shape]))
    if min(lengths, default=0) < 0 or math.prod(length or 1 for length in lengths) >= 1 << 56:
        raise InvalidArgumentError(f"shape={shape!r} is not the shape of an array")
    return lengths
