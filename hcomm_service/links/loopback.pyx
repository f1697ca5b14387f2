"""The link from a rank to itself, so that sending to oneself needs no rules of its own."""

from libc.stdlib cimport free, malloc

from hcomm_proto.ipc.copy cimport copy
from hcomm_service.links.link cimport PENDING, READY, Header, Link, Mode, Status


cdef class LoopbackLink(Link):
    """A link that holds one frame. That is enough for sends and receives, which never block waiting for room."""

    cdef char* _payload
    cdef Header _sent
    cdef bint _is_full

    def __init__(self, int rank, group):
        Link.__init__(self, rank, "loopback", group.backlog, group.frame_bytes_max)
        self._payload, self.descriptor = <char*>malloc(self.frame_bytes_max), -1
        if not self._payload:
            raise MemoryError

    def __dealloc__(self):
        free(self._payload)

    cdef Status send(self, const Header* header, const char* payload, Mode mode) noexcept nogil:
        if self._is_full:
            return PENDING
        copy(self._payload, payload, header.payload_bytes, False)
        self._sent, self._is_full = header[0], True
        return READY

    cdef Status flush(self) noexcept nogil:
        return READY

    cdef Status peek(self, size_t expected_payload_bytes) noexcept nogil:
        self.header = self._sent
        return READY if self._is_full else PENDING

    cdef Status view(self, const char** payload) noexcept nogil:
        payload[0] = self._payload
        return READY

    cdef Status release(self) noexcept nogil:
        self._is_full = False
        return READY
