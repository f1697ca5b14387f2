"""The arithmetic of reductions. The vector code is in simd/, starting from simd/kernel.h."""

cimport cython
from cpython.buffer cimport PyBuffer_IsContiguous
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from libc.stdint cimport uint8_t, uint32_t, uintptr_t

from hcomm_proto import dtypes


cdef extern from "hcomm_service/engine/simd/kernel.h" nogil:
    enum: HCOMM_INSTRUCTION_SETS_MAX

    ctypedef struct InstructionSet "hcomm_instruction_set":
        const char* name

    size_t hcomm_list_instruction_sets(InstructionSet* sets)
    const NativeKernel* hcomm_find_kernel(const InstructionSet* set, const char* dtype_name, const char* reduction)
    void hcomm_reduce(const NativeKernel* kernel, const Operands* operands)
    bint hcomm_average(
        const NativeKernel* kernel,
        const Operands* operands,
        const uint8_t* is_scaled,
        uint32_t rank_count,
        bint is_last,
    )


cdef enum:
    SOURCES_MAX = 4096
    SECOND_TARGET_ALIGNMENT_BYTES = 64

cdef InstructionSet available_sets[HCOMM_INSTRUCTION_SETS_MAX]
cdef size_t available_set_count = hcomm_list_instruction_sets(available_sets)


def instruction_sets():
    """The instruction sets that this CPU can run, fastest first. All of them give the same bits."""
    return [available_sets[index].name.decode() for index in range(available_set_count)]


cdef class Kernel:
    """One reduction of one dtype. Without an instruction set, it takes the fastest that the CPU has."""

    def __cinit__(self, str dtype_name not None, str reduction not None, str instruction_set=None):
        if dtype_name != dtypes.WIDE_NAME:
            dtypes.reducible_dtype(dtype_name, reduction)
        names = instruction_sets()
        if instruction_set is None:
            instruction_set = names[0]
        if instruction_set not in names:
            raise ValueError(f"this CPU cannot run the instruction set {instruction_set!r}; it has {', '.join(names)}")
        cdef size_t index = names.index(instruction_set)
        self.native = hcomm_find_kernel(&available_sets[index], dtype_name.encode(), reduction.encode())
        if self.native == NULL:
            raise ValueError(f"there is no kernel for op={reduction!r} on dtype {dtype_name}")
        self.dtype_name = dtype_name
        self.reduction = reduction
        self.instruction_set = instruction_set

    cdef void reduce(self, const Operands* operands) noexcept nogil:
        hcomm_reduce(self.native, operands)

    cdef bint average(
        self, const Operands* operands, const uint8_t* is_scaled, uint32_t rank_count, bint is_last
    ) noexcept nogil:
        return hcomm_average(self.native, operands, is_scaled, rank_count, is_last)

    def reduce_buffers(self, target, sources, *, second_target=None, bint streams_second=False):
        """`reduce` for Python. It takes contiguous buffers of one size, and reads their bytes as the kernel's dtype."""
        cdef BufferOperands buffers = BufferOperands(
            self.native.item_bytes, target, sources, second_target, streams_second
        )
        with nogil:
            self.reduce(&buffers.operands)

    def average_buffers(
        self,
        target,
        sources,
        is_scaled,
        uint32_t rank_count,
        *,
        bint is_last,
        second_target=None,
        bint streams_second=False,
    ):
        """`average` for Python, on buffers as in `reduce_buffers`. Returns whether the target is scaled."""
        if self.reduction != "avg":
            raise ValueError(f"the kernel of op={self.reduction!r} cannot average")
        cdef BufferOperands buffers = BufferOperands(
            self.native.item_bytes, target, sources, second_target, streams_second
        )
        cdef bytes flags = bytes([bool(flag) for flag in is_scaled])
        if <size_t>len(flags) != buffers.operands.source_count:
            raise ValueError("is_scaled must have one flag for each source")
        if rank_count < buffers.operands.source_count:
            raise ValueError("rank_count must be at least the number of sources")
        cdef const uint8_t* first_flag = flags
        cdef bint is_target_scaled
        with nogil:
            is_target_scaled = self.average(&buffers.operands, first_flag, rank_count, is_last)
        return is_target_scaled


@cython.final
@cython.internal
cdef class BufferOperands:
    """Checks Python buffers, and holds them for as long as `operands` points into them."""

    cdef Operands operands
    cdef list views
    cdef Py_ssize_t size_bytes

    def __cinit__(self, Py_ssize_t item_bytes, target, sources, second_target, bint streams_second):
        sources = list(sources)
        if not 1 <= len(sources) <= SOURCES_MAX:
            raise ValueError(f"a kernel takes 1 to {SOURCES_MAX} sources, not {len(sources)}")
        self.views = []
        self.size_bytes = memoryview(target).nbytes
        if self.size_bytes % item_bytes:
            raise ValueError(f"{self.size_bytes} bytes are not a whole number of {item_bytes}-byte elements")
        self.operands.count = self.size_bytes // item_bytes
        self.operands.target = self.hold(target, True)
        if second_target is not None:
            self.operands.second_target = self.hold(second_target, True)
            if self.size_bytes and <uintptr_t>self.operands.second_target % SECOND_TARGET_ALIGNMENT_BYTES:
                raise ValueError(f"second_target must be aligned to {SECOND_TARGET_ALIGNMENT_BYTES} bytes")
        self.operands.streams_second = streams_second
        self.operands.source_count = len(sources)
        self.operands.sources = <const char**>PyMem_Malloc(len(sources) * sizeof(char*))
        if self.operands.sources == NULL:
            raise MemoryError
        for index, source in enumerate(sources):
            self.operands.sources[index] = self.hold(source, False)

    def __dealloc__(self):
        PyMem_Free(self.operands.sources)

    cdef char* hold(self, buffer, bint is_written) except? NULL:
        view = memoryview(buffer)
        self.views.append(view)
        cdef Py_buffer* memory = PyMemoryView_GET_BUFFER(view)
        if memory.len != self.size_bytes or not PyBuffer_IsContiguous(memory, b"C"):
            raise ValueError(f"every buffer must be contiguous, and have the target's {self.size_bytes} bytes")
        if is_written and memory.readonly:
            raise ValueError("a target must be writable")
        return <char*>memory.buf
