"""Sends and receives, handed to a daemon on this machine without the GIL.

hcomm_service/frontend/transfer_frames.pxd has the protocol.
"""

from libc.stdint cimport uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset

from hcomm_proto.ipc.copy cimport STREAMED_OUTPUT_BYTES_MIN, copy
from hcomm_proto.ipc.region_table cimport Place, locate
from hcomm_proto.ipc.ring cimport WANTS_CELLS, WANTS_ROOM, RingEnd
from hcomm_service.engine.p2p.lists cimport Node, append, first, init_list, pop
from hcomm_service.engine.p2p.request cimport (
    ANY_PEER,
    CANCEL,
    DONE,
    MOVE,
    NO_MATCH,
    TOO_MANY,
    Outcome,
    Request,
    Requester,
)
from hcomm_service.engine.p2p.request cimport REFUSED as REFUSED_BY_DAEMON
from hcomm_service.engine.p2p.transfer_lane cimport Batch, TransferLane, new_batch
from hcomm_service.frontend.transfer_frames cimport (
    ACTION_SHIFT,
    ANY_SIZE_FLAG,
    ANY_TAG_FLAG,
    ENDED,
    FETCH,
    NUMBERS_MAX,
    OPTIONS,
    PEER_SHIFT,
    PIECE,
    RECEIVE,
    REFUSED,
    SEND,
    SYNC,
    Options,
)
from hcomm_service.links.link cimport CAPTURE, CLOSED, PENDING, PURPOSE_SHIFT, READY, Header, Link, Status

import copy as copying
import threading

from hcomm_proto import limits
from hcomm_proto.collective.buffers import private_buffer
from hcomm_proto.errors import HcommError, InvalidArgumentError, error_from_proto
from hcomm_proto.ipc.regions import region_at
from hcomm_proto.v1 import common_pb2
from hcomm_service.links.group import LinkGroup
from hcomm_service.links.link import LinkClosedError
from hcomm_service.links.shm import ShmLink

cdef size_t EAGER_BYTES_MAX = limits.EAGER_BYTES_MAX
# Small enough that the client, two daemons and the other client are all copying at once.
cdef size_t PIECE_BYTES = 128 << 10
cdef uint32_t SYNC_PURPOSE = 255


