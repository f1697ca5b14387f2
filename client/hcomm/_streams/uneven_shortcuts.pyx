"""As `shortcuts`, for `gather_v` and `scatter_v`, whose job is a `JobWithPreamble`.

The arguments, which may be lists of arrays, give a key to the preamble. What that finds out from the other ranks gives
a key to the shortcut for the call itself. Without such a shortcut, the rest of the call goes the general way.
"""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport SIZE_MAX, int64_t

from hcomm._streams.runner cimport Runner
from hcomm_proto.collective.lane cimport Parts, PreparedCall, checked_parts, new_parts, timeout_to_ns

import itertools
from functools import partial

from numpy import empty

from hcomm._ops.jobs import DirectJob, or_refuse
from hcomm._streams import shortcuts

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    void* PyArray_DESCR(cnp.ndarray array)

cdef enum:
    WORDS_MAX = 512


# All that the checks depend on of a call's arrays.
cdef struct Description:
    size_t length
    int64_t words[WORDS_MAX]


@cython.final
@cython.internal
@cython.freelist(4)
cdef class Arguments:
    """One call's arguments. `key` is None unless they are of the kinds that it can describe."""

    cdef tuple key
    cdef list inputs
    cdef list outputs
    cdef object out
    cdef int64_t timeout_ns


@cython.final
cdef class Preamble:
    """A prepared preamble, with its arrays. What it sends depends only on the key, so they serve every call."""

    cdef PreparedCall prepared
    cdef Parts parts
    cdef cnp.ndarray found
    cdef list dtypes  # Those that the key points to.


@cython.final
cdef class Shortcut:
    """A prepared call, and how to find its outputs and make its result. Each input array is one whole part."""

    cdef PreparedCall prepared
    cdef Parts parts
    cdef list placements  # For each output part: the number of its array, and its offset in bytes.
    cdef object new_dtype  # None unless the call makes the array that it writes.
    cdef tuple shape  # Of that array, or of the one that `slices` cut.
    cdef list slices  # None unless the result is a list of views.

    cdef run(self, Runner runner, Arguments arguments):
        """Runs the call, and gives its result. The caller must hold the runner's turn."""
        cdef size_t index, number, offset_bytes, input_count = self.prepared.input_count
        cdef list outputs = arguments.outputs
        result = arguments.out if self.placements else None
        if self.new_dtype is not None:
            try:
                result = empty(self.shape, self.new_dtype)
            except MemoryError as error:
                runner._lane.refuse(f"refused: {error!r}")
                raise
            outputs = [result]
        for index in range(input_count):
            self.parts.addresses[index] = _address(arguments.inputs[index])
        for index in range(<size_t>len(self.placements)):
            number, offset_bytes = self.placements[index]
            self.parts.addresses[input_count + index] = _address(outputs[number]) + offset_bytes
        runner._lane.execute_or_raise(self.prepared, self.parts.addresses, arguments.timeout_ns)
        if self.slices is None:
            return result
        rows = result if self.new_dtype is not None else result.reshape(self.shape)
        return [rows[each] for each in self.slices]


def blocking(prepare):
    """The method for an operation. `prepare` checks its arguments, and gives the job."""

    def method(self, /, *args, **kwargs):
        cdef Runner runner = self._queue
        cdef Arguments arguments = _parse(prepare, args, kwargs)
        cdef Preamble preamble = runner.shortcuts.get(arguments.key)
        cdef Shortcut shortcut
        if preamble is not None and preamble.prepared.lane is runner._lane and runner.try_turn():
            try:
                try:
                    runner._lane.execute_or_raise(preamble.prepared, preamble.parts.addresses, arguments.timeout_ns)
                    found = PyBytes_FromStringAndSize(_address(preamble.found), cnp.PyArray_NBYTES(preamble.found))
                    shortcut = runner.shortcuts.get((preamble, found))
                    if shortcut is not None:
                        return shortcut.run(runner, arguments)
                    job = or_refuse(runner._lane, partial(prepare, self._place, *args, **kwargs))
                    result = job.finish(runner._lane, found)
                    _keep(runner, (preamble, found), _learn_call(job.main, arguments, runner))
                    return result
                finally:
                    runner.end_turn()
            except BaseException as error:
                runner.interrupted(error)
                raise
        try:
            job = prepare(self._place, *args, **kwargs)
        except Exception as error:
            runner.refuse(prepare.__name__, error)
            raise
        result = runner.run(job)
        if arguments.key is not None:
            _keep(runner, arguments.key, _learn_preamble(job.preamble, arguments, runner))
        return result

    return method


