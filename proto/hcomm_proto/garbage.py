"""Collecting what ended epochs leave behind, and giving its pages back to the system.

An epoch's objects refer to each other, and so do its errors and their tracebacks, so only the garbage collector frees
them. They are old by then, and Python looks at old objects only when their number has grown by a quarter. In a process
with many objects of its own, that takes thousands of epochs.
"""

import collections
import contextlib
import ctypes
import gc
import itertools
import mmap

# A full collection takes tens of milliseconds, so it is not made after every epoch.
EPOCHS_PER_COLLECTION = 16

_M_ARENA_MAX = -8  # As in glibc's malloc.h.
# An arena is a heap that glibc gives to a thread. Its blocks lie in aligned ranges of this size.
_ARENA_RANGE_BYTES = 64 << 20
# A thread caches up to 7 freed blocks of each of these sizes, whichever arena they came from.
_CACHED_SIZES_BYTES = [*range(24, 1033, 16)] * 7
# Below the 128 KiB from which glibc may map a block apart from any arena.
_CLAIM_BYTES = 124 << 10
# About 2 MiB, which is more than gRPC's threads were seen to leave free.
_CLAIMS_PER_ARENA = 16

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
        release_free_pages()


def release_free_pages() -> None:
    """Gives the pages of freed blocks back to the system. It changes none of the allocator's settings."""
    # These calls keep the GIL. They are many and short, and a busy thread would take it for 5 ms at each.
    libc = ctypes.PyDLL(None)
    if hasattr(libc, "malloc_trim"):  # Only glibc has it.
        _release_arena_ends(libc)
        libc.malloc_trim(0)


def _release_arena_ends(libc: ctypes.CDLL) -> None:
    """Releases the free end of other threads' arenas, which `malloc_trim` skips.

    Without this, each of gRPC's threads keeps the most that it has ever read. Only the owner of a page may discard it,
    so this allocates the free space first. `realloc` stays within the arena of the block that it is given, and this
    thread's cache has blocks of the threads that it works with. An arena that has none there waits for a later call.
    """
    libc.malloc.restype = libc.realloc.restype = ctypes.c_size_t
    libc.realloc.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    libc.free.argtypes = [ctypes.c_void_p]
    claim_counts: collections.Counter[int] = collections.Counter()
    held = []
    try:
        for size_bytes in _CACHED_SIZES_BYTES:
            # `realloc` puts the small block back in the cache, so one block serves for all of its arena's claims.
            while block := libc.malloc(size_bytes):
                arena = block // _ARENA_RANGE_BYTES
                claim = claim_counts[arena] < _CLAIMS_PER_ARENA and libc.realloc(block, _CLAIM_BYTES)
                held.append(claim or block)
                if not claim:
                    break
                claim_counts[arena] += 1
                # Only whole pages, since the others are shared with neighbouring blocks.
                start, end = claim + -claim % mmap.PAGESIZE, (claim + _CLAIM_BYTES) // mmap.PAGESIZE * mmap.PAGESIZE
                libc.madvise(start, end - start, mmap.MADV_DONTNEED)
    finally:
        for block in reversed(held):
            libc.free(block)
