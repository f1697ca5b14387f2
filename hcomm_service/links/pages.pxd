# Freeing the buffers of a link that has closed.

from libc.stdint cimport uintptr_t
from libc.stdlib cimport free
from posix.mman cimport MADV_DONTNEED, madvise


cdef extern from "<unistd.h>" nogil:
    int getpagesize()


cdef inline void free_with_pages(void* buffer, size_t size_bytes) noexcept nogil:
    """malloc would keep the pages, and the next epoch's links would touch others."""
    cdef uintptr_t page_bytes = getpagesize()
    cdef uintptr_t start = (<uintptr_t>buffer + page_bytes - 1) & ~(page_bytes - 1)
    cdef uintptr_t stop = (<uintptr_t>buffer + size_bytes) & ~(page_bytes - 1)
    if buffer and start < stop:
        madvise(<void*>start, stop - start, MADV_DONTNEED)
    free(buffer)
