from libc.stdint cimport int64_t, uint32_t, uint64_t

from hcomm_proto.ipc.ring cimport Ring
from hcomm_proto.ipc.system cimport pollfd


# frames.py has the same layout for Python.
cdef struct Header:
    uint32_t epoch
    uint32_t lane_id
    uint64_t sequence
    char signature[16]
    uint64_t whole_bytes
    int64_t tag
    uint32_t payload_bytes
    uint32_t kind


# `Kind` in frames.py.
cdef enum:
    EAGER = 1
    OFFER = 2
    ACCEPT = 3
    DECLINE = 4
    DATA = 5
    CREDIT = 6
    LEAVING = 7
    PURPOSE_SHIFT = 8


# The most sockets that one link may have. It is `CONNECTIONS_PER_LINK_MAX` in limits.py.
cdef enum:
    STRIPES_MAX = 16


cdef enum Status:
    CLOSED = -1
    PENDING = 0
    READY = 1


# How a link may treat a payload.
cpdef enum Mode:
    CAPTURE = 0  # The caller may change it as soon as `send` returns.
    LEND = 1  # It stays as it is until `flush` is READY.


cdef class Backlog:
    cdef readonly int link_count
    cdef int socket_count


cdef class Link:
    cdef readonly int peer
    cdef readonly str kind
    # Our own copy of the header of the frame that `peek` has found.
    cdef Header header
    cdef size_t frame_bytes_max
    # NULL if the link is a socket.
    cdef Ring* ring
    cdef int descriptor
    # The end of the link has been read, so its descriptor is of no more use for waiting.
    cdef bint has_ended
    cdef bint is_backlogged
    # Where its descriptors begin among those that the group polls. 0 if it is not watched.
    cdef int watched_at
    cdef Backlog _backlog
    # Why frames can no longer be sent, or why some were lost.
    cdef const char* send_failure
    cdef const char* last_failure
    cdef public str cause

    cdef Status send(self, const Header* header, const char* payload, Mode mode) noexcept nogil
    cdef bint stages(self, const char* payload, size_t size_bytes) noexcept nogil
    cdef Status push(self) noexcept nogil
    cdef Status flush(self) noexcept nogil
    cdef Status peek(self, size_t expected_payload_bytes) noexcept nogil
    cdef Status view(self, const char** payload) noexcept nogil
    cdef void unview(self) noexcept nogil
    cdef Status read_into(self, char* target, bint streams) noexcept nogil
    cdef Status release(self) noexcept nogil
    cdef short arm(self, uint32_t wants) noexcept nogil
    cdef int arm_descriptors(self, uint32_t wants, pollfd* descriptors) noexcept nogil
    cdef void sleep(self, uint32_t wants, int64_t limit_ns) noexcept nogil
    cdef void woken(self) noexcept nogil

    cdef Status fail(self, const char* reason) noexcept nogil
    cdef Status fail_sending(self, const char* reason) noexcept nogil
    cdef void set_backlogged(self, bint is_backlogged) noexcept nogil
    cdef bint _is_ready(self, Status status) except -1
