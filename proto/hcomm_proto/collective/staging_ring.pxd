# How a client asks a daemon on its machine for one stream's collectives. staging_ring.pyx has the protocol.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from hcomm_proto.collective.lane cimport PreparedCall
from hcomm_proto.ipc.ring cimport Cell, RingEnd
from hcomm_proto.ipc.sync cimport Gil
from hcomm_proto.ipc.waiting cimport Spinner, Wait


cdef enum Verb:
    # From the client:
    RUN_STAGED = 1
    RUN_IN_PLACE = 2  # The cell's body has a `Place` for each part.
    NEXT_SEGMENT = 3
    REFUSE = 4  # The body has the description.
    # From the daemon:
    SEGMENT_DONE = 5
    CALL_FAILED = 6  # The note is the `Error`.


cdef enum:
    KNOWN_CALLS = 2048


# The head of a cell.
cdef struct Message:
    uint32_t verb
    uint32_t call_slot
    uint64_t note_bytes
    int64_t timeout_ns


cdef struct Layout:
    size_t step_bytes  # The most of one part that a segment holds.
    size_t stride_bytes  # From one part to the next within a slot.
    size_t slot_bytes
    size_t slot_count
    size_t segment_count


cdef class StagingRing:
    cdef RingEnd end
    cdef Spinner _spinner
    cdef object _memory
    cdef char* note
    cdef char* _staging
    cdef size_t _staging_bytes
    cdef size_t _single_step_bytes
    cdef size_t _split_step_bytes

    cdef Layout lay_out(self, PreparedCall prepared) noexcept nogil
    cdef char* address(self, const Layout* layout, size_t segment, size_t part) noexcept nogil
    cdef Cell* reserve(self, int64_t limit_ns, Gil* gil) noexcept nogil
    cdef void send(self, Cell* cell, Message message) noexcept nogil
    cdef const Cell* receive(self, Message* message, Wait* wait, int64_t limit_ns, Gil* gil) noexcept nogil
