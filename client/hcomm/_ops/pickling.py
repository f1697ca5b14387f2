"""Turns the objects of the `_object` calls into bytes, and back. Nothing else in a communicator unpickles."""

import pickle
from collections.abc import Sequence
from typing import Any

from hcomm_proto.errors import InvalidArgumentError

# Copying a smaller array into the pickle costs less than sending it by itself.
APART_BYTES_MIN = 32 << 10


def pickled(obj: Any, name: str = "obj") -> tuple[bytes, list[memoryview]]:
    """The pickle, and the memory of the large contiguous arrays within `obj`, which the pickle leaves out."""
    apart: list[memoryview] = []

    def is_kept_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := (memory := buffer.raw()).nbytes >= APART_BYTES_MIN:
            apart.append(memory)
        return not is_large

    try:
        return pickle.dumps(obj, 5, buffer_callback=is_kept_inside), apart
    except Exception as error:
        raise InvalidArgumentError(f"{name}, a {type(obj).__name__}, cannot be pickled: {error}") from error


def unpickled(data: Any, apart: Sequence[Any], sender: int) -> Any:
    """The object again. Its large arrays use the buffers in `apart`, without a copy."""
    try:
        return pickle.loads(data, buffers=apart)
    except Exception as error:
        raise InvalidArgumentError(
            f"the object from rank {sender} cannot be unpickled here: {error!r:.300}; every rank must be able to "
            "import its classes",
            [sender],
        ) from error
