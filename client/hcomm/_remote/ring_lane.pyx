"""One stream's collectives, handed to a daemon on this machine without the GIL.

hcomm_proto/collective/staging_ring.pyx has the protocol.
"""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from hcomm_proto.collective.lane cimport CompiledLane, PreparedCall, timeout_to_ns
from hcomm_proto.collective.staging_ring cimport (
    CALL_FAILED,
    KNOWN_CALLS,
    NEXT_SEGMENT,
    REFUSE,
    RUN_IN_PLACE,
    RUN_STAGED,
    SEGMENT_DONE,
    Layout,
    Message,
    StagingRing,
)
from hcomm_proto.ipc.copy cimport STREAMED_OUTPUT_BYTES_MIN, copy
from hcomm_proto.ipc.region_table cimport Place, locate
from hcomm_proto.ipc.ring cimport CELL_BODY_BYTES, Cell, ring_body_to_write, ring_consume
from hcomm_proto.ipc.sync cimport FOR_EVER_NS, Gil, Word, drop_gil, lock, restore_gil, try_lock, unlock
from hcomm_proto.ipc.system cimport PyThread_get_thread_ident
from hcomm_proto.ipc.waiting cimport Wait, is_main_thread, sleep_limit_ns

import itertools

from hcomm_proto.collective.staging_ring import NOTE_BYTES_MAX
from hcomm_proto.errors import error_from_proto, printable
from hcomm_proto.collective.parts import read_part, write_part
from hcomm_proto.ipc.regions import region_at
from hcomm_proto.v1 import common_pb2

cnp.import_array()

# Up to this size, copying an array costs less than finding out where it lies, or than letting go of the GIL.
cdef size_t SMALL_BYTES_MAX = 8 << 10
cdef Py_ssize_t PREPARED_MAX = KNOWN_CALLS


cdef class DescribedCall(PreparedCall):
    """A prepared call, with the encoded description that the daemon is sent the first time that it runs."""

    cdef uint64_t serial
    cdef bytes description
    cdef const char* note
    cdef size_t note_bytes


