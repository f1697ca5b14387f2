"""Lists of copies and of calls that a plan runs again and again, each list in one step and without the GIL."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.ref cimport PyObject
from libc.stdint cimport SIZE_MAX, int64_t

from hcomm_proto.collective.lane cimport CompiledLane, Parts, PreparedCall, checked_parts, timeout_to_ns
from hcomm_proto.ipc.copy cimport copy
from hcomm_proto.ipc.sync cimport FOR_EVER_NS, Gil, drop_gil, now_ns, restore_gil
from hcomm_proto.ipc.waiting cimport sleep_limit_ns

cnp.import_array()

# Copying less than this is over before letting go of the GIL would do another thread any good.
cdef size_t GIL_HELD_BYTES_MAX = 256 << 10


cdef struct Copy:
    char* target
    const char* source
    size_t size_bytes


cdef struct Step:
    PyObject* prepared
    char** parts


cdef class CopyList:
    """Copies between fixed arrays, which `run` makes in order."""

    cdef Copy* _copies
    cdef list _arrays
    cdef size_t _total_bytes

    def __cinit__(self):
        self._arrays = []

    def __dealloc__(self):
        PyMem_Free(self._copies)

    def add(self, cnp.ndarray target not None, cnp.ndarray source not None):
        """Appends a copy. All must be added before the first `run`."""
        if not (target.flags.c_contiguous and source.flags.c_contiguous and target.nbytes == source.nbytes):
            raise ValueError("a copy needs contiguous arrays of one size")
        self._copies = <Copy*>_resized(self._copies, (len(self._arrays) + 1) * sizeof(Copy))
        self._copies[len(self._arrays)] = Copy(cnp.PyArray_BYTES(target), cnp.PyArray_BYTES(source), target.nbytes)
        self._arrays.append((target, source))
        self._total_bytes += target.nbytes

    def run(self):
        cdef Gil gil = Gil(True, NULL)
        cdef size_t index, count = len(self._arrays)
        if self._total_bytes > GIL_HELD_BYTES_MAX:
            drop_gil(&gil)
        for index in range(count):
            copy(self._copies[index].target, self._copies[index].source, self._copies[index].size_bytes, False)
        restore_gil(&gil)


cdef class CallList:
    """Prepared calls on fixed arrays, which `run` makes in order on one lane."""

    cdef readonly CompiledLane lane
    cdef Step* _steps
    cdef list _calls
    cdef size_t _done_count

    def __init__(self, CompiledLane lane not None, calls):
        """`calls` are pairs of a call, which the lane must be able to prepare, and its parts."""
        cdef PreparedCall prepared
        cdef Parts parts
        self.lane, self._calls = lane, []
        self._steps = <Step*>_resized(self._steps, len(calls) * sizeof(Step))
        for call, arrays in calls:
            prepared = <PreparedCall?>lane.prepare(call)
            parts = checked_parts(prepared, arrays, 0, SIZE_MAX)
            self._steps[len(self._calls)] = Step(<PyObject*>prepared, parts.addresses)
            self._calls.append((prepared, parts))

    def __dealloc__(self):
        PyMem_Free(self._steps)

    def run(self, timeout_s):
        cdef Gil gil = Gil(True, NULL)
        cdef size_t count = len(self._calls)
        self._done_count = 0
        while self._done_count < count:
            PyErr_CheckSignals()
            is_ok = self._run(count, timeout_to_ns(timeout_s), &gil)
            restore_gil(&gil)
            if not is_ok:
                self.lane.raise_error()

    cdef bint _run(self, size_t count, int64_t timeout_ns, Gil* gil) noexcept nogil:
        """Runs the remaining calls, but stops early when it is time for signal handlers. False if one failed."""
        cdef int64_t until_ns = now_ns() + sleep_limit_ns(FOR_EVER_NS)
        cdef size_t index
        for index in range(self._done_count, count):
            if not self.lane.execute(
                <PreparedCall>self._steps[index].prepared, self._steps[index].parts, timeout_ns, gil
            ):
                return False
            self._done_count = index + 1
            if not gil.is_held and now_ns() >= until_ns:
                break
        return True


cdef void* _resized(void* memory, size_t size_bytes) except NULL:
    memory = PyMem_Realloc(memory, size_bytes)
    if not memory:
        raise MemoryError
    return memory
