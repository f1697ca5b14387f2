"""Where a lane stages payloads for its shm peers to read."""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport uintptr_t

from hcomm_proto.ipc.copy cimport copy

from hcomm_proto.regions import Region


cdef class Outbox:
    """It has a slot for every frame that can be unread, so staging never waits."""

    def __init__(self, size_t size, size_t slot_bytes):
        """`size` is the number of ranks."""
        self.slot_bytes, self._slot_count = slot_bytes, REFERENCES_MAX * size

    def __dealloc__(self):
        PyMem_Free(self._readers)

    def open(self):
        """Before a link first uses it. A lane that has only sockets never does."""
        if self._region is not None:
            return
        self._readers = self._readers or <uint32_t*>PyMem_Calloc(self._slot_count, sizeof(uint32_t))
        if not self._readers:
            raise MemoryError
        self._region = Region.create(self._slot_count * self.slot_bytes)
        self.region_id, self._memory = self._region.id, <char*><uintptr_t>self._region.address

    def close(self):
        """Once no thread uses its links."""
        self._region, self._memory = None, NULL

    cdef void share_next(self) noexcept nogil:
        """Until `stop_sharing`, every frame has the same payload, so it is staged only once."""
        self._is_shared = True

    cdef void stop_sharing(self) noexcept nogil:
        self._is_shared = self._is_staged = False

    cdef char* reserve(self) noexcept nogil:
        """A free slot, which the caller fills with the next shared payload."""
        self._slot = 0
        while self._readers[self._slot]:  # The lowest is the likeliest to be in cache.
            self._slot += 1
        self._is_staged = True
        return self._memory + self._slot * self.slot_bytes

    cdef void forget_reader(self, size_t slot) noexcept nogil:
        self._readers[slot] -= 1

    cdef size_t stage(self, const char* payload, size_t size_bytes) noexcept nogil:
        """Gives the slot, which now has one more reader."""
        if not self._is_staged:
            copy(self.reserve(), payload, size_bytes, self.streams)
        self._is_staged = self._is_shared
        self._readers[self._slot] += 1
        return self._slot
