from libc.stdint cimport int32_t, uint32_t, uint64_t

from hcomm_service.engine.p2p.lists cimport Node
from hcomm_service.engine.p2p.matching cimport Matcher
from hcomm_service.engine.p2p.progress cimport Progress
from hcomm_service.engine.p2p.request cimport Outcome, Request
from hcomm_service.links.link cimport Header, Link, Status


cdef class Channel:
    cdef int32_t peer
    cdef Link link
    cdef bint peer_is_leaving
    # Every frame has been read, or there will never be a link.
    cdef bint has_ended
    # The next frame cannot be taken until its receive has room for it, so more frames are no reason to wake up.
    cdef bint is_held_up
    cdef bint is_closure_reported
    # Receives from this peer that no message has matched yet.
    cdef Node receives

    cdef Progress _lane
    cdef Matcher _matcher
    cdef uint64_t _credit_bytes
    cdef uint64_t _owed_bytes
    # How much of its credit the peer has spent that we have not yet renewed.
    cdef uint64_t _lent_bytes
    cdef uint64_t _offer_count
    cdef Node _frames
    # Sends, by how far they have got.
    cdef Node _unlinked
    cdef Node _offered
    cdef Node _outflows
    cdef Node _flushing
    cdef Node _inflows

    cdef void start(self) noexcept nogil
    cdef void send(self, Request* send) noexcept nogil
    cdef void deliver(self, Request* receive, const Header* header, const char* data) noexcept nogil
    cdef void show(self, Request* probe, const Header* header) noexcept nogil
    cdef void decline(self, const Header* header) noexcept nogil
    cdef void send_leaving(self) noexcept nogil
    cdef bint advance(self) noexcept nogil
    cdef bint has_frames_to_send(self) noexcept nogil
    cdef bint needs_room(self) noexcept nogil
    cdef void abandon(self) noexcept nogil
    cdef void end_all(self, Node* requests, Outcome outcome) noexcept nogil
    cdef void out_of_memory(self) noexcept with gil

    cdef Header _header(self, uint32_t kind, uint64_t number, uint64_t whole_bytes) noexcept nogil
    cdef Status _put(self, const Header* header, const char* payload) noexcept nogil
    cdef void _send_control(self, uint32_t kind, uint64_t number, uint64_t whole_bytes) noexcept nogil
    cdef void _finish(self, Request* request) noexcept nogil
    cdef bint _send_queued(self) noexcept nogil
    cdef Status _send_piece(self, Request* send) noexcept nogil
    cdef Status _receive_frame(self) noexcept nogil
    cdef Status _receive_message(self, const Header* header) noexcept nogil
    cdef Status _receive_piece(self, Request* receive, size_t size_bytes) noexcept nogil
    cdef void _report_mismatch(self, Request* receive, const Header* header) noexcept with gil
