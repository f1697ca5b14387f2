"""Runs a client's sends and receives. transfer_frames.pxd has the protocol.

Its thread takes the mailbox's turn and keeps it, so a message goes from the client's link to the peer's with no
hand-over.
"""

from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from hcomm_proto.ipc.copy cimport copy
from hcomm_proto.ipc.ring cimport WANTS_CELLS, WANTS_ROOM, RingEnd, snapshot
from hcomm_proto.ipc.sync cimport FOR_EVER_NS, Gil
from hcomm_service.engine.p2p.lists cimport Node, append, first, init_list, pop
from hcomm_service.engine.p2p.request cimport ACCESS, DONE, FAILED, Request, Requester
from hcomm_service.engine.p2p.transfer_lane cimport TransferLane
from hcomm_service.frontend.transfer_frames cimport (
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
from hcomm_service.links.group cimport LinkGroup
from hcomm_service.links.link cimport CAPTURE, CLOSED, PENDING, PURPOSE_SHIFT, READY, Header, Link, Status

from hcomm_proto import limits
from hcomm_proto.errors import InvalidArgumentError, error_to_proto
from hcomm_service.frontend.errors import BadClientError, ClientGoneError
from hcomm_service.links.shm import ShmLink

cdef size_t EAGER_BYTES_MAX = limits.EAGER_BYTES_MAX


# The data of a small message follows it in memory.
cdef struct Served:
    Request request
    uint64_t number
    PyObject* array  # The client's shared memory that it uses, if any.
    bint is_unmapped
    bint is_fetching


cdef class RingTransferServer(Requester):
    cdef TransferLane _mailbox
    # For sleeping once the mailbox is over, and for the link's outbox.
    cdef LinkGroup _group
    cdef RingEnd _end
    cdef Link _link
    cdef Options _options
    cdef Node _replies
    cdef size_t _unfinished_count
    cdef bint _is_in_turn
    cdef bint _needs_room
    # The client's next frame is a piece that its send cannot take yet.
    cdef bint _is_held_up
    cdef bint _is_gone

    def __init__(self, TransferLane mailbox not None, RingEnd end not None, share):
        self._mailbox, self._end = mailbox, end
        self._group = LinkGroup(0, 0, 1, limits.PIECE_BYTES, share=share, dial=None)
        self._link = ShmLink(0, self._group, end)
        self._group.add(self._link)
        init_list(&self._replies)

    def serve(self):
        """Until the client has gone, and all its requests have ended."""
        cdef Gil gil = Gil(False, NULL)
        cdef bint is_well
        self._mailbox.requesters.add(self)
        try:
            self._is_in_turn = True
            with nogil:
                is_well = self._mailbox.call(self, NULL, 0, &gil)
            self._is_in_turn = False
            if not is_well:
                self._mailbox.interrupted("a send or receive", self._mailbox.take_error())
            if not is_well or self._mailbox.is_over():
                self._mailbox.await_failure()
                self._mailbox.step_once()  # All have ended after this, and no other thread touches ours again.
            with nogil:
                self._serve_after_the_end()
        finally:
            self._group.close()
            self._mailbox.requesters.discard(self)

    cdef bint advance(self) noexcept nogil:
        cdef bint has_progressed = False
        while first(&self._replies) and self._reply(<Served*>first(&self._replies)):
            self._free(<Served*>pop(&self._replies))
            has_progressed = True
        # A client that takes no replies is not listened to, so they cannot pile up.
        if not first(&self._replies) and not self._is_gone and self._take() != PENDING:
            has_progressed = True
        return has_progressed

    cdef bint is_done(self) noexcept nogil:
        return self._mailbox.is_over() or (self._is_gone and not self._unfinished_count)

    cdef bint watch(self) noexcept nogil:
        if not self._is_gone:
            self._mailbox.group.watch(self._link, self._wants())
        return not self._is_gone

    cdef Status fetch(self, Request* request, const char** piece, size_t* size_bytes) noexcept nogil:
        cdef Served* served = <Served*>request
        if not served.is_fetching:
            served.is_fetching = self._send(FETCH, served, NULL, 0) == READY
        cdef Status status = self._link.peek(0) if self._is_in_turn and not self._is_gone else CLOSED
        if status == CLOSED:
            return self._stop(NULL)
        if status == PENDING or self._link.header.kind != PIECE or self._link.header.sequence != served.number:
            return PENDING
        size_bytes[0] = self._link.header.payload_bytes
        if not 0 < size_bytes[0] <= request.size_bytes - request.moved_bytes or self._link.view(piece) != READY:
            return self._stop("it sent a piece that does not fit")
        return READY

    cdef void fetched(self, Request* request) noexcept nogil:
        self._is_held_up = False
        if self._link.release() != READY:
            self._stop(NULL)

    cdef Status store(self, Request* request, const char* piece, size_t size_bytes) noexcept nogil:
        cdef Status status = self._send(PIECE, <Served*>request, piece, size_bytes) if self._is_in_turn else CLOSED
        return self._stop(NULL) if status == CLOSED else status

    cdef void ended(self, Request* request) noexcept nogil:
        self._unfinished_count -= 1
        append(&self._replies, &request.by_stage, request)

    cdef void _serve_after_the_end(self) noexcept nogil:
        """The client is still owed its replies, and an error for each later request."""
        while first(&self._replies) or not self._is_gone:
            if self.advance():
                self._group.disarm()
            elif self._group.is_armed():
                self._group.sleep(FOR_EVER_NS)
            else:
                self._group.arm_for(self._link, self._wants())

    cdef uint32_t _wants(self) noexcept nogil:
        cdef uint32_t cells = 0 if self._is_held_up or first(&self._replies) else WANTS_CELLS
        return (WANTS_ROOM if self._needs_room else 0) | cells

    cdef Status _take(self) noexcept nogil:
        cdef const char* payload = NULL
        cdef const Header* header = &self._link.header
        cdef Status status = self._link.peek(0)
        cdef uint32_t kind = header.kind % (1 << PURPOSE_SHIFT)
        if status == READY and header.kind == PIECE and self._is_in_turn:
            self._is_held_up = True
            # With no send under way, nothing would ever take it.
            return PENDING if self._unfinished_count else self._stop("it sent a piece of no message")
        status = self._link.view(&payload) if status == READY else status
        if status != READY:
            self._is_gone = status == CLOSED
            return status
        if header.kind == OPTIONS and header.payload_bytes == sizeof(Options):
            snapshot(&self._options, payload, sizeof(Options))
        elif kind == SEND or kind == RECEIVE or kind == SYNC:
            if not self._start(header, payload):
                return CLOSED
        elif header.kind != PIECE:
            return self._stop("it sent a frame of an unknown kind")
        self._is_gone = self._link.release() != READY
        return READY

    cdef bint _start(self, const Header* header, const char* payload) noexcept nogil:
        cdef uint32_t kind = header.kind % (1 << PURPOSE_SHIFT), purpose = header.kind >> PURPOSE_SHIFT
        cdef uint64_t peer_or_any = header.sequence >> PEER_SHIFT
        cdef Options options = self._options
        cdef size_t small_bytes = header.whole_bytes if header.whole_bytes <= EAGER_BYTES_MAX else 0
        memset(&self._options, 0, sizeof(Options))
        if (
            purpose > ACCESS
            or not (kind == SEND) <= peer_or_any <= <uint64_t>self._mailbox.rank_count
            or header.payload_bytes != (small_bytes if kind == SEND else 0)
            or not 0 <= options.timeout_ns <= FOR_EVER_NS
            or self._unfinished_count >= NUMBERS_MAX
        ):
            return self._stop("a request makes no sense") == READY
        cdef Served* served = <Served*>malloc(sizeof(Served) + small_bytes)
        if not served:
            return self._stop("it asked for more memory than there is") == READY
        memset(served, 0, sizeof(Served))
        cdef Request* request = &served.request
        served.number, request.requester = <uint32_t>header.sequence, <PyObject*>self
        request.is_send, request.peer = kind == SEND, <int>peer_or_any - 1
        request.purpose, request.tag = purpose, header.tag
        request.size_bytes, request.timeout_ns = header.whole_bytes, options.timeout_ns
        memcpy(request.signature, header.signature, sizeof(request.signature))
        if header.whole_bytes <= EAGER_BYTES_MAX:
            request.data = <char*>&served[1]
            copy(request.data, payload, header.payload_bytes, False)
        elif options.place.region_id:
            self._hold(served, options)
        else:
            request.is_indirect = True
        self._unfinished_count += 1
        if kind == SYNC or served.is_unmapped or not self._is_in_turn:
            request.outcome = DONE if kind == SYNC else FAILED
            self.ended(request)
        else:
            self._mailbox.submit(request)
        return True

    cdef bint _reply(self, Served* served) noexcept nogil:
        """False if the link has no room yet."""
        cdef Request* request = &served.request
        cdef bint has_data = not request.is_send and request.size_bytes <= EAGER_BYTES_MAX
        if self._is_gone and self._link.send_failure:
            return True
        if request.outcome != DONE:
            return self._send_error(served) != PENDING
        return self._send(ENDED, served, request.data, request.size_bytes if has_data else 0) != PENDING

    cdef Status _send(self, uint32_t kind, Served* served, const char* payload, size_t size_bytes) noexcept nogil:
        cdef Header header
        memset(&header, 0, sizeof(Header))
        header.kind, header.sequence = kind, served.number
        header.tag, header.payload_bytes = served.request.matched_peer, size_bytes
        cdef Status status = self._link.send(&header, payload, CAPTURE)
        if status == PENDING and self._is_gone:
            return CLOSED
        self._needs_room = status == PENDING
        return status

    cdef void _free(self, Served* served) noexcept nogil:
        if served.array:
            with gil:
                Py_DECREF(<object>served.array)
        free(served)

    # The rest is rare, or for large messages, and takes the GIL.

    cdef void _hold(self, Served* served, Options options) noexcept with gil:
        array = self._end.hold(options.place, served.request.size_bytes)
        served.is_unmapped = array is None
        if array is not None:
            Py_INCREF(array)
            served.array = <PyObject*>array
            served.request.data = self._end.imported.resolve(options.place, served.request.size_bytes)

    cdef Status _send_error(self, Served* served) noexcept with gil:
        if served.is_unmapped:
            error = InvalidArgumentError("the daemon could not map the client's shared memory (see `ulimit -n` there)")
        else:
            if served.request.outcome == FAILED:
                self._mailbox.await_failure()
            error = self._mailbox.error_of(&served.request)
        cdef bytes encoded = error_to_proto(error).SerializeToString()
        return self._send(REFUSED, served, encoded, min(<size_t>len(encoded), self._link.frame_bytes_max))

    cdef Status _stop(self, const char* complaint) noexcept with gil:
        """The client has broken the protocol, or without a complaint has gone in the middle of a message."""
        self._is_gone = True
        if not self._mailbox.is_over():
            self._mailbox.keep_error(BadClientError(complaint.decode()) if complaint else ClientGoneError())
        return CLOSED
