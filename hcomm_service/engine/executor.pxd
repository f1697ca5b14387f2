from libc.stdint cimport int64_t, uint32_t, uint64_t

from hcomm_proto.collective.lane cimport CompiledLane
from hcomm_proto.ipc.sync cimport Gil, Word
from hcomm_proto.ipc.waiting cimport Wait
from hcomm_service.engine.program cimport Block, Instruction, Program
from hcomm_service.engine.recorder cimport Record, Recorder
from hcomm_service.links.group cimport LinkGroup
from hcomm_service.links.link cimport Header, Link, Status


cdef class Executor(CompiledLane):
    cdef readonly LinkGroup group
    cdef readonly Recorder recorder
    cdef readonly uint64_t sequence
    cdef readonly uint64_t total_bytes
    cdef readonly int awaited_peer
    # The thread that the running call has put to sleep, or 0.
    cdef readonly unsigned long blocked_thread
    cdef int64_t _default_timeout_ns
    cdef object _scratch_array
    cdef char* _scratch
    cdef Word _running
    cdef Word _has_failed

    # The state of the running call:
    cdef Gil* _gil
    cdef Record* _record
    cdef Header _header
    # Those of the round whose steps are running.
    cdef Block* _blocks
    cdef bint _streams_outputs
    # The input and the output of a program that widens them. Each has its low half first.
    cdef int64_t _wide_parts[2][2]
    cdef int64_t _timeout_ns
    cdef int64_t _deadline_ns
    cdef int64_t _signals_at_ns
    cdef object _error
    cdef object _stopped_call

    cdef bint begin(self, Program program, int64_t timeout_ns, Gil* gil) noexcept nogil
    cdef bint run_span(self, Program program, char** parts, size_t start_bytes, size_t stop_bytes) noexcept nogil
    cdef bint abandon(self, Program program, error) noexcept
    cdef void end(self, Program program) noexcept nogil

    cdef bint _run_widened(self, Program program, char** parts) noexcept nogil
    cdef bint _run_rounds(self, Program program, char** parts, size_t start_bytes, size_t stop_bytes) noexcept nogil
    cdef void _lay_out_round(
        self, Program program, char** parts, size_t offset_bytes, size_t span_bytes, size_t turn
    ) noexcept nogil
    cdef bint _run_batch(self, Program program, size_t round_count, bint is_first) noexcept nogil
    cdef bint _run_steps(self, Program program, size_t start, size_t stop, bint is_first) noexcept nogil
    cdef void _set_header(self, Program program, const Block* block) noexcept nogil
    cdef bint _send(self, Program program, Link link, const Block* block, int mode) noexcept nogil
    cdef bint _receive(self, Program program, Link link, Block* block) noexcept nogil
    cdef bint _reduce(self, Program program, const Instruction* instruction, Block* target) noexcept nogil
    cdef bint _expect_all(self, Program program, const Instruction* instruction, Block target) noexcept nogil
    cdef bint _expect(self, Program program, Link link, Block* block) noexcept nogil
    cdef bint _view(self, Link link, const char** payload) noexcept nogil
    cdef bint _flush(self) noexcept nogil
    cdef bint _idle(self, Wait* wait, Link link, uint32_t wants) noexcept nogil
    cdef bint _end_wait(self, Wait* wait, Link link, Status status) noexcept nogil
    cdef bint _check_if_due(self, bint is_waiting) noexcept nogil
    cdef bint _check_deadline_and_signals(self, bint is_overdue) noexcept with gil
    cdef bint _link(self, Program program) noexcept with gil
    cdef bint _note_closed(self, Link link) noexcept with gil
    cdef bint _note_mismatch(self, Link link) noexcept with gil
    cdef bint _note_call(self, Program program) noexcept with gil
