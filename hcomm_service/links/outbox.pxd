from libc.stdint cimport uint32_t, uint64_t


cdef class Outbox:
    cdef object _region
    cdef uint64_t region_id
    cdef char* _memory
    cdef size_t slot_bytes
    cdef size_t _slot_count
    # For each slot, how many frames refer to it that peers have yet to read.
    cdef uint32_t* _readers
    # Whether to stage with non-temporal stores.
    cdef bint streams
    # Above zero if the latest probes found those to be faster.
    cdef int _votes
    cdef size_t _unprobed_bytes
    cdef bint is_shared
    cdef bint _is_staged
    cdef size_t _slot

    cdef void share_next(self) noexcept nogil
    cdef void stop_sharing(self) noexcept nogil
    cdef char* reserve(self) noexcept nogil
    cdef void forget_reader(self, size_t slot) noexcept nogil
    cdef size_t stage(self, const char* payload, size_t size_bytes, bint is_read_here) noexcept nogil
    cdef size_t _probe(self, char* slot, const char* payload) noexcept nogil


cdef enum:
    # A link's unread frames whose payloads lie outside the ring.
    REFERENCES_MAX = 4
