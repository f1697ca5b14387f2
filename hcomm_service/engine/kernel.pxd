from libc.stdint cimport uint8_t, uint32_t


cdef extern from "hcomm_service/engine/simd/types.h":
    # Only second_target needs any alignment.
    ctypedef struct Operands "hcomm_operands":
        char* target  # It may be exactly one of the sources.
        char* second_target  # NULL, or it gets the same bytes as target. It is 64-byte aligned and overlaps nothing.
        bint streams_second  # Write second_target with non-temporal stores, and fence before returning.
        const char** sources
        size_t source_count  # 1 to 4,096.
        size_t count  # Elements. It may be 0.

    ctypedef struct NativeKernel "hcomm_kernel":
        size_t item_bytes


cdef class Kernel:
    cdef const NativeKernel* native
    cdef readonly str dtype_name
    cdef readonly str reduction
    cdef readonly str instruction_set

    # Folds the sources in the strict order, rounding after each operation. Every NaN gets the bits of np.nan.
    # The kernel of "avg" gives the plain sum.
    cdef void reduce(self, const Operands* operands) noexcept nogil

    # One step of an average over rank_count ranks. Only the kernel of "avg" has it.
    #
    # A partial sum is either plain or scaled: multiplied by a power of two, which depends only on the dtype and
    # rank_count, so that it cannot overflow. is_scaled has a flag for each source.
    # With is_last, this writes the sum divided by rank_count, and returns false. Otherwise it writes the partial
    # sum, and returns whether that is scaled: it is if a source is, or if finite values overflowed.
    cdef bint average(
        self, const Operands* operands, const uint8_t* is_scaled, uint32_t rank_count, bint is_last
    ) noexcept nogil
