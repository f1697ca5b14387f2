from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint32_t

from hcomm_proto.ipc.ring cimport Ring
from hcomm_proto.ipc.sync cimport Word
from hcomm_proto.ipc.system cimport pollfd
from hcomm_proto.ipc.waiting cimport Spinner
from hcomm_service.links.link cimport Backlog, Link
from hcomm_service.links.outbox cimport Outbox


cdef class LinkGroup:
    cdef readonly uint32_t epoch
    cdef readonly uint32_t lane_id
    cdef readonly size_t frame_bytes_max
    # What a tcp or grpc link keeps of the frames that its peer has not consumed. All ranks must set the same.
    cdef public size_t window_bytes
    cdef readonly dict links
    cdef readonly dict unreachable
    cdef readonly Backlog backlog
    cdef readonly Outbox outbox
    cdef Spinner spinner
    cdef bint spins
    cdef int size
    # Borrowed from `links`: by peer, and in the order in which they came.
    cdef PyObject** by_peer
    cdef PyObject** added
    cdef Word added_count
    # Counts the links that were added, and the peers that were given up.
    cdef Word changes
    cdef object _dial
    cdef set _dialled

    # A sleep in poll() watches the wake descriptor, and then these links.
    cdef pollfd* _descriptors
    cdef int _descriptor_count
    cdef PyObject** _watched
    cdef int _watched_count
    # Or else it is on the futex of the one watched link, for these reasons.
    cdef uint32_t _futex_wants
    cdef Word _is_armed
    cdef Word _wake_lock
    cdef Ring* _sleeping_ring
    cdef int _wake_descriptor

    cdef void push(self) noexcept nogil
    cdef bint is_armed(self) noexcept nogil
    cdef void arm_for(self, Link link, uint32_t wants) noexcept nogil
    cdef void watch(self, Link link, uint32_t wants) noexcept nogil
    cdef void arm(self) noexcept nogil
    cdef void sleep(self, int64_t limit_ns) noexcept nogil
    cdef void disarm(self) noexcept nogil
    cdef void interrupt(self) noexcept nogil
