from posix.uio cimport iovec

from hcomm_service.links.link cimport Status


cdef class Connection:
    cdef readonly object socket
    cdef int descriptor
    # Why a method has returned CLOSED.
    cdef const char* failure
    # `write` has taken bytes that the socket has not. They need `drain`.
    cdef bint has_unsent

    cdef Status write(self, const iovec* pieces, int piece_count, size_t* count_bytes) noexcept nogil
    cdef Status drain(self) noexcept nogil
    cdef Status read(self, char* into, size_t size_bytes, size_t* count_bytes) noexcept nogil
    cdef bint _is_ready(self, Status status) except -1
