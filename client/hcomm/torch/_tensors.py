"""Views torch's tensors as NumPy arrays, without copying."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from hcomm._ops.foreign import check_tensor_memory
from hcomm_proto.dtypes import Array, DType, find_dtype
from hcomm_proto.errors import NotSupportedError

_SHARED_NAMES = ["bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
_SHARED_NAMES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES: dict[Any, DType] = {getattr(torch, name): find_dtype(name) for name in _SHARED_NAMES}
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_STRIDED = torch.strided


def view(tensor: Any) -> Array:
    """An array over the tensor's own memory, which it does not keep alive. A lazy conjugate or negation is ignored.

    `Tensor.numpy` will not do: it refuses bfloat16, and forbids resizing the storage ever after.
    """
    if (array := plain_view(tensor)) is not None:
        return array
    if not tensor.is_cpu or tensor.layout is not _STRIDED:
        kind = f"on device {tensor.device}" if not tensor.is_cpu else f"of layout {tensor.layout}"
        raise NotSupportedError(f"hcomm takes dense CPU tensors, and this one is {kind}; pass .cpu() or .to_dense()")
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), _element_type(tensor.dtype))
    check_tensor_memory(tensor, "this tensor")
    return _array_at(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())


def plain_view(tensor: Any) -> Array | None:
    """As `view`, but quick, for a contiguous tensor that is in no way special. For any other it gives None."""
    if type(tensor) not in _PLAIN_TYPES or tensor.layout is not _STRIDED or not tensor.is_cpu:
        return None
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg() or not (address := tensor.data_ptr()):
        return None
    storage = tensor.untyped_storage()
    if address + tensor.nbytes > storage.data_ptr() + storage.nbytes():
        return None
    return _array_at(address, tensor.dtype, tensor.shape, None)


# Programs pass the same tensors again and again, and making an array takes longer than a small call.
@functools.lru_cache(maxsize=1024)
def _array_at(address: int, dtype: Any, shape: tuple[int, ...], steps: tuple[int, ...] | None) -> Array:
    strides = steps and tuple(step * dtype.itemsize for step in steps)
    memory = {"data": (address, False), "shape": tuple(shape), "typestr": f"|V{dtype.itemsize}", "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=memory)).view(_element_type(dtype))


def _element_type(dtype: Any) -> DType:
    """Dtypes that NumPy lacks, such as float8, become opaque, and can only be moved."""
    return _DTYPES[dtype] if dtype in _DTYPES else np.dtype(f"|V{dtype.itemsize}")
