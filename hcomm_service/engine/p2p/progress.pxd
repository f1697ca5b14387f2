from libc.stdint cimport int64_t, uint32_t

from hcomm_proto.ipc.ring cimport Ring
from hcomm_proto.ipc.sync cimport Gil, Word
from hcomm_proto.ipc.waiting cimport Wait
from hcomm_service.engine.p2p.lists cimport Node
from hcomm_service.engine.p2p.request cimport Outcome, Request, Requester, Submitter
from hcomm_service.links.group cimport LinkGroup


cdef class Progress(Submitter):
    cdef readonly LinkGroup group

    # Only the thread that holds the turn may use these:
    cdef size_t pending_count
    cdef size_t standing_count
    cdef bint is_leaving
    # A daemon's client has yet to be told of a request that has ended, so this rank cannot leave.
    cdef bint owes_replies
    # The link whose peer is most likely to be the one that we wait for, if that is a ring.
    cdef Ring* awaited_ring
    # The latest reading of the clock, or 0 if the lane has waited for long since.
    cdef int64_t recent_ns
    cdef bint _is_stopped
    cdef bint _has_error
    cdef object _error

    # Unfinished requests, oldest first. The lock lets other threads read the list.
    cdef Node pending
    cdef Word pending_lock
    cdef Node _submitted
    cdef Word _submitted_lock
    cdef Word _submitted_count

    cdef Word _turn
    cdef unsigned long _turn_owner
    # Callers that could not get the turn sleep on `_caller_wake_count`, and the progress thread on `_wake_count`.
    cdef Word _waiting_callers
    # The ids of those callers' threads, under `pending_lock`.
    cdef Node _waiting_threads
    cdef Word _caller_wake_count
    cdef Word _calls
    cdef Word _wake_count
    cdef Word _parking
    cdef Word _has_failed
    cdef Word _must_leave
    cdef Word _has_left
    cdef Word _main_thread_depth

    cdef void start(self, Request* request) noexcept nogil
    cdef bint advance(self) noexcept nogil
    cdef bint apply_updates(self) noexcept nogil
    cdef bint has_frames_to_send(self) noexcept nogil
    cdef void arm(self, bint is_alone) noexcept nogil
    cdef int64_t check_deadlines(self, int64_t clock_ns) noexcept nogil
    cdef void start_leaving(self) noexcept nogil
    cdef void forget_requests(self) noexcept nogil

    cdef void add_pending(self, Request* request) noexcept nogil
    cdef void end(self, Request* request, Outcome outcome) noexcept nogil
    cdef void keep_error(self, error) noexcept
    cdef bint is_over(self) noexcept nogil
    cdef void start_here(self, Request* request, bint may_linger) noexcept nogil
    cdef bint call(self, Requester requester, Request* requests, size_t count, Gil* gil) noexcept nogil
    cdef take_error(self)

    cdef int64_t _back_off_ns(self) noexcept nogil
    cdef bint _try_turn(self) noexcept nogil
    cdef void _end_turn(self) noexcept nogil
    cdef void _wake_progress_thread(self) noexcept nogil
    cdef void _wake_waiting_callers(self) noexcept nogil
    cdef void _queue(self, Request* request) noexcept nogil
    cdef bint _start_submitted(self) noexcept nogil
    cdef bint _is_busy(self) noexcept nogil
    cdef bint _step(self) noexcept nogil
    cdef bint _thread_may_rest(self) noexcept nogil
    cdef bint _drive(self, Requester requester, Wait* wait, Gil* gil, int64_t* until_ns) noexcept nogil
    cdef void _await_turn(self, Requester requester, int64_t* until_ns) noexcept nogil
    cdef void _hand_over(self, bint may_linger) noexcept nogil
    cdef bint _run_signal_handlers(self) noexcept with gil
    cdef void _poison_links(self) noexcept with gil
