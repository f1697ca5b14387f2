from cpython.ref cimport PyObject
from libc.stdint cimport uint64_t

from hcomm_proto.ipc.region_table cimport Place
from hcomm_proto.ipc.ring cimport RingEnd
from hcomm_service.engine.p2p.lists cimport Node


cdef struct Held:
    Node node
    uint64_t region_id
    char* start
    PyObject* array  # It keeps the region mapped.
    size_t user_count


cdef class HeldRegions:
    cdef RingEnd _end
    cdef Node _held
    cdef size_t _count

    cdef Held* hold(self, Place place, uint64_t size_bytes) noexcept nogil
    cdef void release_unused(self) noexcept nogil
    cdef Held* _add(self, uint64_t region_id, char* start) noexcept with gil
    cdef void _drop(self, Held* held) noexcept with gil
