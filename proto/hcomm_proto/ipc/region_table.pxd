from libc.stdint cimport uint64_t

from hcomm_proto.ipc.sync cimport Word


cdef struct Entry:
    uint64_t key
    uint64_t value
    uint64_t size_bytes


cdef struct Place:
    uint64_t region_id
    uint64_t offset_bytes


cdef class RegionTable:
    cdef Word _lock
    cdef Entry* _entries
    cdef size_t _count
    cdef size_t _capacity

    cdef size_t _count_up_to(self, uint64_t key) noexcept nogil
    cdef bint _find_at_most(self, uint64_t key, Entry* found) noexcept nogil
    cdef char* resolve(self, Place place, uint64_t size_bytes) noexcept nogil
    cdef bint has(self, uint64_t region_id) noexcept nogil


cdef bint locate(const char* address, size_t size_bytes, Place* place) noexcept nogil
