"""Collecting what ended epochs leave behind.

An epoch's objects refer to each other, and so do its errors and their tracebacks, so only the garbage collector frees
them. They are old by then, and Python looks at old objects only when their number has grown by a quarter. In a process
with many objects of its own, that takes thousands of epochs.
"""

import contextlib
import ctypes
import gc
import itertools

# A full collection takes tens of milliseconds, so it is not made after every epoch.
EPOCHS_PER_COLLECTION = 16

_M_ARENA_MAX = -8  # As in glibc's malloc.h.

_ended_counts = itertools.count(1)


def use_one_arena() -> None:
    """Has all of glibc's threads allocate from one heap. Only a process that is hcomm's own may call it.

    Each arena keeps the most that it has ever held, so with many a daemon grows for thousands of epochs.
    """
    with contextlib.suppress(AttributeError):  # Other C libraries lack the call.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def note_epoch_end() -> None:
    """Collects garbage now and then, unless the program has turned collection off."""
    if next(_ended_counts) % EPOCHS_PER_COLLECTION == 0 and gc.isenabled():
        gc.collect()
        # glibc keeps freed pages that lie below one in use, and each epoch's threads leave some in another arena.
        with contextlib.suppress(AttributeError):  # Other C libraries lack the call.
            ctypes.CDLL(None).malloc_trim(0)