cdef class RingLane(CompiledLane):
    """The client's lane for one stream: it sends each call to the daemon through a ring, and waits for the reply."""

    cdef object _geometry
    cdef object _attach
    cdef object _owner
    cdef object _pipe
    cdef StagingRing _ring
    cdef dict _prepared
    cdef object _serials
    # The serial of the call that the daemon has in each slot of its table.
    cdef uint64_t _known[KNOWN_CALLS]
    cdef Word _running
    cdef readonly unsigned long blocked_thread  # The one that runs a call, or 0.
    cdef bint _is_closed
    # Of the running call: its parts if some can be reached only through Python, and our reason or the daemon's for
    # stopping it.
    cdef object _indirect_parts
    cdef object _error
    cdef object _refusal
    cdef object _stopped_call
    # The address and size of each part that the daemon was using in place when the call was stopped.
    cdef list _placed

    def __init__(self, geometry, attach, owner):
        """`attach()` returns the pipe to the daemon, and the `StagingRing` on it."""
        self._geometry, self._attach, self._owner = geometry, attach, owner
        self._prepared, self._serials = {}, itertools.count(1)

    def prepare(self, call):
        key = call.signature, call.plan_key
        cdef DescribedCall prepared = self._prepared.get(key)
        if prepared is None:
            prepared = DescribedCall(call, self, self._geometry.rank, self._geometry.size)
            prepared.serial, prepared.description = next(self._serials), call.proto.SerializeToString()
            prepared.note, prepared.note_bytes = prepared.description, min(len(prepared.description), NOTE_BYTES_MAX)
            if len(self._prepared) >= PREPARED_MAX:
                self._prepared.clear()
            self._prepared[key] = prepared
        return prepared

    def run_indirect(self, call, parts, timeout_s):
        prepared = self.prepare(call)
        self._indirect_parts = parts
        try:
            self.execute_or_raise(prepared, NULL, timeout_to_ns(timeout_s))
        finally:
            self._indirect_parts = None

    def refuse(self, description):
        cdef bytes text = printable(description)[:1000].encode()
        cdef Gil gil = Gil(True, NULL)
        cdef Cell* cell
        self._acquire(&gil)
        restore_gil(&gil)
        try:
            if self._ring is None:
                self._pipe, self._ring = self._attach()
            cell = self._reserve(&gil)
            restore_gil(&gil)
            error, self._error = self._error, None
            if cell:  # If the daemon has gone, the next call says so.
                memcpy(ring_body_to_write(&self._ring.end.ring), <char*>text, len(text))
                self._ring.send(cell, Message(REFUSE, 0, len(text), 0))
        finally:
            self._release()
        if error is not None:  # The daemon will never hear of this call.
            self._owner.abort_interrupted(error, "a refused collective")
            raise error

    def close(self):
        """Closes the pipe, from any thread. If a call is running, the pipe is closed when that call ends."""
        self._is_closed = True
        if try_lock(&self._running):
            pipe, self._pipe, self._ring = self._pipe, None, None
            self._prepared.clear()
            unlock(&self._running)
            if pipe is not None:
                pipe.close()

    cdef bint execute(self, PreparedCall prepared, char** parts, int64_t timeout_ns, Gil* gil) noexcept nogil:
        """Runs a call in the daemon. If `parts` is NULL, the data is reached through `_indirect_parts`."""
        self._acquire(gil)
        if prepared.size_bytes > SMALL_BYTES_MAX:
            drop_gil(gil)
        if self._ring is None and not self._try_open():
            return self._note_call(prepared)
        if not self._run(<DescribedCall>prepared, parts, timeout_ns, gil):
            return self._note_call(prepared)
        self._release()
        return True

    cdef int raise_error(self) except -1:
        call, error, refusal, placed = self._stopped_call, self._error, self._refusal, self._placed
        self._stopped_call = self._error = self._refusal = self._placed = None
        if error is None and self._ring is not None:
            error = self._ring.end.interruption
        self._release()
        try:
            if error is None:
                raise refusal or self._owner.why_ended()
            self._owner.abort_interrupted(error, call)  # The daemon is still in the call.
            raise error
        finally:
            # A daemon that wakes would write the outputs, and its peers would read inputs that the caller has changed.
            if placed and refusal is None and self._owner.is_abandoned:
                for address, size_bytes in placed:
                    region, offset_bytes = region_at(address)
                    region.withdraw(offset_bytes, size_bytes)

    cdef void _acquire(self, Gil* gil) noexcept nogil:
        if not try_lock(&self._running):
            drop_gil(gil)
            lock(&self._running)
        self.blocked_thread = PyThread_get_thread_ident()

    cdef void _release(self) noexcept nogil:
        self.blocked_thread = 0
        unlock(&self._running)
        if self._is_closed:
            self._close_with_gil()

    cdef bint _run(self, DescribedCall prepared, char** parts, int64_t timeout_ns, Gil* gil) noexcept nogil:
        cdef Message request = Message(RUN_STAGED, prepared.serial % KNOWN_CALLS, 0, timeout_ns)
        cdef Cell* cell = self._reserve(gil)
        if not cell or self._ring.end.has_ended:
            return False
        if self._known[request.call_slot] != prepared.serial:
            self._known[request.call_slot], request.note_bytes = prepared.serial, prepared.note_bytes
            memcpy(self._ring.note, prepared.note, prepared.note_bytes)
        if (
            parts
            and prepared.size_bytes > SMALL_BYTES_MAX
            and self._place(prepared, parts, <Place*>ring_body_to_write(&self._ring.end.ring))
        ):
            request.verb = RUN_IN_PLACE
            self._ring.send(cell, request)
            if not self._await_reply(request.call_slot, gil):
                return self._note_placed(prepared, parts)
            return self._collect_placed(prepared, parts)
        if self._ring.end.has_ended:
            return False
        cdef Layout layout = self._ring.lay_out(prepared)
        cdef size_t sent = 0, done
        for done in range(layout.segment_count):
            while sent < min(done + layout.slot_count, layout.segment_count):
                cell = self._reserve(gil)
                if not cell or not self._copy(prepared, parts, &layout, sent, False):
                    return False
                self._ring.send(cell, request)
                request.verb, sent = NEXT_SEGMENT, sent + 1
            if not self._await_reply(request.call_slot, gil) or not self._copy(prepared, parts, &layout, done, True):
                return False
            if done % 16 == 15 and is_main_thread() and not self._run_signal_handlers():
                return False
        return True

    cdef Cell* _reserve(self, Gil* gil) noexcept nogil:
        """Waits for a free cell. NULL if the daemon has gone, or a signal handler has raised."""
        cdef Cell* cell = self._ring.reserve(0, gil)
        while not cell and not self._ring.end.has_ended and (not is_main_thread() or self._run_signal_handlers()):
            cell = self._ring.reserve(sleep_limit_ns(FOR_EVER_NS), gil)
        return cell

    cdef bint _collect_placed(self, PreparedCall prepared, char** parts) noexcept nogil:
        """Fetches any output that the daemon wrote in place, but whose region another call has withdrawn meanwhile."""
        cdef size_t index
        cdef Place place
        for index in range(prepared.input_count, prepared.part_count):
            if prepared.part_bytes[index] and not locate(parts[index], prepared.part_bytes[index], &place):
                if not self._read_back(parts[index], prepared.part_bytes[index]):
                    return False
        return True

    cdef bint _place(self, PreparedCall prepared, char** parts, Place* places) noexcept nogil:
        """Fills in where each part lies in shared memory. Returns False unless the daemon can reach them all."""
        cdef size_t index
        cdef Place place
        if prepared.part_count * sizeof(Place) > CELL_BODY_BYTES:
            return False
        for index in range(prepared.part_count):
            place = Place(0, 0)
            if prepared.part_bytes[index] and not (
                locate(parts[index], prepared.part_bytes[index], &place) and self._ring.end.export(place.region_id)
            ):
                return False
            places[index] = place
        return True

    cdef bint _copy(
        self, PreparedCall prepared, char** parts, const Layout* layout, size_t segment, bint is_outward
    ) noexcept nogil:
        """Copies one segment of the inputs to the staging memory, or if `is_outward`, of the outputs from it."""
        cdef size_t index, size_bytes, offset_bytes = segment * layout.step_bytes
        cdef size_t start = prepared.input_count if is_outward else 0
        cdef char* staged
        cdef bint streams
        for index in range(start, prepared.part_count if is_outward else prepared.input_count):
            if prepared.part_bytes[index] <= offset_bytes:
                continue
            staged = self._ring.address(layout, segment, index)
            size_bytes = min(prepared.part_bytes[index] - offset_bytes, layout.step_bytes)
            if not parts:
                if not self._copy_indirect(index, offset_bytes, staged, size_bytes, is_outward):
                    return False
            elif is_outward:
                # An output that is also the input has just been read, and is still in cache.
                streams = prepared.size_bytes >= STREAMED_OUTPUT_BYTES_MIN and (index == 0 or parts[index] != parts[0])
                copy(parts[index] + offset_bytes, staged, size_bytes, streams)
            else:
                copy(staged, parts[index] + offset_bytes, size_bytes, False)
        return True

    cdef bint _await_reply(self, uint32_t call_slot, Gil* gil) noexcept nogil:
        cdef Wait wait = Wait(0, 0, False, False)
        cdef Message reply
        while not self._ring.receive(&reply, &wait, sleep_limit_ns(FOR_EVER_NS), gil):
            if self._ring.end.has_ended or (is_main_thread() and not self._run_signal_handlers()):
                return False
        ring_consume(&self._ring.end.ring, False)
        if reply.verb == SEGMENT_DONE:
            return True
        self._known[call_slot] = 0  # The daemon may have refused the description.
        return self._note_failure(reply.note_bytes if reply.verb == CALL_FAILED else 0)

    # The rest is rare, and takes the GIL. Each gives False if the call must stop, with the reason in `_error`.

    cdef bint _try_open(self) noexcept with gil:
        try:
            self._pipe, self._ring = self._attach()
        except BaseException as error:
            self._error = error
        return self._error is None

    cdef bint _copy_indirect(
        self, size_t index, size_t offset_bytes, char* staged, size_t size_bytes, bint is_outward
    ) noexcept with gil:
        try:
            memory = self._ring._memory
            start_bytes = <uintptr_t>staged - <uintptr_t>cnp.PyArray_BYTES(memory)
            move = write_part if is_outward else read_part
            move(self._indirect_parts[index], offset_bytes, memory[start_bytes : start_bytes + size_bytes])
        except BaseException as error:
            self._error = error
        return self._error is None

    cdef bint _run_signal_handlers(self) noexcept with gil:
        try:
            PyErr_CheckSignals()
        except BaseException as error:
            self._error = error
        return self._error is None

    cdef bint _note_failure(self, uint64_t note_bytes) noexcept with gil:
        try:
            note = self._ring.note[:min(note_bytes, <uint64_t>NOTE_BYTES_MAX)]
            self._refusal = error_from_proto(common_pb2.Error.FromString(note))
        except BaseException as error:
            self._error = error
        return False

    cdef bint _read_back(self, char* part, size_t size_bytes) noexcept with gil:
        try:
            region, offset_bytes = region_at(<uintptr_t>part)
            region.read_back(offset_bytes, size_bytes)
        except BaseException as error:
            self._error = error
        return self._error is None

    cdef bint _note_placed(self, PreparedCall prepared, char** parts) noexcept with gil:
        self._placed = [
            (<uintptr_t>parts[index], prepared.part_bytes[index])
            for index in range(prepared.part_count)
            if prepared.part_bytes[index]
        ]
        return False

    cdef bint _note_call(self, PreparedCall prepared) noexcept with gil:
        self._stopped_call = prepared.call
        return False

    cdef void _close_with_gil(self) noexcept with gil:
        self.close()
