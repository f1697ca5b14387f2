"""Takes a repeated blocking call from the method straight to its lane.

The first call of each kind goes the general way, which checks its arguments in Python and gives a job. If that job is
one call on the caller's own arrays, a *shortcut* notes where its parts lay. The checks depend only on what `Key` holds,
so a later call with an equal key would pass them too, and takes the shortcut.
"""

cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_AsLongAndOverflow
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.ref cimport Py_INCREF, PyObject
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp, memset

from hcomm._streams.runner cimport Runner
from hcomm_proto.collective.lane cimport Parts, PreparedCall, new_parts, timeout_to_ns

from hcomm._ops import collectives, integers
from hcomm._ops.jobs import DirectJob

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_Empty(int ndim, cnp.npy_intp* shape, cnp.dtype dtype, int is_fortran)
    void* PyArray_DESCR(cnp.ndarray array)

SHORTCUTS_MAX = 1024

cdef enum:
    DIMENSIONS_MAX = 6

# Where a part, or the result, lies.
cdef enum Source:
    NOWHERE
    X
    OUT
    NEW


cdef struct ArrayKey:
    void* dtype  # NULL if the argument is None, or was not given.
    int64_t is_writable
    int64_t ndim
    int64_t shape[DIMENSIONS_MAX]


# It has no padding, so that it can be compared as bytes.
cdef struct Key:
    PyObject* operation
    int64_t given  # A bit for each argument, since an operation refuses those that it does not take.
    int64_t root
    int64_t do_overlap
    int64_t distance_bytes  # From `x` to `out`, if they overlap.
    ArrayKey x
    ArrayKey out


# One call's arguments, borrowed from its caller.
cdef struct Arguments:
    Key key
    PyObject* x
    PyObject* out
    PyObject* reduction
    PyObject* label
    int64_t timeout_ns


cdef struct Placement:
    Source source
    size_t offset_bytes


@cython.final
cdef class Shortcut:
    """A prepared call, and how to find its parts and make its result from the arguments of a repeated call."""

    cdef Key key
    cdef object reduction
    cdef object label
    cdef tuple dtypes  # Those that the key points to.
    cdef PreparedCall prepared
    cdef Placement* placements
    cdef Parts parts
    cdef Source result
    cdef cnp.dtype new_dtype
    cdef int new_ndim
    cdef cnp.npy_intp new_shape[DIMENSIONS_MAX + 1]

    def __dealloc__(self):
        PyMem_Free(self.placements)

    cdef bint fits(self, Arguments* arguments) except -1:
        return (
            memcmp(&self.key, &arguments.key, sizeof(Key)) == 0
            and _is_same_text(self.reduction, <object>arguments.reduction)
            and _is_same_text(self.label, <object>arguments.label)
        )

    cdef new_result(self, Arguments* arguments):
        if self.result == NEW:
            Py_INCREF(self.new_dtype)  # NumPy takes this reference over.
            return PyArray_Empty(self.new_ndim, self.new_shape, self.new_dtype, False)
        return <object>arguments.x if self.result == X else <object>arguments.out if self.result == OUT else None

    cdef int run(self, Runner runner, Arguments* arguments, result) except -1:
        """Runs the call on these arguments. The caller must hold the runner's turn."""
        cdef char* starts[4]
        cdef char* start
        cdef size_t index
        starts[<int>X], starts[<int>OUT] = _address(<object>arguments.x), _address(<object>arguments.out)
        starts[<int>NEW] = _address(result)
        for index in range(self.prepared.part_count):
            if self.placements[index].source != NOWHERE:
                start = starts[<int>self.placements[index].source]
                self.parts.addresses[index] = start + self.placements[index].offset_bytes
        return runner._lane.execute_or_raise(self.prepared, self.parts.addresses, arguments.timeout_ns)


def blocking(prepare):
    """The method for an operation. `prepare` checks its arguments, and gives the job."""
    cdef bint is_all_reduce = prepare is collectives.all_reduce

    def method(self, /, *args, **kwargs):
        # Solvers reduce a number in every step. As an array, it makes the same call, and can take a shortcut.
        if is_all_reduce and len(args) == 1 and type(args[0]) in (float, int) and "out" not in kwargs:
            if type(args[0]) is int and integers.is_widened(args[0], kwargs.get("op", "sum")):
                return integers.exact_value(method(self, integers.widen(args[0]), **kwargs))
            if type(args[0]) is float or -(1 << 63) <= args[0] < 1 << 63:
                return method(self, cnp.PyArray_FROM_O(args[0]), **kwargs).item()
        cdef Runner runner = self._queue
        cdef Arguments arguments
        cdef Shortcut shortcut
        cdef bint has_key = _parse(prepare, args, kwargs, &arguments)
        digest = _digest(&arguments) if has_key else None
        shortcut = runner.shortcuts.get(digest)
        if shortcut is not None and shortcut.fits(&arguments):
            try:
                result = shortcut.new_result(&arguments)
            except MemoryError as error:
                runner.refuse(prepare.__name__, error)
                raise
            if shortcut.prepared.lane is runner._lane and runner.try_turn():
                try:
                    try:
                        shortcut.run(runner, &arguments, result)
                    finally:
                        runner.end_turn()
                except BaseException as error:
                    runner.interrupted(error)
                    raise
                return result
        try:
            job = prepare(self._place, *args, **kwargs)
        except Exception as error:
            runner.refuse(prepare.__name__, error)
            raise
        result = runner.run(job)
        if has_key and type(job) is DirectJob and (shortcut := _learn(job, &arguments, runner)) is not None:
            if len(runner.shortcuts) >= SHORTCUTS_MAX:
                runner.forget_shortcuts()
            runner.shortcuts[digest] = shortcut
        return result

    return method


