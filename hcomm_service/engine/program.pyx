"""What the executor runs, as flat arrays. compiler.py makes them.

A *routine* is a schedule as instructions, whatever the sizes. A *program* is a routine with one call's sizes, kernel
and header. Both belong to one lane, which keeps its working state in them.
"""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.string cimport memcpy

from hcomm_proto.ipc.ring cimport BUFFER_BYTES

# A frame of this size fits a ring's own buffer, and a round of them stays in a core's own cache.
SMALL_FRAME_BYTES = BUFFER_BYTES


cdef class Routine:
    """A schedule as arrays of instructions and blocks, which calls of any size can share."""

    def __init__(self, schedule, list blocks, list instructions, size_t batch_rounds_max):
        """`blocks` and `instructions` are the `Location`s and `Instruction`s of compiler.py."""
        cdef size_t operand_count = sum([len(each.operands) for each in instructions]), index
        self.instructions = <Instruction*>PyMem_Calloc(len(instructions), sizeof(Instruction))
        self.blocks = <Block*>PyMem_Calloc(len(blocks) * batch_rounds_max, sizeof(Block))
        self._operands = <Operand*>PyMem_Calloc(operand_count, sizeof(Operand))
        self.sources = <const char**>PyMem_Calloc(operand_count, sizeof(char*))
        self.is_scaled = <uint8_t*>PyMem_Calloc(operand_count, 1)
        if not (self.instructions and self.blocks and self._operands and self.sources and self.is_scaled):
            raise MemoryError
        self.schedule, self.pieces, self.batch_rounds_max = schedule, schedule.pieces, batch_rounds_max
        self.peers = tuple(sorted({index_ for each in instructions for is_peer, index_ in each.operands if is_peer}))
        self.block_count, self.instruction_count = len(blocks), len(instructions)
        for index, block in enumerate(blocks * batch_rounds_max):
            self.blocks[index] = Block(block.part, block.measured_part, block.piece, block.slot, NULL, 0, 0, False)
        cdef Operand* operand = self._operands
        for index, each in enumerate(instructions):
            self.instructions[index] = Instruction(
                each.action, each.block, operand, len(each.operands), each.mode, False, each.starts_stage
            )
            for is_peer, number in each.operands:
                operand[0] = Operand(is_peer, number)
                operand += 1

    def __dealloc__(self):
        PyMem_Free(self.instructions)
        PyMem_Free(self.blocks)
        PyMem_Free(self._operands)
        PyMem_Free(self.sources)
        PyMem_Free(self.is_scaled)

    def bind(self, set memory_peers):
        """Marks the reductions whose result is sent over shared memory next, once every peer has a link.

        `memory_peers` are the peers whose link is a ring.
        """
        cdef Instruction* send
        cdef size_t index
        for index in range(1, self.instruction_count):
            send = &self.instructions[index]
            if send.action == SEND and send[-1].action == REDUCE and send[-1].block == send.block:
                send[-1].is_sent_next = any(
                    [send.operands[each].index in memory_peers for each in range(send.operand_count)]
                )
        self.is_linked = True


cdef class Program(PreparedCall):
    """A routine together with the sizes, kernel and frame header of one call."""

    def __init__(
        self,
        call,
        lane,
        geometry,
        Routine routine not None,
        *,
        str algorithm,
        Kernel kernel,
        size_t window_bytes,
        bytes identity not None=b"",
    ):
        """A round takes `window_bytes` of every part. Only a call that reduces has a kernel.

        `identity` is the element that a `FILL` repeats.
        """
        PreparedCall.__init__(self, call, lane, geometry.rank, geometry.size)
        self.routine, self.algorithm, self.kernel, self.window_bytes = routine, algorithm, kernel, window_bytes
        segment_bytes = geometry.segment_bytes if self.has_one_part else geometry.split_segment_bytes
        self.batch_rounds = min(routine.batch_rounds_max, segment_bytes // window_bytes)
        self.averages = call.reduction == "avg"
        self.is_uneven, self.is_preamble = call.has_own_counts, bool(call.preamble_of)
        self.item_bytes = call.wire_dtype.itemsize if kernel is None else kernel.native.item_bytes
        self.widens = self.item_bytes != call.wire_dtype.itemsize
        self.wire_length_bytes = self.item_bytes if self.widens else self.length_bytes
        memcpy(self.identity, <const char*>identity, min(<size_t>len(identity), sizeof(self.identity)))
        memcpy(self.header.signature, <const char*>call.signature, sizeof(self.header.signature))

    def sent_bytes(self, size_t offset_bytes):
        """Returns how many bytes this rank sends in the round that starts at `offset_bytes`."""
        cdef size_t total_bytes = 0, start_bytes = 0
        cdef Instruction instruction
        for instruction in self.routine.instructions[:self.routine.instruction_count]:
            if instruction.action == SEND and instruction.block != NO_BLOCK:
                total_bytes += instruction.operand_count * self.measure(
                    &self.routine.blocks[instruction.block], offset_bytes, &start_bytes
                )
        return total_bytes

    cdef size_t measure(self, const Block* block, size_t offset_bytes, size_t* start_bytes) noexcept nogil:
        """The size of a block in the round that starts at `offset_bytes`, and its start within that round's window."""
        cdef size_t part_bytes = (
            self.wire_length_bytes if block.measured_part < 0 else self.part_bytes[block.measured_part]
        )
        cdef size_t window_bytes = min(part_bytes - min(part_bytes, offset_bytes), self.window_bytes), count
        if self.routine.pieces == 1:
            start_bytes[0] = 0
            return window_bytes
        count = window_bytes // self.item_bytes
        start_bytes[0] = count * block.piece // self.routine.pieces * self.item_bytes
        return count * (block.piece + 1) // self.routine.pieces * self.item_bytes - start_bytes[0]
