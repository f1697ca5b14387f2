from libc.stdint cimport int64_t

from hcomm_proto.ipc.sync cimport Word
from hcomm_service.engine.p2p.lists cimport Node
from hcomm_service.engine.p2p.progress cimport Progress
from hcomm_service.engine.p2p.request cimport Request, Requester
from hcomm_service.links.link cimport Status


cdef class Batch


cdef class TransferLane(Progress):
    cdef readonly int rank_count
    cdef readonly object finished
    cdef object thread
    cdef readonly object failure
    cdef object _failed
    # Requests that nobody is blocked on, from when they end until their futures are complete.
    cdef Node _ended
    cdef Word _ended_lock
    cdef Word _notifier_wake_count
    cdef bint _is_thread_done
    cdef object _completion_lock

    cdef int run(self, Batch batch) except -1
    cdef int block(self, Batch batch, size_t start_count) except -1
    cdef error_of(self, Request* request)
    cdef Request* find_ticket(self, int64_t ticket) noexcept nogil
    cdef void end_unmatched(self, Request* request) noexcept nogil
    cdef void _note_ended(self, Request* request) noexcept nogil


cdef class Batch(Requester):
    cdef Request* requests
    cdef size_t count
    cdef size_t _open_future_count
    cdef Word _unfinished_count
    cdef bint _is_blocking
    cdef TransferLane _lane
    # What the requests point into: `Transfer`s, or anything else if there are no futures to complete.
    cdef list owners
    # By the index of the request: staging buffers, tables of spans, and the arrays from `make_room`.
    cdef dict _buffers

    cdef received(self, Request* receive)
    cdef bint _make_large_room(self, Request* receive) noexcept with gil
    cdef Status _fetch(self, Request* request, const char** piece, size_t* size_bytes) noexcept with gil
    cdef Status _store(self, Request* request, const char* piece, size_t size_bytes) noexcept with gil
    cdef _buffer(self, Request* request)
    cdef int _complete_future(self, Request* request) except -1


cdef int init_batch(Batch batch, TransferLane lane, size_t count, list owners) except -1
cdef Batch new_batch(TransferLane lane, size_t count, list owners)
