"""Runs one stream's programs, on whichever thread calls it, without the GIL.

It takes the GIL only for what is rare, and hands that to `Lane` in lane.py: making links, a timeout, signal
handlers, and a call that cannot go on. Its functions return False once the call must stop, with the reason in `_error`.
"""

cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport SIZE_MAX
from libc.string cimport memcmp, memcpy

from hcomm_proto.collective.lane cimport Parts, PreparedCall, checked_parts, timeout_to_ns
from hcomm_proto.ipc.copy cimport STREAMED_OUTPUT_BYTES_MIN, copy
from hcomm_proto.ipc.region_table cimport Place, locate
from hcomm_proto.ipc.ring cimport BUFFER_BYTES, WANTS_CELLS, WANTS_ROOM, ring_shares_core
from hcomm_proto.ipc.sync cimport drop_gil, exchange, load, lock, now_ns, restore_gil, to_ns, try_lock, unlock
from hcomm_proto.ipc.system cimport PyThread_get_thread_ident
from hcomm_proto.ipc.waiting cimport sleep_limit_ns
from hcomm_service.engine.kernel cimport Operands
from hcomm_service.engine.program cimport COPY, FILL, NO_BLOCK, RECEIVE, SCRATCH, SEND, Operand
from hcomm_service.links.link cimport LEND, PENDING, READY, Mode

cnp.import_array()

# A call up to this size is over before letting go of the GIL would do another thread any good.
cdef size_t GIL_HELD_BYTES_MAX = 16 << 10


cdef void _fill(Block* block, const char* element, size_t item_bytes) noexcept nogil:
    cdef size_t done_bytes = item_bytes
    if block.size_bytes:
        memcpy(block.address, element, item_bytes)
    while done_bytes < block.size_bytes:
        memcpy(block.address + done_bytes, block.address, min(done_bytes, block.size_bytes - done_bytes))
        done_bytes *= 2


