from libc.stdint cimport int64_t, uint32_t

from hcomm_proto.ipc.ring cimport BUFFERS, Cell, RingEnd
from hcomm_service.links.link cimport Link, Mode, Status
from hcomm_service.links.outbox cimport REFERENCES_MAX, Outbox


# A frame of ours whose payload lies outside the ring.
cdef struct Unread:
    uint32_t number  # How many frames had been sent, with this one.
    int64_t slot  # In the outbox, or LENT.


cdef class ShmLink(Link):
    cdef RingEnd _end
    cdef Outbox _outbox
    cdef uint32_t _epoch
    cdef uint32_t _lane_id
    cdef bint _confirms_every_frame
    cdef Unread _unread[REFERENCES_MAX]
    cdef uint32_t _unread_count
    cdef uint32_t _lent_count
    cdef const Cell* _peeked
    cdef const char* _viewed
    cdef bint _is_viewing_lent
    # The ring's buffers that are ours to fill, the one last read at the end; and that of the peeked frame, as in its
    # cell.
    cdef uint32_t _buffers[BUFFERS]
    cdef uint32_t _buffer_count
    cdef uint32_t _peeked_buffer

    cdef bint _takes_buffer(self, const char* payload, size_t size_bytes, Mode mode) noexcept nogil
    cdef Status _refer_to(self, const char* payload, size_t size_bytes, Mode mode) noexcept nogil
    cdef void _collect_receipts(self) noexcept nogil
    cdef Status _window_full(self) noexcept nogil
