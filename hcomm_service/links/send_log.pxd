from libc.stdint cimport uint32_t

from hcomm_service.links.connection cimport Connection
from hcomm_service.links.link cimport Header, Status
from hcomm_service.links.records cimport Position, Record


cdef enum:
    SIZE_CLASSES = 33


# A frame that the peer has not consumed. Room for its payload follows it in memory.
cdef struct Entry:
    Entry* next
    # That room, or else the caller's memory.
    const char* payload
    size_t size_class
    Record record


cdef class SendLog:
    cdef size_t window_bytes
    cdef size_t lent_bytes
    # The first entry that is not all written, and how much of it is.
    cdef Entry* unsent
    cdef size_t sent_bytes
    cdef Entry* _oldest
    cdef Entry* _newest
    cdef uint32_t _forgotten_count
    cdef size_t _held_bytes
    cdef Entry* _spares[SIZE_CLASSES]
    cdef size_t _spare_bytes

    cdef bint has_room(self, size_t payload_bytes) noexcept nogil
    cdef bint is_empty(self) noexcept nogil
    cdef bint add(self, const Header* header, const char* payload) noexcept nogil
    cdef void copy_newest(self) noexcept nogil
    cdef void copy_lent(self) noexcept nogil
    cdef Status write(self, Connection connection) noexcept nogil
    cdef bint forget(self, uint32_t consumed_count) noexcept nogil
    cdef bint rewind(self, Position position) noexcept nogil
    cdef void clear(self) noexcept nogil
    cdef void _copy(self, Entry* entry) noexcept nogil
    cdef void _drop_oldest(self) noexcept nogil
