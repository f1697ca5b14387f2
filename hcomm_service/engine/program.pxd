from libc.stdint cimport int32_t, uint8_t, uint32_t

from hcomm_proto.collective.lane cimport PreparedCall
from hcomm_service.engine.kernel cimport Kernel
from hcomm_service.links.link cimport Header, Mode


cpdef enum Action:
    SEND  # `block` to each peer among the operands.
    RECEIVE  # `block` from the one peer among the operands.
    REDUCE  # The operands, which are blocks and peers' frames, into `block`.
    COPY  # The one operand into `block`.
    FILL  # `block` with the program's `identity`.


cdef enum:
    NO_BLOCK = -1  # The frame is a bare header.
    SCRATCH = -1


cdef struct Operand:
    bint is_peer
    int32_t index  # A rank, or a block.


cdef struct Instruction:
    Action action
    int32_t block
    Operand* operands
    size_t operand_count
    Mode mode
    # The next instruction sends this one's result over shared memory, so it is worth staging in the same pass.
    bint is_sent_next
    bint starts_stage


cdef struct Block:
    int32_t part  # Where it lies, or SCRATCH.
    int32_t measured_part  # The part whose window it is a piece of.
    uint32_t piece
    uint32_t slot
    # In the current round:
    char* address
    size_t size_bytes
    # In an average: how many ranks' values it is the sum of, and whether that is scaled down.
    uint32_t term_count
    bint is_scaled


cdef class Routine:
    cdef readonly object schedule
    cdef readonly tuple peers
    cdef Instruction* instructions
    cdef size_t instruction_count
    # `block_count` for each round of a batch.
    cdef Block* blocks
    cdef size_t block_count
    cdef size_t batch_rounds_max
    cdef uint32_t pieces
    cdef bint is_linked
    cdef Operand* _operands
    # Room for the arguments of a reduction.
    cdef const char** sources
    cdef uint8_t* is_scaled


cdef class Program(PreparedCall):
    cdef readonly Routine routine
    cdef readonly str algorithm
    cdef Kernel kernel
    cdef char identity[16]  # One element.
    cdef bint averages
    cdef bint is_uneven
    # Its parts are one int64, which the executor widens to 128 bits. simd/wide.h says why.
    cdef bint widens
    # The sizes of an element and of the longest part, after any widening.
    cdef size_t item_bytes
    cdef size_t wire_length_bytes
    cdef readonly size_t window_bytes
    cdef readonly size_t batch_rounds
    cdef Header header
    cdef bint is_preamble
    cdef public unsigned long long serial
    cdef object __weakref__

    cdef size_t measure(self, const Block* block, size_t offset_bytes, size_t* start_bytes) noexcept nogil