cdef bint _parse(operation, tuple args, dict kwargs, Arguments* arguments) except -1:
    """Fills in `arguments`. Returns False if they are not of the kinds that a key can describe."""
    cdef int overflow = 0
    memset(arguments, 0, sizeof(Arguments))
    arguments.key.operation, arguments.key.given = <PyObject*>operation, len(args)
    arguments.x = arguments.out = arguments.reduction = arguments.label = <PyObject*>None
    if len(args) > 1:
        return False
    if args:
        arguments.x = <PyObject*>args[0]
    for name, value in kwargs.items():
        if <str>name == "out":
            arguments.key.given, arguments.out = arguments.key.given | 2, <PyObject*>value
        elif <str>name == "op" and type(value) is str:
            arguments.key.given, arguments.reduction = arguments.key.given | 4, <PyObject*>value
        elif <str>name == "root" and type(value) is int:
            arguments.key.given |= 8
            arguments.key.root = PyLong_AsLongAndOverflow(value, &overflow)
        elif <str>name == "exclusive" and type(value) is bool:
            arguments.key.given |= 32 if value else 16
        elif <str>name == "label" and (value is None or type(value) is str):
            arguments.label = <PyObject*>value
        elif <str>name == "timeout" and (value is None or (type(value) in (int, float) and 0 < value < 1e9)):
            arguments.timeout_ns = timeout_to_ns(value)
        else:
            return False
    if (
        overflow
        or not _describe(<object>arguments.x, &arguments.key.x)
        or not _describe(<object>arguments.out, &arguments.key.out)
    ):
        return False
    if arguments.key.x.dtype and arguments.key.out.dtype:
        _describe_overlap(<cnp.ndarray>arguments.x, <cnp.ndarray>arguments.out, &arguments.key)
    return True


cdef bint _describe(value, ArrayKey* key) noexcept:
    cdef int axis
    if not cnp.PyArray_CheckExact(value):
        return value is None
    cdef cnp.ndarray array = <cnp.ndarray>value
    if cnp.PyArray_NDIM(array) > DIMENSIONS_MAX or not cnp.PyArray_CHKFLAGS(array, cnp.NPY_ARRAY_CARRAY_RO):
        return False
    key.dtype, key.is_writable, key.ndim = PyArray_DESCR(array), cnp.PyArray_ISWRITEABLE(array), cnp.PyArray_NDIM(array)
    for axis in range(key.ndim):
        key.shape[axis] = cnp.PyArray_DIM(array, axis)
    return True


cdef void _describe_overlap(cnp.ndarray x, cnp.ndarray out, Key* key) noexcept:
    cdef int64_t distance_bytes = <int64_t>cnp.PyArray_BYTES(out) - <int64_t>cnp.PyArray_BYTES(x)
    if -<int64_t>cnp.PyArray_NBYTES(out) < distance_bytes < <int64_t>cnp.PyArray_NBYTES(x):
        key.do_overlap, key.distance_bytes = True, distance_bytes


cdef _digest(Arguments* arguments):
    cdef uint64_t digest = hash(<object>arguments.reduction) * <uint64_t>31 + hash(<object>arguments.label)
    cdef size_t index
    for index in range(sizeof(Key) // sizeof(uint64_t)):
        digest += (<uint64_t*>&arguments.key)[index] * (<uint64_t>0x9E3779B97F4A7C15ULL * (2 * index + 1) ^ index << 32)
    return digest >> 34


cdef Shortcut _learn(job, Arguments* arguments, Runner runner):
    """Makes a shortcut from a job that has just run.

    It returns None unless the job's parts and result all lie in the arguments, or in an array that it made for the
    result.
    """
    cdef Shortcut shortcut = Shortcut.__new__(Shortcut)
    cdef ArrayKey new
    cdef size_t index
    x, out, result = <object>arguments.x, <object>arguments.out, job.result
    shortcut.prepared = runner._lane.prepare(job.call)
    if shortcut.prepared is None:
        return None
    shortcut.key = arguments.key
    shortcut.reduction, shortcut.label = <object>arguments.reduction, <object>arguments.label
    shortcut.dtypes = getattr(x, "dtype", None), getattr(out, "dtype", None)
    shortcut.result = NOWHERE if result is None else OUT if result is out else X if result is x else NEW
    if shortcut.result == NEW:
        if not _describe(result, &new) or result.base is not None:
            return None
        shortcut.new_dtype, shortcut.new_ndim = result.dtype, new.ndim
        for index in range(<size_t>new.ndim):
            shortcut.new_shape[index] = new.shape[index]
    shortcut.parts = new_parts(shortcut.prepared.part_count, None)
    shortcut.placements = <Placement*>PyMem_Calloc(shortcut.prepared.part_count, sizeof(Placement))
    if not shortcut.placements:
        return None
    for index, part in enumerate(job.parts):
        if part.nbytes and not (
            _place(part, x, X, &shortcut.placements[index])
            or _place(part, out, OUT, &shortcut.placements[index])
            or _place(part, result, NEW, &shortcut.placements[index])
        ):
            return None
    return shortcut


cdef bint _place(part, array, Source source, Placement* placement) except -1:
    placement[0] = Placement(source, <size_t>_address(part) - <size_t>_address(array))
    return (
        array is not None
        and placement.offset_bytes + part.nbytes <= array.nbytes
        and placement.offset_bytes <= array.nbytes
    )


cdef inline char* _address(array) noexcept:
    return NULL if array is None else cnp.PyArray_BYTES(<cnp.ndarray>array)


cdef inline bint _is_same_text(first, second) except -1:
    return first is second or first == second
