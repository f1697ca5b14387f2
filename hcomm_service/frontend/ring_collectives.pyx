"""Runs one stream's collectives for a client. hcomm_proto/collective/staging_ring.pyx has the protocol."""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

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
from hcomm_proto.ipc.region_table cimport Place
from hcomm_proto.ipc.ring cimport CELL_BODY_BYTES, Cell, ring_body_to_read, ring_consume, snapshot
from hcomm_proto.ipc.sync cimport FOR_EVER_NS, Gil
from hcomm_proto.ipc.waiting cimport Wait
from hcomm_service.engine.executor cimport Executor
from hcomm_service.engine.program cimport Program

from google.protobuf.message import DecodeError

from hcomm_proto.collective.call import Call
from hcomm_proto.collective.staging_ring import NOTE_BYTES_MAX
from hcomm_proto.errors import HcommError, ResourceError, error_to_proto
from hcomm_proto.v1 import common_pb2
from hcomm_service.frontend.errors import BadClientError, ClientGoneError, unmapped_error

cdef enum:
    PLACES_MAX = CELL_BODY_BYTES // 16

cdef size_t ERROR_CHARS_MAX = NOTE_BYTES_MAX // 8


cdef class RingCollectiveServer:
    """The daemon's end of a client's `RingLane`: it reads calls from the ring, and runs them on a lane."""

    cdef Executor _lane
    cdef StagingRing _ring
    cdef int _rank
    cdef int _size
    cdef list _programs
    cdef PyObject* _known[KNOWN_CALLS]  # Borrowed from `_programs`.
    cdef char** _parts
    cdef Place _places[PLACES_MAX]
    cdef Gil _gil
    cdef bint _is_over

    def __init__(self, Executor lane not None, geometry, staging, end, share):
        self._lane, self._ring, self._size = lane, StagingRing(end, staging, geometry, share), geometry.size
        self._rank = geometry.rank
        self._programs = [None] * KNOWN_CALLS
        self._parts = <char**>PyMem_Calloc(2 * geometry.size, sizeof(char*))
        if not self._parts:
            raise MemoryError

    def __dealloc__(self):
        PyMem_Free(self._parts)

    def serve(self):
        """Serves calls on this thread until the client has gone or has broken the protocol."""
        cdef Message request
        cdef const Cell* cell
        with nogil:
            while not self._is_over:
                cell = self._receive(&request)
                if not cell:
                    break
                self._serve_one(&request)

    cdef const Cell* _receive(self, Message* request) noexcept nogil:
        cdef Wait wait = Wait(0, 0, False, False)
        cdef const Cell* cell = NULL
        while not cell:
            cell = self._ring.receive(request, &wait, FOR_EVER_NS, &self._gil)
            if self._ring.end.has_ended:
                break
        return cell

    cdef void _serve_one(self, const Message* request) noexcept nogil:
        cdef bint is_call = request.verb == RUN_STAGED or request.verb == RUN_IN_PLACE
        if request.verb == REFUSE and request.note_bytes <= CELL_BODY_BYTES:
            self._refuse(request.note_bytes)
        elif request.verb == NEXT_SEGMENT:  # Of a call that has failed.
            ring_consume(&self._ring.end.ring, False)
        elif not is_call or request.call_slot >= KNOWN_CALLS or not 0 <= request.timeout_ns <= FOR_EVER_NS:
            self._drop_client("a request makes no sense")
        elif request.note_bytes and not self._learn(request.call_slot, request.note_bytes):
            ring_consume(&self._ring.end.ring, False)
        elif not self._known[request.call_slot]:
            self._drop_client("it named a call that it had not described")
        elif request.verb == RUN_STAGED:
            ring_consume(&self._ring.end.ring, False)
            self._run_staged(<Program>self._known[request.call_slot], request.timeout_ns)
        else:
            self._run_in_place(<Program>self._known[request.call_slot], request.timeout_ns)

    cdef void _run_in_place(self, Program program, int64_t timeout_ns) noexcept nogil:
        cdef size_t index
        if program.part_count > PLACES_MAX:
            self._drop_client("it placed more parts than a request holds")
            return
        snapshot(self._places, ring_body_to_read(&self._ring.end.ring), program.part_count * sizeof(Place))
        ring_consume(&self._ring.end.ring, False)
        # Reading the socket can unmap a region, so that is all done before any address is kept.
        for index in range(program.part_count):
            if program.part_bytes[index]:
                self._ring.end.resolve(self._places[index], 0)
        for index in range(program.part_count):
            self._parts[index] = self._ring.end.imported.resolve(self._places[index], program.part_bytes[index])
            if program.part_bytes[index] and not self._parts[index]:
                self._refuse_unmapped()
                return
        if self._lane.execute(program, self._parts, timeout_ns, &self._gil):
            self._reply(SEGMENT_DONE, 0)
        else:
            self._reply_with_lanes_error()

    cdef void _run_staged(self, Program program, int64_t timeout_ns) noexcept nogil:
        cdef Layout layout = self._ring.lay_out(program)
        cdef size_t segment, index
        cdef bint is_ok = self._lane.begin(program, timeout_ns, &self._gil)
        for segment in range(layout.segment_count if is_ok else 0):
            if segment:
                self._reply(SEGMENT_DONE, 0)
                is_ok = self._await_segment(program)
            for index in range(program.part_count):
                self._parts[index] = self._ring.address(&layout, segment, index)
            is_ok = is_ok and self._lane.run_span(
                program, self._parts, segment * layout.step_bytes, (segment + 1) * layout.step_bytes
            )
            if not is_ok:
                break
        if is_ok:
            self._lane.end(program)
            self._reply(SEGMENT_DONE, 0)
        else:
            self._reply_with_lanes_error()

    cdef bint _await_segment(self, Program program) noexcept nogil:
        cdef Message request
        cdef const Cell* cell = self._receive(&request)
        if cell and request.verb == NEXT_SEGMENT:
            ring_consume(&self._ring.end.ring, False)
            return True
        return self._abandon(program, cell != NULL)

    cdef void _reply(self, uint32_t verb, uint64_t note_bytes) noexcept nogil:
        cdef Cell* cell = self._ring.reserve(FOR_EVER_NS, &self._gil)
        while not cell and not self._ring.end.has_ended:
            cell = self._ring.reserve(FOR_EVER_NS, &self._gil)
        if cell:
            self._ring.send(cell, Message(verb, 0, note_bytes, 0))

    # The rest is rare, and takes the GIL.

    cdef bint _learn(self, uint32_t slot, uint64_t note_bytes) noexcept with gil:
        """Prepares the call that the note describes, and keeps it in a slot. False if it is refused."""
        self._known[slot], self._programs[slot] = NULL, None
        try:
            note = self._ring.note[:min(note_bytes, <uint64_t>NOTE_BYTES_MAX)]
            call = Call.from_proto(common_pb2.Call.FromString(note))
            call.check_fits(self._size)
            call.check_own_counts(self._rank, self._size)
            program = self._programs[slot] = <Program?>self._lane.prepare(call)
            self._known[slot] = <PyObject*>program
        except HcommError as error:
            self._refuse_call(error)
        except DecodeError:
            self._drop_client("it described a call that cannot be decoded")
        except Exception:  # `prepare` has ended the communicator.
            self._is_over = True
        return self._known[slot] != NULL

    cdef void _refuse(self, size_t size_bytes) noexcept with gil:
        description = ring_body_to_read(&self._ring.end.ring)[:size_bytes]
        ring_consume(&self._ring.end.ring, False)
        self._lane.refuse(description.decode(errors="replace"))

    cdef void _refuse_unmapped(self) noexcept with gil:
        error = unmapped_error(self._rank)
        if isinstance(error, ResourceError):  # Peers would take a refusal for a mismatch.
            self._lane.interrupted("a collective", error)
            self._reply_with(error)
        else:
            self._refuse_call(error)

    cdef void _refuse_call(self, error) noexcept:
        self._lane.refuse(f"refused: {error}")
        self._reply_with(error)

    cdef bint _abandon(self, Program program, bint has_sent_something) noexcept with gil:
        error = BadClientError("it left a call unfinished") if has_sent_something else ClientGoneError()
        return self._lane.abandon(program, error)

    cdef void _drop_client(self, const char* violation) noexcept with gil:
        self._is_over = True
        self._lane.interrupted("a collective", BadClientError(violation.decode()))

    cdef void _reply_with_lanes_error(self) noexcept with gil:
        try:
            self._lane.raise_error()
        except HcommError as error:
            self._reply_with(error)
        except Exception:  # The communicator has been aborted for it.
            self._is_over = True

    cdef void _reply_with(self, error) noexcept:
        cdef bytes note = error_to_proto(error.with_message(str(error)[:ERROR_CHARS_MAX])).SerializeToString()
        cdef size_t note_bytes = min(len(note), NOTE_BYTES_MAX)  # Other ranks chose its list of ranks.
        memcpy(self._ring.note, <char*>note, note_bytes)
        with nogil:
            self._reply(CALL_FAILED, note_bytes)
