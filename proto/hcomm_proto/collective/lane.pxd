from libc.stdint cimport int64_t

from hcomm_proto.ipc.sync cimport Gil


cdef class PreparedCall:
    cdef readonly object call
    cdef readonly object lane
    cdef readonly size_t size_bytes
    # The size of the longest part.
    cdef readonly size_t length_bytes
    # It has at most one input and one output, which may be the same memory.
    cdef bint has_one_part
    cdef size_t input_count
    cdef size_t part_count
    cdef size_t* part_bytes


cdef class Parts:
    cdef char** addresses
    cdef object _owner


cdef class CompiledLane:
    cdef bint execute(self, PreparedCall prepared, char** parts, int64_t timeout_ns, Gil* gil) noexcept nogil
    cdef int raise_error(self) except -1
    cdef int execute_or_raise(self, PreparedCall prepared, char** parts, int64_t timeout_ns) except -1


cdef Parts new_parts(size_t count, owner)
cdef Parts checked_parts(PreparedCall prepared, list arrays, size_t start_bytes, size_t stop_bytes)
cdef int64_t timeout_to_ns(timeout_s) except -1
