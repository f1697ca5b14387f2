"""Converts torch's tensors to NumPy arrays without copying, and its reductions to hcomm's names."""

from typing import Any

import numpy as np
import torch
from torch.distributed import ReduceOp

from hcomm_proto.dtypes import Array, DType, find_dtype
from hcomm_proto.errors import InvalidArgumentError, NotSupportedError

_SHARED_NAMES = ["bool", "float16", "float32", "float64", "complex64", "complex128"]
_SHARED_NAMES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES: dict[Any, DType] = {getattr(torch, name): np.dtype(name) for name in _SHARED_NAMES} | {
    torch.bfloat16: find_dtype("bfloat16")
}
_OPAQUE_TYPES = {size_bytes: f"|V{size_bytes}" for size_bytes in (1, 2, 4, 8, 16)}

_REDUCTIONS = {
    ReduceOp.SUM.value: "sum",
    ReduceOp.PRODUCT.value: "prod",
    ReduceOp.MIN.value: "min",
    ReduceOp.MAX.value: "max",
    ReduceOp.AVG.value: "avg",
    ReduceOp.BAND.value: "band",
    ReduceOp.BOR.value: "bor",
    ReduceOp.BXOR.value: "bxor",
}
_BOOL_REDUCTIONS = {"sum": "max", "prod": "min"}


class _Memory:
    """Describes a tensor's memory to NumPy, and keeps its storage alive for as long as the array."""

    __slots__ = ("__array_interface__", "storage")
    __array_interface__: dict[str, Any]
    storage: Any


def view(tensor: Any) -> Array:
    """An array over the tensor's own memory.

    `Tensor.numpy` will not do: it refuses bfloat16, and forbids resizing the storage ever after.
    """
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        kind = f"on device {tensor.device}" if not tensor.is_cpu else f"of layout {tensor.layout}"
        raise NotSupportedError(f"hcomm takes dense CPU tensors, and this one is {kind}; pass .cpu() or .to_dense()")
    if tensor.is_conj() or tensor.is_neg():
        raise NotSupportedError("this tensor is a lazy conjugate or negation; pass .resolve_conj().resolve_neg()")
    # Other dtypes, such as float8, can only be moved.
    dtype = _DTYPES.get(tensor.dtype) or np.dtype(_OPAQUE_TYPES[tensor.element_size()])
    if not (address := tensor.data_ptr()):
        if tensor.numel():
            raise NotSupportedError(
                f"this {type(tensor).__name__} has no memory of its own; pass the tensor that it wraps, or resize its "
                "storage if that has been freed"
            )
        return np.empty(tuple(tensor.shape), dtype)
    memory = _Memory()
    memory.storage = storage = tensor.untyped_storage()  # The tensor itself can be pointed elsewhere.
    strides, span_bytes = None, tensor.nbytes
    if not tensor.is_contiguous():
        strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
        span_bytes = dtype.itemsize + sum((n - 1) * step for n, step in zip(tensor.shape, strides, strict=True))
    if tensor.storage_offset() * dtype.itemsize + span_bytes > storage.nbytes():
        raise InvalidArgumentError("this tensor's storage has been freed or shrunk; resize it before the call")
    return _array_over(memory, address, dtype, tuple(tensor.shape), strides)


def plain_address(tensor: Any) -> int:
    """The address of a dense, contiguous CPU tensor's data. It is 0 for any other, or an empty one: use `view` then."""
    if tensor.layout is not torch.strided or not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        return 0
    if not tensor.is_contiguous() or tensor.dtype not in _DTYPES or not (address := tensor.data_ptr()):
        return 0
    storage = tensor.untyped_storage()
    return int(address) if address + tensor.nbytes <= storage.data_ptr() + storage.nbytes() else 0


def view_at(address: int, dtype: Any, count: int) -> Array:
    """A flat array at a `plain_address`. It does not keep the memory alive, so use it only while a tensor is there."""
    return _array_over(_Memory(), address, _DTYPES[dtype], (count,), None)


def _array_over(
    memory: _Memory, address: int, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...] | None
) -> Array:
    typestr = _OPAQUE_TYPES[dtype.itemsize]
    memory.__array_interface__ = {"data": (address, False), "shape": shape, "typestr": typestr, "strides": strides}
    return np.asarray(memory).view(dtype)


def reduction(opts: Any, tensor: Any) -> str:
    """hcomm's name for the reduction in `opts`. For booleans, torch's sum means "any" and its product "all"."""
    name = "sum" if opts is None else _REDUCTIONS.get(opts.reduceOp.op.value)
    if not name:
        raise NotSupportedError(f"hcomm has no {opts.reduceOp.op}; scale the tensor, and use ReduceOp.SUM")
    return _BOOL_REDUCTIONS.get(name, name) if tensor.dtype is torch.bool else name