cdef class RingMailbox(TransferLane):
    """The client's lane of sends and receives: it forwards each to the daemon, and ends it on the daemon's reply."""

    cdef object _pipe
    cdef object _owner
    # Why we are aborting the communicator.
    cdef object _interruption
    cdef RingEnd _end
    cdef Link _link
    # What owns the memory of the next three.
    cdef list _tables
    # Requests by their number, and the numbers that are free again.
    cdef Request** _numbered
    cdef uint32_t* _free_numbers
    # By number: whether the daemon uses the array in place.
    cdef uint8_t* _is_placed
    cdef uint32_t _free_count
    cdef uint32_t _used_count
    cdef Node _unsent
    cdef bint _are_options_sent
    cdef Node _outflows

    def __init__(self, pipe, RingEnd end not None, int size, share, owner):
        TransferLane.__init__(self, LinkGroup(0, 0, 1, limits.PIECE_BYTES, share=share, dial=None), size)
        self._pipe, self._end, self._owner, self._tables = pipe, end, owner, []
        self._numbered = <Request**>self._new_table(sizeof(Request*))
        self._free_numbers = <uint32_t*>self._new_table(sizeof(uint32_t))
        self._is_placed = <uint8_t*>self._new_table(sizeof(uint8_t))
        self._link = ShmLink(0, self.group, end)
        self.group.add(self._link)
        self.awaited_ring = self._link.ring
        init_list(&self._unsent)
        init_list(&self._outflows)
        self.start_threads()

    cdef void* _new_table(self, size_t entry_bytes) except NULL:
        """Zeros, with an entry for each number. Only the pages that are used take memory."""
        self._tables.append(table := private_buffer(NUMBERS_MAX * entry_bytes))
        return <void*><uintptr_t>table.ctypes.data

    def await_posted(self):
        """Blocks until the daemon has every request that was posted.

        CommDestroy travels over gRPC, and could otherwise overtake them.
        """
        cdef Batch batch = new_batch(self, 1, [])
        batch.requests[0].purpose, batch.requests[0].peer = SYNC_PURPOSE, ANY_PEER
        self.run(batch)

    def join(self, timeout_s):
        """Waits for the daemon to close the link. Returns False if the time runs out."""
        if self._interruption is not None:
            self.fail(self._interruption)
        if threading.current_thread() is self.thread:
            return True
        self.hurry()
        return self.finished.wait(timeout_s)

    def explain(self, outcome, transfer, peer):
        if outcome == TOO_MANY:
            return InvalidArgumentError(
                f"{limits.PENDING_TRANSFERS_MAX} sends and receives are unfinished; wait for some before starting more"
            )
        return copying.copy(self.failure)

    def interrupted(self, description, error):
        if isinstance(error, LinkClosedError):
            self.fail(self._owner.why_ended())
            return
        # Failing closes the link, which the daemon would take for our death. So that waits until it has our reason.
        is_ours = isinstance(error, HcommError)
        self._interruption = error if is_ours else HcommError(f"{description} was interrupted by {error!r}")
        try:
            self._owner.abort_interrupted(error, description)
        finally:
            self.fail(self._interruption)

    def after_failure(self):
        self.group.close()
        self._pipe.close()

    cdef error_of(self, Request* request):
        if request.outcome == REFUSED_BY_DAEMON:
            return _refusals_of(<Batch?>request.requester).pop(<size_t>request)
        return TransferLane.error_of(self, request)

    cdef void start(self, Request* request) noexcept nogil:
        cdef Request* target = self.find_ticket(request.tag) if request.action == CANCEL else NULL
        if target:  # Its number may be used again, but only by a request that reaches the daemon after this one.
            request.tag = target.number
        elif request.action == CANCEL:
            self.end_unmatched(request)
            return
        if self._free_count:
            self._free_count -= 1
            request.number = self._free_numbers[self._free_count]
        elif self._used_count < NUMBERS_MAX:
            request.number = self._used_count
            self._used_count += 1
        else:
            self.end(request, TOO_MANY)
            return
        self._is_placed[request.number] = False
        self.add_pending(request)
        append(&self._unsent, &request.by_stage, request)
        self._send_queued()

    cdef bint advance(self) noexcept nogil:
        cdef Status status = self._receive_frame()
        if status == CLOSED:
            self._lose_link()
        return self._send_queued() | (status != PENDING)

    cdef void arm(self, bint is_alone) noexcept nogil:
        cdef bint needs_room = first(&self._unsent) != NULL or first(&self._outflows) != NULL
        self.group.arm_for(self._link, WANTS_CELLS | (WANTS_ROOM if needs_room else 0))

    cdef void forget_requests(self) noexcept nogil:
        self._withdraw_placed()

    cdef bint _send_queued(self) noexcept nogil:
        """Sends waiting requests and then one piece of data, and returns whether it made progress.

        A failure of the link is not acted on here, since what the daemon sent before it went can still be read.
        """
        cdef bint has_progressed = False
        while first(&self._unsent) and self._send_request(<Request*>first(&self._unsent)) == READY:
            has_progressed = True
        if not self._are_options_sent and first(&self._outflows):
            has_progressed |= self._send_piece(<Request*>first(&self._outflows)) == READY
        return has_progressed

    cdef Status _send_request(self, Request* request) noexcept nogil:
        cdef Options options = Options(request.timeout_ns, Place(0, 0))
        cdef const char* payload = request.data
        cdef size_t size_bytes = request.size_bytes if request.is_send and request.size_bytes <= EAGER_BYTES_MAX else 0
        cdef Status status = READY
        if request.size_bytes > EAGER_BYTES_MAX and not request.is_indirect:
            if not (
                locate(request.data, request.size_bytes, &options.place) and self._end.export(options.place.region_id)
            ):
                options.place = Place(0, 0)
        if (options.timeout_ns or options.place.region_id) and not self._are_options_sent:
            status = self._send(_header(OPTIONS, 0), <char*>&options, sizeof(Options))
            self._are_options_sent = status == READY
            self._is_placed[request.number] = options.place.region_id != 0
        if status == READY and size_bytes and request.is_indirect:
            status = (<Requester>request.requester).fetch(request, &payload, &size_bytes)
        if status != READY:
            return status
        cdef uint32_t kind = (SEND if request.is_send else RECEIVE) | request.purpose << PURPOSE_SHIFT
        kind |= (ANY_TAG_FLAG if request.is_any_tag else 0) | (ANY_SIZE_FLAG if request.is_any_size else 0)
        kind |= request.action << ACTION_SHIFT
        cdef Header header = _header(SYNC if request.purpose == SYNC_PURPOSE else kind, request.number)
        header.sequence |= <uint64_t>(request.peer + 1) << PEER_SHIFT
        header.signature, header.whole_bytes, header.tag = request.signature, request.size_bytes, request.tag
        status = self._send(header, payload, size_bytes)
        if status == READY:
            pop(&self._unsent)
            self._numbered[request.number], self._are_options_sent = request, False
        return status

    cdef Status _send_piece(self, Request* send) noexcept nogil:
        cdef const char* piece = NULL if send.is_indirect else send.data + send.moved_bytes
        cdef size_t size_bytes = min(send.size_bytes - send.moved_bytes, PIECE_BYTES)
        cdef Status status = (<Requester>send.requester).fetch(send, &piece, &size_bytes) if send.is_indirect else READY
        status = self._send(_header(PIECE, send.number), piece, size_bytes) if status == READY else status
        if status == READY:
            send.moved_bytes += size_bytes
            if send.moved_bytes >= min(send.size_bytes, send.granted_bytes):
                pop(&self._outflows)
        return status

    cdef Status _send(self, Header header, const char* payload, size_t size_bytes) noexcept nogil:
        header.payload_bytes = size_bytes
        return self._link.send(&header, payload, CAPTURE)

    cdef Status _receive_frame(self) noexcept nogil:
        cdef const Header* header = &self._link.header
        cdef const char* payload = NULL
        cdef Status status = self._link.peek(0)
        status = self._link.view(&payload) if status == READY else status
        if status != READY:
            return status
        cdef uint32_t number = <uint32_t>header.sequence
        cdef uint64_t peer_or_none = header.sequence >> PEER_SHIFT
        cdef Request* request = self._numbered[number] if number < NUMBERS_MAX else NULL
        if not request or peer_or_none > <uint64_t>self.rank_count:
            return CLOSED
        if header.kind == FETCH and request.is_send:
            request.granted_bytes = header.whole_bytes
            if request.moved_bytes < min(request.size_bytes, request.granted_bytes) and not request.by_stage.next:
                append(&self._outflows, &request.by_stage, request)
        elif header.kind == REFUSED:
            self._keep_refusal(request, payload, header.payload_bytes)
            self._finish(request, REFUSED_BY_DAEMON)
        elif header.kind != PIECE and header.kind != ENDED:
            return CLOSED
        elif header.kind == ENDED and not peer_or_none:
            request.matched_peer = NO_MATCH
            self._finish(request, DONE)
        elif request.is_any_size and not self._make_room(request, header.whole_bytes):
            return CLOSED
        elif header.payload_bytes and not self._store(request, payload, header.payload_bytes):
            return CLOSED
        elif header.kind == ENDED:
            if not request.is_send and self._is_placed[request.number] and not self._collect_placed(request):
                return CLOSED
            request.matched_peer, request.tag, request.is_any_tag = peer_or_none - 1, header.tag, False
            if request.action != MOVE:
                request.size_bytes = header.whole_bytes
                memcpy(request.signature, header.signature, sizeof(request.signature))
            self._finish(request, DONE)
        return self._link.release()

    cdef bint _make_room(self, Request* receive, size_t size_bytes) noexcept nogil:
        receive.size_bytes, receive.is_any_size = size_bytes, False
        if (<Requester>receive.requester).make_room(receive):
            return True
        with gil:
            self.keep_error(MemoryError())
        return False

    cdef bint _store(self, Request* receive, const char* piece, size_t size_bytes) noexcept nogil:
        if receive.is_send or size_bytes > receive.size_bytes - receive.moved_bytes:
            return False
        if not receive.is_indirect:
            copy(receive.data + receive.moved_bytes, piece, size_bytes, receive.size_bytes >= STREAMED_OUTPUT_BYTES_MIN)
        elif (<Requester>receive.requester).store(receive, piece, size_bytes) != READY:
            return False
        receive.moved_bytes += size_bytes
        return True

    cdef bint _collect_placed(self, Request* receive) noexcept nogil:
        """Fetches what the daemon received in place, if another call has withdrawn the region meanwhile."""
        cdef Place place
        return locate(receive.data, receive.size_bytes, &place) or self._read_back(receive)

    cdef void _finish(self, Request* request, Outcome outcome) noexcept nogil:
        self._numbered[request.number] = NULL
        self._free_numbers[self._free_count] = request.number
        self._free_count += 1
        self.end(request, outcome)

    cdef void _keep_refusal(self, Request* request, const char* encoded, size_t size_bytes) noexcept with gil:
        try:
            raise error_from_proto(common_pb2.Error.FromString(encoded[:size_bytes]))
        except BaseException as error:
            if isinstance(<object>request.requester, Batch):  # No other requester asks for the error.
                _refusals_of(<Batch>request.requester)[<size_t>request] = error.with_traceback(None)

    cdef bint _read_back(self, Request* receive) noexcept with gil:
        try:
            region, offset_bytes = region_at(<uintptr_t>receive.data)
            region.read_back(offset_bytes, receive.size_bytes)
        except BaseException as error:
            self.keep_error(error)
        return not self._has_error

    cdef void _withdraw_placed(self) noexcept with gil:
        """Takes the arrays of pending requests back from a daemon that may wake, and would then go on using them."""
        cdef Node* node = self.pending.next
        cdef Request* request
        if not self._owner.is_abandoned:
            return
        while node.item:
            request, node = <Request*>node.item, node.next
            if self._is_placed[request.number]:
                region, offset_bytes = region_at(<uintptr_t>request.data)
                region.withdraw(offset_bytes, request.size_bytes)

    cdef void _lose_link(self) noexcept with gil:
        """Stops the lane because the link has closed.

        Finding out why may take a moment, so `interrupted` does that after the turn has been released.
        """
        if not self._has_error:
            self.keep_error(self._end.interruption or LinkClosedError(0, "the daemon has gone"))


cdef dict _refusals_of(Batch batch):
    """The daemon's errors for a batch, by the address of the request.

    The batch owns them, so those that its caller never asks for are freed with it.
    """
    if not batch.owners or type(batch.owners[-1]) is not dict:
        batch.owners.append({})
    return batch.owners[-1]


cdef Header _header(uint32_t kind, uint64_t number) noexcept nogil:
    cdef Header header
    memset(&header, 0, sizeof(Header))
    header.kind, header.sequence = kind, number
    return header
