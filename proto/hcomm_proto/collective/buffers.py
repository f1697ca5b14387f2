"""A stream's large private buffers, which are made again in every epoch.

They do not come from malloc. Once glibc has freed one large block, it serves all up to that size from its arenas, and
keeps their pages. Each epoch would then touch other pages, in the arenas of other threads, and the process would grow.
"""

import mmap
from contextlib import suppress

import numpy as np

from hcomm_proto.dtypes import BYTE, Array

_HUGE_PAGES_BYTES_MIN = 4 << 20  # As for NumPy's own arrays.


def private_buffer(size_bytes: int) -> Array:
    """Bytes that go back to the system as soon as the array is freed."""
    try:
        memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate a buffer of {size_bytes} bytes: {error.strerror}") from None
    if size_bytes >= _HUGE_PAGES_BYTES_MIN:
        with suppress(OSError):  # The kernel may have no huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, BYTE)
