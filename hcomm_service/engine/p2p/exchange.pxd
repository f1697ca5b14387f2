from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, int64_t

from hcomm_proto.ipc.sync cimport Word
from hcomm_service.engine.p2p.channel cimport Channel
from hcomm_service.engine.p2p.lists cimport Node
from hcomm_service.engine.p2p.matching cimport Matcher
from hcomm_service.engine.p2p.request cimport Outcome, Request
from hcomm_service.engine.p2p.transfer_lane cimport TransferLane
from hcomm_service.engine.p2p.transfer_recorder cimport TransferRecorder


cdef class Exchange(TransferLane):
    cdef int32_t _rank
    cdef int64_t _default_timeout_ns
    cdef public size_t pending_max
    cdef readonly TransferRecorder recorder
    cdef Matcher _matcher
    cdef dict _channels
    # Borrowed from `_channels`: by peer, and in the order in which they were opened.
    cdef PyObject** _by_peer
    cdef PyObject** _opened
    cdef size_t _opened_count
    # Receives from any peer that no message has matched yet.
    cdef Node _open_receives
    # Ranks that have left. The control loop adds to the set, and the holder of the turn copies it into the flags.
    cdef set _departed
    cdef bint* _has_departed
    cdef Word _has_updates
    cdef unsigned int _group_changes_seen
    # Ranks that will send no more.
    cdef bint* _is_done_sending
    cdef int32_t _done_peer_count
    cdef int64_t _next_deadline_ns
    cdef bint _has_reported_timeout

    cdef void _start_receive(self, Request* receive) noexcept nogil
    cdef void _poll(self, Request* probe) noexcept nogil
    cdef void _cancel(self, Request* cancel) noexcept nogil
    cdef PyObject* _channel(self, int32_t peer) noexcept nogil
    cdef PyObject* _open_channel(self, int32_t peer, bint sends_leaving) noexcept with gil
    cdef bint _advance_one(self, Channel channel) noexcept nogil
    cdef void _check_peer_gone(self, Channel channel) noexcept nogil
    cdef void _mark_done_sending(self, int32_t peer) noexcept nogil
    cdef bint _is_nobody_left(self) noexcept nogil
    cdef void _apply_updates_with_gil(self) noexcept with gil
    cdef int _attach_link(self, Channel channel) except -1
    cdef void _report_closure(self, Channel channel) noexcept with gil
    cdef int64_t _deadline_ns(self, const Request* request) noexcept nogil
    cdef void _expire_overdue(self, int64_t clock_ns) noexcept nogil
    cdef bint _allow_for_pauses(self, Request* request) noexcept with gil
    cdef void _report_timeout(self, Request* request) noexcept with gil