cdef Arguments _parse(operation, tuple args, dict kwargs):
    cdef Arguments arguments = Arguments.__new__(Arguments)
    cdef Description description
    root, label, description.length = 0, None, 0
    if len(args) != 1:
        return arguments
    for name, value in kwargs.items():
        if <str>name == "out":
            arguments.out = value
        elif <str>name == "root" and type(value) is int:
            root = value
        elif <str>name == "label" and (value is None or type(value) is str):
            label = value
        elif <str>name == "timeout" and (value is None or (type(value) in (int, float) and 0 < value < 1e9)):
            arguments.timeout_ns = timeout_to_ns(value)
        else:
            return arguments
    arguments.inputs, arguments.outputs = _describe(args[0], &description), _describe(arguments.out, &description)
    if arguments.inputs is not None and arguments.outputs is not None and not _has_overlap(arguments):
        words = PyBytes_FromStringAndSize(<char*>description.words, description.length * sizeof(int64_t))
        arguments.key = operation, root, label, words
    return arguments


cdef list _describe(value, Description* description):
    """Adds an argument to the description, and lists its arrays. None unless they are all contiguous, and fit."""
    cdef bint is_list = type(value) is list
    cdef list arrays = list(value) if is_list else [] if value is None else [value]
    cdef cnp.ndarray array
    cdef int64_t* words = description.words + description.length
    cdef int axis
    words[0] = 2 * len(arrays) + is_list
    words += 1
    for each in arrays:
        if not cnp.PyArray_CheckExact(each) or not cnp.PyArray_CHKFLAGS(<cnp.ndarray>each, cnp.NPY_ARRAY_CARRAY_RO):
            return None
        array = <cnp.ndarray>each
        # A word is left over, with which the next argument starts.
        if words - description.words + 2 + cnp.PyArray_NDIM(array) >= WORDS_MAX - 1:
            return None
        words[0], words[1] = <int64_t>PyArray_DESCR(array), 2 * cnp.PyArray_NDIM(array) + cnp.PyArray_ISWRITEABLE(array)
        for axis in range(cnp.PyArray_NDIM(array)):
            words[2 + axis] = cnp.PyArray_DIM(array, axis)
        words += 2 + cnp.PyArray_NDIM(array)
    description.length = words - description.words
    return arrays


cdef bint _has_overlap(Arguments arguments) except -1:
    """Whether an output shares memory with any other array."""
    cdef Py_ssize_t index, earlier
    for index in range(len(arguments.outputs)):
        output = arguments.outputs[index]
        for each in arguments.inputs:
            if _overlap(output, each):
                return True
        for earlier in range(index):
            if _overlap(output, arguments.outputs[earlier]):
                return True
    return False


cdef inline bint _overlap(first, second) noexcept:
    cdef int64_t distance_bytes = <int64_t>_address(second) - <int64_t>_address(first)
    return -<int64_t>cnp.PyArray_NBYTES(<cnp.ndarray>second) < distance_bytes < cnp.PyArray_NBYTES(<cnp.ndarray>first)


cdef int _keep(Runner runner, key, learnt) except -1:
    if learnt is not None:
        if len(runner.shortcuts) >= shortcuts.SHORTCUTS_MAX:
            runner.forget_shortcuts()
        runner.shortcuts[key] = learnt
    return 0


cdef Preamble _learn_preamble(job, Arguments arguments, Runner runner):
    cdef Preamble preamble = Preamble.__new__(Preamble)
    preamble.prepared = runner._lane.prepare(job.call)
    if preamble.prepared is None:
        return None
    preamble.parts, preamble.found = checked_parts(preamble.prepared, job.parts, 0, SIZE_MAX), job.result
    preamble.dtypes = [array.dtype for array in arguments.inputs + arguments.outputs]
    return preamble


cdef Shortcut _learn_call(job, Arguments arguments, Runner runner):
    """Makes a shortcut from a job that has just run, or returns None if its parts are not where a shortcut looks."""
    cdef Shortcut shortcut = Shortcut.__new__(Shortcut)
    if type(job) is not DirectJob:
        return None
    shortcut.prepared = runner._lane.prepare(job.call)
    if shortcut.prepared is None:
        return None
    input_count, outputs, result = shortcut.prepared.input_count, arguments.outputs, job.result
    if input_count and (
        <size_t>len(arguments.inputs) != input_count
        or any([_place(part, [array]) != (0, 0) for part, array in zip(job.parts, arguments.inputs)])
    ):
        return None
    if type(result) is list and result is not arguments.out:
        bounds = [0, *itertools.accumulate(map(len, result))]
        shortcut.slices = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        shortcut.shape = (bounds[-1], *result[0].shape[1:])
        result = result[0].base
    if result is not None and arguments.out is None:
        shortcut.new_dtype, shortcut.shape, outputs = result.dtype, result.shape, [result]
    shortcut.placements = [_place(part, outputs) for part in job.parts[input_count:]]
    shortcut.parts = new_parts(shortcut.prepared.part_count, None)
    return None if None in shortcut.placements else shortcut


cdef tuple _place(part, list arrays):
    """The number of the array that holds `part`, and the offset there. None if there is none."""
    cdef int64_t offset_bytes
    for number, array in enumerate(arrays):
        offset_bytes = <int64_t>_address(part) - <int64_t>_address(array) if part.nbytes else 0
        if 0 <= offset_bytes <= array.nbytes - part.nbytes:
            return number, offset_bytes
    return None


cdef inline char* _address(array) noexcept:
    return cnp.PyArray_BYTES(<cnp.ndarray>array)
