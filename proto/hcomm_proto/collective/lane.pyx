"""The interface between a stream and whatever runs its collectives. It runs one whole call without the GIL.

A call's *parts* are its contiguous buffers: the inputs, and then the outputs.
"""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport SIZE_MAX

from hcomm_proto.ipc.sync cimport restore_gil, to_ns

from hcomm_proto.ops import SINGLE_PART_OPS

cnp.import_array()


cdef class PreparedCall:
    """All that a lane has worked out about a call, so that repeating it takes only the addresses of its parts."""

    def __init__(self, call, lane, int rank, int size):
        inputs, outputs = call.part_bytes(rank, size)
        self.part_bytes = <size_t*>PyMem_Calloc(len(inputs) + len(outputs), sizeof(size_t))
        if not self.part_bytes:
            raise MemoryError
        self.call, self.lane = call, lane
        self.input_count, self.part_count = len(inputs), len(inputs) + len(outputs)
        self.size_bytes, self.length_bytes = max(sum(inputs), sum(outputs)), max(inputs + outputs, default=0)
        self.has_one_part = call.op in SINGLE_PART_OPS
        for index, size_bytes in enumerate(inputs + outputs):
            self.part_bytes[index] = size_bytes

    def __dealloc__(self):
        PyMem_Free(self.part_bytes)


@cython.freelist(8)
cdef class Parts:
    """The addresses of a call's inputs and then its outputs. It keeps their memory alive."""

    def __dealloc__(self):
        PyMem_Free(self.addresses)


cdef Parts new_parts(size_t count, owner):
    cdef Parts parts = Parts.__new__(Parts)
    parts.addresses, parts._owner = <char**>PyMem_Calloc(count, sizeof(char*)), owner
    if not parts.addresses:
        raise MemoryError
    return parts


cdef Parts checked_parts(PreparedCall prepared, list arrays, size_t start_bytes, size_t stop_bytes):
    """Checks that each array holds that range of its part, since compiled code relies on it."""
    cdef cnp.ndarray array
    cdef size_t index, needed_bytes
    cdef Parts parts = new_parts(prepared.part_count, tuple(arrays))
    if <size_t>len(arrays) != prepared.part_count:
        raise ValueError(f"{prepared.call} has {prepared.part_count} parts, not {len(arrays)}")
    for index in range(prepared.part_count):
        array = <cnp.ndarray?>arrays[index]
        needed_bytes = max(min(prepared.part_bytes[index], stop_bytes), start_bytes) - start_bytes
        if <size_t>cnp.PyArray_NBYTES(array) < needed_bytes or not cnp.PyArray_IS_C_CONTIGUOUS(array):
            raise ValueError(f"part {index} of {prepared.call} is not a contiguous array of {needed_bytes} bytes")
        if needed_bytes and index >= prepared.input_count and not cnp.PyArray_ISWRITEABLE(array):
            raise ValueError(f"part {index} of {prepared.call} is read-only")
        parts.addresses[index] = cnp.PyArray_BYTES(array)
    return parts


cdef class CompiledLane:
    """The base of every `Lane`. A subclass overrides `prepare`, `execute` and `raise_error`."""

    def prepare(self, call):
        """Returns what `execute` takes, or None if this lane runs the call only through its Python methods."""
        return None

    def run(self, call, list parts, timeout_s):
        cdef PreparedCall prepared = <PreparedCall?>self.prepare(call)
        cdef Parts checked = checked_parts(prepared, parts, 0, SIZE_MAX)
        self.execute_or_raise(prepared, checked.addresses, timeout_to_ns(timeout_s))

    def run_steps(self, steps, timeout_s):
        steps.prepared_for(self).run(timeout_s)

    cdef bint execute(self, PreparedCall prepared, char** parts, int64_t timeout_ns, Gil* gil) noexcept nogil:
        """Runs a call that this lane has prepared. A timeout of 0 is the config's. It may drop the GIL, if held.

        After False, the same thread must call `raise_error`.
        """
        return False

    cdef int raise_error(self) except -1:
        raise NotImplementedError

    cdef int execute_or_raise(self, PreparedCall prepared, char** parts, int64_t timeout_ns) except -1:
        cdef Gil gil = Gil(True, NULL)
        cdef bint is_done = self.execute(prepared, parts, timeout_ns, &gil)
        restore_gil(&gil)
        return 0 if is_done else self.raise_error()


cdef int64_t timeout_to_ns(timeout_s) except -1:
    """Converts a timeout that has been checked to nanoseconds. None becomes 0, which means the config's."""
    return 0 if timeout_s is None else max(to_ns(timeout_s), 1)
