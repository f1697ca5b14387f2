"""Views the arrays of other libraries as NumPy arrays that have the values which they show.

An array's memory does not always hold those values: torch conjugates and negates lazily, and pandas and Arrow mark
nulls elsewhere. No library is imported here: if a program has one's arrays, the library is in `sys.modules` already.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hcomm_proto.dtypes import Array, find_dtype
from hcomm_proto.errors import HcommError, InvalidArgumentError, NotSupportedError


class _Library(NamedTuple):
    module: str
    classes: tuple[str, ...]
    # From the library's module, the value, and the argument's name.
    convert: Callable[[Any, Any, str], Array]
    # Whether writing the NumPy array changes the value, and nothing else. Immutable arrays may share their memory.
    is_writable: bool


def view(value: Any, name: str) -> Array:
    """`value` as a NumPy array. It is read-only unless writing it is a right way to change `value`."""
    library = _library_of(value)
    try:
        if library is None:
            return _from_protocols(value, name)
        array = library.convert(sys.modules[library.module], value, name)
    except HcommError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise NotSupportedError(
            f"{name} cannot be viewed as an array in host memory; convert it to a NumPy array: {error}"
        ) from error
    if not library.is_writable:
        array = array.view()
        array.flags.writeable = False
    return array


def is_immutable(value: Any) -> bool:
    """Whether `value` is of a library whose arrays can never take a result."""
    return (library := _library_of(value)) is not None and not library.is_writable


def check_tensor_memory(tensor: Any, name: str) -> None:
    """Refuses a dense torch tensor whose elements are not all in its storage. torch's DLPack export does not check."""
    if not tensor.numel():
        return
    offset = tensor.storage_offset()
    if address := tensor.data_ptr():
        last = offset + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        if (last + 1) * tensor.itemsize > tensor.untyped_storage().nbytes():
            raise InvalidArgumentError(f"{name}'s storage has been freed or shrunk; resize it before the call")
    # A subclass that only wraps other tensors has a storage of the right size at address 0.
    if address in (0, offset * tensor.itemsize):
        raise NotSupportedError(
            f"{name}, a {type(tensor).__name__}, has no memory of its own; pass a plain tensor, such as the one that "
            "it wraps, or resize its storage if that has been freed"
        )


def _library_of(value: Any) -> _Library | None:
    for library in _LIBRARIES:
        module = sys.modules.get(library.module)
        if module and any(isinstance(value, getattr(module, each, ())) for each in library.classes):
            return library
    return None


def _from_protocols(value: Any, name: str) -> Array:
    if hasattr(value, "__dlpack__"):
        try:
            return np.from_dlpack(value, copy=False)
        except TypeError:  # It predates `copy`, and so never copies.
            return np.from_dlpack(value)
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        raise InvalidArgumentError(
            f"{name} must be a NumPy array, or have the buffer protocol or DLPack, not {type(value).__name__}"
        ) from None


def _from_torch(torch: Any, tensor: Any, name: str) -> Array:
    # A lazy view is not resolved here: the copy would miss what a call that is still queued writes to the tensor.
    for is_refused, what, remedy in (
        (tensor.requires_grad, "requires grad, and autograd cannot follow this call", "detach()"),
        (tensor.is_conj(), "is a lazy conjugate, whose memory has the other sign", "resolve_conj()"),
        (tensor.is_neg(), "is a lazy negation, whose memory has the other sign", "resolve_neg()"),
        (not tensor.is_cpu, "is not in host memory", "cpu()"),
        (tensor.is_nested, "is a nested tensor", "to_padded_tensor(...)"),
        (tensor.layout != torch.strided, "is not a dense tensor", "to_dense()"),
        (tensor.is_quantized, "is quantized", "dequantize()"),
    ):
        if is_refused:
            raise NotSupportedError(f"{name} {what}; pass {name}.{remedy}")
    check_tensor_memory(tensor, name)
    if tensor.dtype == torch.bfloat16:  # NumPy's DLPack does not know it.
        return _from_protocols(tensor.view(torch.int16), name).view(find_dtype("bfloat16"))
    return _from_protocols(tensor, name)


def _from_jax(jax: Any, array: Any, name: str) -> Array:
    return np.asarray(array)


def _from_pandas(pandas: Any, data: Any, name: str) -> Array:
    dtypes = set(data.dtypes) if hasattr(type(data), "columns") else {data.dtype}
    if len(dtypes) != 1:
        raise NotSupportedError(
            f"{name} has columns of {len(dtypes)} dtypes, but an array has one; pass {name}.to_numpy(dtype=...), "
            "or use a call for objects"
        )
    [dtype] = dtypes
    if isinstance(dtype, np.dtype):
        return np.asarray(data)
    plain = getattr(dtype, "numpy_dtype", None)
    if plain is None or plain.kind not in "biufc":
        raise _no_numpy_dtype(name, dtype)
    if np.asarray(data.isna()).any():
        raise _has_nulls(name, "fillna")
    return np.asarray(data.to_numpy(dtype=plain))


def _from_arrow(arrow: Any, array: Any, name: str) -> Array:
    if array.null_count:
        raise _has_nulls(name, "fill_null")
    if type(array) is getattr(arrow, "FixedShapeTensorArray", None):
        if array.storage.flatten().null_count:  # Its DLPack export would send arbitrary values for them.
            raise _has_nulls(name, "storage.flatten().fill_null")
        return _from_protocols(array, name)
    if not arrow.types.is_primitive(array.type) or getattr(array.type, "tz", None):
        raise _no_numpy_dtype(name, array.type)
    return np.asarray(array)


def _has_nulls(name: str, method: str) -> NotSupportedError:
    return NotSupportedError(
        f"{name} has nulls, which an array cannot carry; pass {name}.{method}(...), or use a call for objects"
    )


def _no_numpy_dtype(name: str, dtype: Any) -> NotSupportedError:
    return NotSupportedError(
        f"{name} is of type {dtype}, which NumPy does not have; convert it to a NumPy array, or use a call for objects"
    )


_LIBRARIES = (
    _Library("torch", ("Tensor",), _from_torch, is_writable=True),
    _Library("jax", ("Array",), _from_jax, is_writable=False),
    _Library("pandas", ("Series", "DataFrame", "Index"), _from_pandas, is_writable=False),
    _Library("pandas.api.extensions", ("ExtensionArray",), _from_pandas, is_writable=False),
    _Library("pyarrow", ("Array", "ChunkedArray"), _from_arrow, is_writable=False),
)
