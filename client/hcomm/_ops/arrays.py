"""Checks users' arguments, and turns their arrays into parts: the flat runs of data that the engine takes."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hcomm._ops import foreign
from hcomm_proto.collective.parts import Part, StridedPart
from hcomm_proto.dtypes import BYTE, Array, DType, dtype_name, find_dtype
from hcomm_proto.errors import InvalidArgumentError, NotSupportedError

SCALAR_TYPES = (int, float, complex, np.generic)


def as_array(value: Any, name: str) -> Array:
    """`value` as a NumPy array over the same memory. Errors call it `name`.

    A scalar gives a new array, and an immutable array may give a read-only copy.
    """
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise NotSupportedError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(...)")
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        raise NotSupportedError(
            f"{name} is an int that does not fit in 64 bits; pass it to broadcast_object, all_gather_object or the like"
        )
    if isinstance(value, (np.ndarray, *SCALAR_TYPES)):
        return np.asarray(value)
    return foreign.view(value, name)


def as_output(value: Any, name: str) -> Array:
    """As `as_array`, for an argument that a result is written to."""
    array = as_array(value, name)
    if not array.flags.writeable or (array is not value and isinstance(value, SCALAR_TYPES)):
        if foreign.is_immutable(value):
            raise InvalidArgumentError(
                f"{name} is read-only, as every {type(value).__name__} is to hcomm, but the result goes there; "
                f"pass the copy np.array({name}), and take the result from that"
            )
        advice = "pass a writable array" if name == "out" else "pass a writable array, or give `out`"
        raise InvalidArgumentError(f"{name} is read-only, but the result goes there; {advice}")
    return array


def checked_output(out: Any, dtype: DType, size: int) -> Array:
    """The `out` argument as an array, which must be writable and have `size` elements of `dtype`."""
    array = as_output(out, "out")
    if array.dtype != dtype or array.size != size:
        raise InvalidArgumentError(
            f"out has {array.size} elements of {array.dtype} (shape {array.shape}), but the result is {size} of {dtype}"
        )
    return array


def whole(array: Array, wire_dtype: DType) -> Part:
    """All of `array` as one part: a flat view if it is contiguous and aligned, and otherwise a `StridedPart`."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned:
        flat = array if array.ndim == 1 else array.reshape(-1)
        return flat if flat.dtype is wire_dtype else flat.view(wire_dtype) if flat.nbytes else np.empty(0, wire_dtype)
    return StridedPart(array) if array.nbytes else np.empty(0, wire_dtype)


def cut(array: Array, wire_dtype: DType, sizes: Sequence[int]) -> list[Part]:
    """`array` as several parts: consecutive blocks of `sizes` elements."""
    flat = whole(array, wire_dtype)
    bounds = [0, *itertools.accumulate(size * array.itemsize for size in sizes)]
    if isinstance(flat, np.ndarray):
        return [flat[start // flat.itemsize : stop // flat.itemsize] for start, stop in itertools.pairwise(bounds)]
    return [StridedPart(array, start) for start in bounds[:-1]]


def as_bytes(array: Array) -> tuple[str, Part]:
    """The name of the array's dtype, and its data as one part of bytes, as a send or receive needs them."""
    return dtype_name(array.dtype), whole(array, BYTE)


def same_elements(first: Array, second: Array) -> bool:
    """Whether two arrays of equal size and dtype have each element at the same address, as in an in-place call."""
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
