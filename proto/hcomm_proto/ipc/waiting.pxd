from libc.stdint cimport int64_t, uint32_t

from hcomm_proto.ipc.sync cimport Gil


# One wait, from its first attempt to its last. It starts as all zeros.
cdef struct Wait:
    uint32_t attempts
    int64_t started_ns
    bint is_past_pausing
    bint is_past_yielding


cdef class Spinner:
    cdef bint _is_crowded
    cdef int64_t _pause_ns
    cdef int64_t _yield_ns
    cdef int64_t _slow_yield_ns
    cdef int64_t _yield_again_ns
    cdef int64_t _penalty

    cdef bint spin(self, Wait* wait, bint shares_core, Gil* gil) noexcept nogil
    cdef void _yield(self, int64_t before_ns) noexcept nogil


cdef bint is_main_thread() noexcept nogil
cdef int64_t sleep_limit_ns(int64_t limit_ns) noexcept nogil
