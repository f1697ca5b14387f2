"""The dtype and shape of a row as text, which the root of `scatter_v` sends to the other ranks.

It is a Python literal, such as `('float32', (3, 2))`, so reading it runs no code.
"""

import ast
from functools import lru_cache
from typing import NamedTuple

from hcomm._ops.arrays import checked_dtype, checked_shape
from hcomm_proto.dtypes import DType, dtype_name
from hcomm_proto.errors import InvalidArgumentError, NotSupportedError


class RowType(NamedTuple):
    """What the parts of an uneven call have in common."""

    dtype: DType
    shape: tuple[int, ...]


def encoded(row: RowType) -> bytes:
    name = dtype_name(row.dtype)
    text = repr((name, row.shape)).encode()
    try:
        is_faithful = dtype_name(decoded(text).dtype) == name
    except (InvalidArgumentError, SyntaxError, ValueError):
        is_faithful = False
    if not is_faithful:
        raise NotSupportedError(
            f"other ranks cannot make dtype {name} from its name; view the parts as a plain dtype, "
            "or use scatter_object"
        )
    return text


@lru_cache(maxsize=256)
def decoded(text: bytes) -> RowType:
    name, shape = ast.literal_eval(text.decode())
    is_structured = name.startswith(("[", "{"))
    return RowType(checked_dtype(ast.literal_eval(name) if is_structured else name), checked_shape(shape))