cdef class Executor(CompiledLane):
    """The compiled base of `Lane`: it runs a program in rounds, and blocks until the call has finished or failed."""

    def __init__(self, LinkGroup group not None, cnp.ndarray scratch not None, uint64_t sequence, double timeout_s):
        """`sequence` is the number of the first call."""
        self.group, self.sequence, self.recorder, self.awaited_peer = group, sequence, Recorder(), -1
        self._scratch_array, self._scratch = scratch, cnp.PyArray_BYTES(scratch)
        self._default_timeout_ns = to_ns(timeout_s)
        self._header.epoch, self._header.lane_id = group.epoch, group.lane_id

    @property
    def is_running(self):
        return load(&self._running) != 0

    @property
    def timeout_s(self):
        """The timeout of the running call."""
        return self._timeout_ns / 1e9

    def stop_calls(self):
        """Ends the running call, and keeps later ones from touching a link. Any thread may call this."""
        exchange(&self._has_failed, True)
        self.group.wake()

    def free_buffers(self):
        """Frees the scratch buffer. Call it after `stop_calls`, once no call is running."""
        self._scratch_array, self._scratch = None, NULL

    def run_segments(self, call, segments, timeout_s):
        """Runs one call whose data comes a segment at a time.

        `segments` yields the offset of a segment, the offset of the next, and the segment's parts. A segment's outputs
        are ready when the next is asked for.
        """
        cdef Program program = self.prepare(call)
        cdef Parts parts
        cdef Gil gil = Gil(True, NULL)
        cdef size_t start_bytes, stop_bytes
        cdef bint is_ok = self.begin(program, timeout_to_ns(timeout_s), &gil)
        restore_gil(&gil)
        try:
            for start_bytes, stop_bytes, arrays in segments if is_ok else ():
                parts = checked_parts(program, arrays, start_bytes, stop_bytes)
                if program.size_bytes > GIL_HELD_BYTES_MAX:
                    drop_gil(&gil)
                is_ok = self.run_span(program, parts.addresses, start_bytes, stop_bytes)
                restore_gil(&gil)
                if not is_ok:
                    break
        except BaseException as error:
            is_ok = self.abandon(program, error)
        if is_ok:
            self.end(program)
        else:
            self.raise_error()

    def record_refusal(self, uint64_t serial):
        """Counts a call that was refused for its arguments, so that sequence numbers stay in step with peers."""
        with nogil:
            lock(&self._running)
        cdef Record* record = self.recorder.add(self.sequence, serial)
        self.sequence += 1
        record.end_ns = record.start_ns
        unlock(&self._running)

    cdef bint execute(self, PreparedCall prepared, char** parts, int64_t timeout_ns, Gil* gil) noexcept nogil:
        if not self.begin(<Program>prepared, timeout_ns, gil):
            return False
        if not self.run_span(<Program>prepared, parts, 0, SIZE_MAX):
            return False
        self.end(<Program>prepared)
        return True

    cdef int raise_error(self) except -1:
        call, error, self._stopped_call, self._error = self._stopped_call, self._error, None, None
        try:
            self.stop(call, error, self._record != NULL)
        finally:
            unlock(&self._running)
        return 0

    cdef bint begin(self, Program program, int64_t timeout_ns, Gil* gil) noexcept nogil:
        """Locks the lane and starts a call. `end` unlocks it after success, and `raise_error` after failure."""
        if not try_lock(&self._running):  # Only if a client has attached to one stream twice.
            drop_gil(gil)
            lock(&self._running)
        self._gil, self._record = gil, NULL
        if load(&self._has_failed):
            return self._note_call(program)
        self._record = self.recorder.add(self.sequence, program.serial)
        self.total_bytes += program.size_bytes
        self._timeout_ns = timeout_ns or self._default_timeout_ns
        self._deadline_ns = self._record.start_ns + self._timeout_ns
        self._signals_at_ns, self.blocked_thread = 0, 0
        self._header.sequence, self._header.signature = self.sequence, program.header.signature
        self._streams_outputs = program.size_bytes >= STREAMED_OUTPUT_BYTES_MIN and program.kernel is None
        if not program.routine.is_linked and not self._link(program):
            return self._note_call(program)
        if program.size_bytes > GIL_HELD_BYTES_MAX:
            drop_gil(gil)
        return True

    cdef bint run_span(self, Program program, char** parts, size_t start_bytes, size_t stop_bytes) noexcept nogil:
        """Runs the rounds that cover bytes `start_bytes` to `stop_bytes` of each of the call's parts.

        `parts` holds the addresses of the start of that range, and `start_bytes` is where a batch starts.
        """
        if program.widens:
            return self._run_widened(program, parts)
        return self._run_rounds(program, parts, start_bytes, stop_bytes)

    cdef bint abandon(self, Program program, error) noexcept:
        """Stops a call that has begun, because its next segment will not come. `raise_error` must follow."""
        self._error = error
        return self._note_call(program)

    cdef void end(self, Program program) noexcept nogil:
        self.sequence += not program.is_preamble
        self._record.end_ns = now_ns()
        unlock(&self._running)

    cdef bint _run_widened(self, Program program, char** parts) noexcept nogil:
        cdef char* wide_parts[2]
        wide_parts[0], wide_parts[1] = <char*>self._wide_parts[0], <char*>self._wide_parts[1]
        memcpy(wide_parts[0], parts[0], sizeof(int64_t))
        self._wide_parts[0][1] = -1 if self._wide_parts[0][0] < 0 else 0
        if not self._run_rounds(program, wide_parts, 0, SIZE_MAX):
            return False
        if program.part_count > 1:
            memcpy(parts[1], wide_parts[1], sizeof(int64_t))
        return True

    cdef bint _run_rounds(self, Program program, char** parts, size_t start_bytes, size_t stop_bytes) noexcept nogil:
        cdef size_t offset_bytes = start_bytes, round_count
        cdef bint is_first
        stop_bytes = min(stop_bytes, program.length_bytes)
        while True:
            round_count, is_first = 0, offset_bytes == 0
            while not round_count or (round_count < program.batch_rounds and offset_bytes < stop_bytes):
                self._lay_out_round(program, parts, offset_bytes, offset_bytes - start_bytes, round_count)
                round_count, offset_bytes = round_count + 1, offset_bytes + program.window_bytes
            if not (is_first or self._check_if_due(False)) or not self._run_batch(program, round_count, is_first):
                return self._note_call(program)
            if offset_bytes >= stop_bytes:
                return not self.group.backlog.link_count or self._flush() or self._note_call(program)

    cdef void _lay_out_round(
        self, Program program, char** parts, size_t offset_bytes, size_t span_bytes, size_t turn
    ) noexcept nogil:
        """Works out the address and size of each block in the round that has this turn in the next batch.

        The round starts at `offset_bytes` of the call's parts, which is `span_bytes` into `parts`.
        """
        cdef Block* block
        cdef size_t index, start_bytes = 0
        for index in range(program.routine.block_count):
            block = &program.routine.blocks[turn * program.routine.block_count + index]
            block.size_bytes = program.measure(block, offset_bytes, &start_bytes)
            block.term_count, block.is_scaled = 1, False
            if block.part == SCRATCH:
                block.address = self._scratch + (block.slot * program.batch_rounds + turn) * self.group.frame_bytes_max
            else:
                block.address = parts[block.part] + span_bytes + start_bytes if block.size_bytes else NULL

    cdef bint _run_batch(self, Program program, size_t round_count, bint is_first) noexcept nogil:
        """Runs each stage for all the rounds that are laid out. algorithms/batches.py explains why."""
        cdef size_t start = 0, stop, turn, instruction_count = program.routine.instruction_count
        while start < instruction_count:
            stop = start + 1 if round_count > 1 else instruction_count
            while stop < instruction_count and not program.routine.instructions[stop].starts_stage:
                stop += 1
            for turn in range(round_count):
                self._blocks = &program.routine.blocks[turn * program.routine.block_count]
                if not self._run_steps(program, start, stop, is_first and turn == 0):
                    return False
            start = stop
        return True

    cdef bint _run_steps(self, Program program, size_t start, size_t stop, bint is_first) noexcept nogil:
        cdef Block bare = Block(SCRATCH, 0, 0, 0, NULL, 0, 0, False)
        cdef const Instruction* instruction
        cdef Block* block
        cdef Block* source
        cdef size_t index, each
        cdef bint is_ok = True
        for index in range(start, stop):
            instruction = &program.routine.instructions[index]
            block = &bare if instruction.block == NO_BLOCK else &self._blocks[instruction.block]
            if not block.size_bytes and not is_first:  # The first round has compared signatures.
                continue
            if instruction.action == SEND:
                if instruction.operand_count > 1:
                    self.group.outbox.share_next()
                for each in range(instruction.operand_count):
                    is_ok = is_ok and self._send(
                        program, <Link>self.group.by_peer[instruction.operands[each].index], block, instruction.mode
                    )
                self.group.outbox.stop_sharing()
            elif instruction.action == RECEIVE:
                is_ok = self._receive(program, <Link>self.group.by_peer[instruction.operands[0].index], block)
            elif instruction.action == COPY:
                source = &self._blocks[instruction.operands[0].index]
                copy(block.address, source.address, block.size_bytes, self._streams_outputs)
                block.term_count, block.is_scaled = source.term_count, source.is_scaled
            elif instruction.action == FILL:
                _fill(block, program.identity, program.item_bytes)
            else:
                is_ok = self._reduce(program, instruction, block)
            if not is_ok:
                return False
        return True

    cdef void _set_header(self, Program program, const Block* block) noexcept nogil:
        """Fills in the header of the frame that carries the block. Sender and receiver each work it out."""
        self._header.payload_bytes = block.size_bytes
        # The signature cannot hold `send_counts` and `recv_counts`, since no two ranks know the same ones.
        self._header.whole_bytes = program.part_bytes[block.part] if program.is_uneven and block.part != SCRATCH else 0
        self._header.tag = 2 * block.term_count + block.is_scaled if program.averages else 0

    cdef bint _send(self, Program program, Link link, const Block* block, int mode) noexcept nogil:
        cdef Wait wait = Wait(0, 0, False, False)
        self._set_header(program, block)
        cdef Status status = link.send(&self._header, block.address, <Mode>mode)
        while status == PENDING and self._idle(&wait, link, WANTS_ROOM):
            status = link.send(&self._header, block.address, <Mode>mode)
        return self._end_wait(&wait, link, status)

    cdef bint _receive(self, Program program, Link link, Block* block) noexcept nogil:
        cdef Wait wait = Wait(0, 0, False, False)
        if not self._expect(program, link, block):
            return False
        cdef bint streams = self._streams_outputs and block.part != SCRATCH
        cdef Status status = link.read_into(block.address, streams)
        while status == PENDING and self._idle(&wait, link, WANTS_CELLS):
            status = link.read_into(block.address, streams)
        return self._end_wait(&wait, link, status)

    cdef bint _reduce(self, Program program, const Instruction* instruction, Block* target) noexcept nogil:
        cdef Operands operands = Operands(
            target.address, NULL, self.group.outbox.streams, program.routine.sources, instruction.operand_count, 0
        )
        cdef Block source
        cdef Operand operand
        cdef Place place
        cdef size_t index
        cdef uint32_t term_count = 0
        if program.routine.batch_rounds_max > 1 and not self._expect_all(program, instruction, target[0]):
            return False
        for index in range(instruction.operand_count):
            operand = instruction.operands[index]
            source = target[0] if operand.is_peer else self._blocks[operand.index]
            operands.sources[index] = source.address
            if operand.is_peer and not (
                self._expect(program, <Link>self.group.by_peer[operand.index], &source)
                and self._view(<Link>self.group.by_peer[operand.index], &operands.sources[index])
            ):
                return False
            program.routine.is_scaled[index] = source.is_scaled
            term_count += source.term_count
        # A smaller result is still in cache when it is sent, and may fit the link's own buffer.
        if instruction.is_sent_next and target.size_bytes > BUFFER_BYTES:
            if instruction[1].mode != LEND or not locate(target.address, target.size_bytes, &place):
                self.group.outbox.share_next()
                operands.second_target = self.group.outbox.reserve()
        operands.count = target.size_bytes // program.item_bytes
        if program.averages:
            target.term_count = term_count
            target.is_scaled = program.kernel.average(
                &operands, program.routine.is_scaled, self.group.size, term_count == <uint32_t>self.group.size
            )
        else:
            program.kernel.reduce(&operands)
        for index in range(instruction.operand_count):
            operand = instruction.operands[index]
            if operand.is_peer and (<Link>self.group.by_peer[operand.index]).release() != READY:
                return self._note_closed(<Link>self.group.by_peer[operand.index])
        return True

    cdef bint _expect_all(self, Program program, const Instruction* instruction, Block target) noexcept nogil:
        """Waits for every frame of a reduction. While a ring's frame is viewed, room for its queue wakes nobody."""
        cdef Operand operand
        for operand in instruction.operands[:instruction.operand_count]:
            if operand.is_peer and not self._expect(program, <Link>self.group.by_peer[operand.index], &target):
                return False
        return True

    cdef bint _expect(self, Program program, Link link, Block* block) noexcept nogil:
        """Waits for the link's next frame, and checks that it is the one that carries this block of this call."""
        cdef Wait wait = Wait(0, 0, False, False)
        cdef Status status = link.peek(block.size_bytes)
        while status == PENDING and self._idle(&wait, link, WANTS_CELLS):
            status = link.peek(block.size_bytes)
        if not self._end_wait(&wait, link, status):
            return False
        if program.averages:
            block.term_count, block.is_scaled = <uint32_t>(link.header.tag >> 1), link.header.tag & 1
        self._set_header(program, block)
        return memcmp(&link.header, &self._header, sizeof(Header)) == 0 or self._note_mismatch(link)

    cdef bint _view(self, Link link, const char** payload) noexcept nogil:
        cdef Wait wait = Wait(0, 0, False, False)
        cdef Status status = link.view(payload)
        while status == PENDING and self._idle(&wait, link, WANTS_CELLS):
            status = link.view(payload)
        return self._end_wait(&wait, link, status)

    cdef bint _flush(self) noexcept nogil:
        """Waits until no link needs the caller's memory."""
        cdef Wait wait
        cdef Status status
        cdef uint32_t index
        for index in range(load(&self.group.added_count)):
            wait, status = Wait(0, 0, False, False), PENDING if (<Link>self.group.added[index]).is_backlogged else READY
            while status == PENDING:
                status = (<Link>self.group.added[index]).flush()
                if status == PENDING and not self._idle(&wait, <Link>self.group.added[index], WANTS_ROOM):
                    break
            if not self._end_wait(&wait, <Link>self.group.added[index], status):
                return False
        return True

    cdef bint _idle(self, Wait* wait, Link link, uint32_t wants) noexcept nogil:
        """Lets time pass before the next attempt on a link: it spins, or gets ready to sleep, or sleeps."""
        if self.group.is_armed():
            if not self._check_if_due(True):
                return False
            self.blocked_thread = PyThread_get_thread_ident()
            self.group.sleep(min(self._deadline_ns, self._signals_at_ns) - now_ns())
            return True
        self.awaited_peer = link.peer
        if self.group.backlog.socket_count:
            self.group.push()
        if self.group.spins and self.group.spinner.spin(wait, link.ring and ring_shares_core(link.ring), self._gil):
            return True
        wait.attempts += 1
        drop_gil(self._gil)
        self.group.arm_for(link, wants)
        return True

    cdef bint _end_wait(self, Wait* wait, Link link, Status status) noexcept nogil:
        """Cleans up after a wait on a link, and returns whether it succeeded. PENDING means it was stopped."""
        if wait.attempts:
            if self.group.is_armed():
                self.group.disarm()
            if status == READY:
                self.awaited_peer = -1
        return status == READY or (status != PENDING and self._note_closed(link))

    cdef bint _check_if_due(self, bint is_waiting) noexcept nogil:
        """Checks for failure, and if it is time, for signals and a timeout. Returns whether to go on.

        It is called between rounds, and before each sleep.
        """
        cdef int64_t clock_ns = now_ns()
        if load(&self._has_failed):
            return False
        self._signals_at_ns = self._signals_at_ns or self._record.start_ns + sleep_limit_ns(to_ns(3600))
        cdef bint is_overdue = is_waiting and clock_ns >= self._deadline_ns
        return not (is_overdue or clock_ns >= self._signals_at_ns) or self._check_deadline_and_signals(is_overdue)

    cdef bint _check_deadline_and_signals(self, bint is_overdue) noexcept with gil:
        try:
            PyErr_CheckSignals()
            if is_overdue:
                left_ns = to_ns(self.check_waiting())  # Some is left if the process was paused.
                self._deadline_ns = now_ns() + left_ns
        except BaseException as error:
            self._error = error
            return False
        self._signals_at_ns = now_ns() + sleep_limit_ns(to_ns(3600))
        return not load(&self._has_failed)

    cdef bint _link(self, Program program) noexcept with gil:
        """Waits until there is a link to every peer of the program."""
        try:
            # All are dialled at once.
            for peer in [peer for peer in program.routine.peers if not self.group.link(peer)]:
                self.awaited_peer, self.blocked_thread = peer, PyThread_get_thread_ident()
                self.await_link(peer)
            self.awaited_peer = -1
            program.routine.bind(
                {peer for peer in program.routine.peers if (<Link>self.group.links[peer]).ring != NULL}
            )
        except BaseException as error:
            self._error = error
            return False
        return True

    cdef bint _note_closed(self, Link link) noexcept with gil:
        try:
            raise link.closed_error()
        except BaseException as error:
            self._error = error
        return False

    cdef bint _note_mismatch(self, Link link) noexcept with gil:
        try:
            found = PyBytes_FromStringAndSize(<char*>&link.header, sizeof(Header))
            self.refuse_frame(link.peer, found, PyBytes_FromStringAndSize(<char*>&self._header, sizeof(Header)))
        except BaseException as error:
            self._error = error
        return False

    cdef bint _note_call(self, Program program) noexcept with gil:
        """Remembers which call has stopped, for `raise_error`. It always returns False."""
        self._stopped_call = program.call
        return False
