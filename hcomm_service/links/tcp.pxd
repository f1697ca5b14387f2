from libc.stdint cimport uint32_t

from hcomm_proto.ipc.sync cimport Word
from hcomm_service.links.link cimport Header, Link, Status


cdef enum:
    UNSENT_FRAMES_MAX = 2  # LINK_WINDOW_FRAMES.


# A frame that the socket has not yet taken all of.
cdef struct Unsent:
    Header header
    const char* payload
    size_t sent_bytes
    # Room for a captured payload, allocated when one is first left over.
    char* buffer


cdef class TcpLink(Link):
    cdef object _connection
    cdef Unsent _unsent[UNSENT_FRAMES_MAX]
    cdef uint32_t _first_unsent
    cdef Word _unsent_count
    # Bytes from `_start` to `_stop` of `_received` have come and not been used.
    cdef char* _received
    cdef size_t _capacity_bytes
    cdef size_t _start
    cdef size_t _stop
    cdef bint _is_peeked
    cdef bint _is_poisoned
    cdef size_t _delivered_bytes

    cdef Status _write(self, const Header* header, const char* payload, size_t* sent_bytes) noexcept nogil
    cdef Status _buffer(self, size_t needed_bytes, size_t wanted_bytes) noexcept nogil
    cdef Status _read(self, char* into, size_t size_bytes, size_t* count_bytes) noexcept nogil
