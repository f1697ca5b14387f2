from cpython.ref cimport PyObject
from libc.stdint cimport int64_t

from hcomm_proto.collective.lane cimport CompiledLane, Parts, PreparedCall
from hcomm_proto.ipc.sync cimport Word
from hcomm_service.engine.p2p.transfer_lane cimport TransferLane


cdef class Entry:
    cdef readonly object job
    cdef readonly object future
    cdef public object result
    cdef public object error
    cdef PreparedCall _prepared
    cdef Parts _parts
    cdef int64_t _timeout_ns
    cdef PyObject* _next
    cdef Word _is_finished


cdef class Holds:
    cdef public object failure
    cdef readonly object holding


cdef class Runner:
    cdef public str closed
    cdef public CompiledLane _lane
    cdef readonly set _queued
    cdef readonly Holds waits
    cdef dict shortcuts
    # The session's mailbox, once a transfer has gone the general way.
    cdef public object _mailbox
    cdef Word _turn
    cdef unsigned long _turn_owner
    # Entries that the worker has yet to take. They are borrowed from `_outstanding`.
    cdef Word _list_lock
    cdef PyObject* _first
    cdef PyObject* _last
    cdef object _outstanding
    # Futex words: each is incremented to wake the thread that sleeps on it.
    cdef Word _worker_wake_count
    cdef Word _notifier_wake_count
    cdef Word _is_stopping

    cdef TransferLane open_mailbox(self)
    cdef bint try_turn(self) except -1
    cdef void end_turn(self) noexcept nogil
    cpdef interrupted(self, error)
    cdef void _take_turn(self) noexcept nogil
    cdef PyObject* _next_entry(self) noexcept nogil
    cdef bint _execute(self, Entry entry, CompiledLane lane) noexcept nogil
    cdef void _keep_error(self, Entry entry, CompiledLane lane) noexcept with gil
