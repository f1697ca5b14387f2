"""Runs the sends and receives of a client on this machine. transfer_frames.pxd describes the protocol.

The serving thread takes the mailbox's turn (see engine/p2p/progress.pyx) and keeps it. So one thread moves a message
all the way from the client's link to the peer's.
"""

from cpython.ref cimport PyObject
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from hcomm_proto.ipc.copy cimport copy
from hcomm_proto.ipc.ring cimport WANTS_CELLS, WANTS_ROOM, RingEnd, snapshot
from hcomm_proto.ipc.sync cimport FOR_EVER_NS, Gil
from hcomm_service.engine.p2p.lists cimport Node, append, first, init_list, pop, remove
from hcomm_service.engine.p2p.request cimport ACCESS, CANCEL, DONE, FAILED, MESSAGE, Request, Requester, moves_data
from hcomm_service.engine.p2p.transfer_lane cimport TransferLane
from hcomm_service.frontend.held_regions cimport Held, HeldRegions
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
from hcomm_service.links.group cimport LinkGroup
from hcomm_service.links.link cimport CAPTURE, CLOSED, PENDING, PURPOSE_SHIFT, READY, Header, Link, Status

from hcomm_proto import limits
from hcomm_proto.errors import error_to_proto
from hcomm_service.frontend.errors import BadClientError, ClientGoneError, unmapped_error
from hcomm_service.links.shm import ShmLink

cdef size_t EAGER_BYTES_MAX = limits.EAGER_BYTES_MAX
# How far ahead of its receiver a send's pieces are asked for.
cdef size_t WINDOW_BYTES = 1 << 20


# One request of the client. The data of a small message follows this struct in memory.
cdef struct Served:
    Request request
    uint64_t number
    Held* region  # The client's shared memory that it uses, if any.
    bint is_unmapped
    Node by_fetch
    # Pieces that have been put aside, and how much of the message has come with them.
    Node spilled
    size_t spilled_bytes


# A piece of a send that has been copied off the link. Its data follows this struct in memory.
cdef struct Piece:
    Node node
    size_t size_bytes


cdef class RingTransferServer(Requester):
    """The daemon's end of a client's `RingMailbox`: it turns frames into requests, and sends the replies."""

    cdef TransferLane _mailbox
    # For sleeping once the mailbox is over, and for the link's outbox.
    cdef LinkGroup _group
    cdef Link _link
    cdef HeldRegions _regions
    cdef Options _options
    cdef Node _replies
    # Sends whose pieces have been asked for. There is at most one to each peer.
    cdef Node _fetching
    cdef size_t _unfinished_count
    cdef bint _is_in_turn
    cdef bint _is_gone

    def __init__(self, TransferLane mailbox not None, RingEnd end not None, share):
        self._mailbox, self._regions = mailbox, HeldRegions(end)
        self._group = LinkGroup(0, 0, 1, limits.PIECE_BYTES, share=share, dial=None)
        self._link = ShmLink(0, self._group, end)
        self._group.add(self._link)
        init_list(&self._replies)
        init_list(&self._fetching)

    def serve(self):
        """Serves the client on this thread until it has gone, and all its requests have ended."""
        cdef Gil gil = Gil(False, NULL)
        cdef bint is_ok
        self._mailbox.requesters.add(self)
        try:
            self._is_in_turn = True
            with nogil:
                is_ok = self._mailbox.call(self, NULL, 0, &gil)
            self._is_in_turn = self._mailbox.owes_replies = False
            self._mailbox.hurry()
            if not is_ok:
                self._mailbox.interrupted("a send or receive", self._mailbox.take_error())
            if not is_ok or self._mailbox.is_over():
                self._mailbox.await_failure()
                self._mailbox.step_once()  # All have ended after this, and no other thread touches ours again.
            with nogil:
                self._serve_after_the_end()
        finally:
            self._group.close()
            self._regions.release_unused()
            self._mailbox.requesters.discard(self)

    cdef bint advance(self) noexcept nogil:
        cdef bint has_progressed = False
        while first(&self._replies) and self._reply(<Served*>first(&self._replies)):
            self._free(<Served*>pop(&self._replies))
            has_progressed = True
        # A client that takes no replies is not listened to, so they cannot pile up.
        if not first(&self._replies) and not self._is_gone and self._receive_frame() != PENDING:
            has_progressed = True
        self._mailbox.owes_replies = first(&self._replies) != NULL and not self._is_gone
        return has_progressed

    cdef bint is_done(self) noexcept nogil:
        return self._mailbox.is_over() or (self._is_gone and not self._unfinished_count)

    cdef bint watch(self) noexcept nogil:
        if not self._is_gone:
            self._link.unview()
            self._regions.release_unused()
            self._mailbox.group.watch(self._link, self._wants())
        return not self._is_gone

    cdef Status fetch(self, Request* request, const char** piece, size_t* size_bytes) noexcept nogil:
        cdef Served* served = <Served*>request
        cdef Piece* spilled = <Piece*>first(&served.spilled)
        if not self._is_in_turn:
            return self._stop(NULL)
        self._grant(served)
        if spilled:
            piece[0], size_bytes[0] = <char*>&spilled[1], spilled.size_bytes
            return READY
        cdef Status status = CLOSED if self._is_gone else self._link.peek(0)
        if status == CLOSED:
            return self._stop(NULL)
        if status == PENDING or self._link.header.kind != PIECE or self._link.header.sequence != served.number:
            return PENDING
        size_bytes[0] = self._link.header.payload_bytes
        if not self._fits(served, size_bytes[0]):
            return CLOSED
        return READY if self._link.view(piece) == READY else self._stop("it sent a piece that cannot be mapped")

    cdef void fetched(self, Request* request) noexcept nogil:
        cdef Served* served = <Served*>request
        cdef Piece* spilled = <Piece*>pop(&served.spilled)
        if spilled:
            served.spilled_bytes -= spilled.size_bytes
            free(spilled)
        elif self._link.release() != READY:
            self._stop(NULL)

    cdef Status store(self, Request* request, const char* piece, size_t size_bytes) noexcept nogil:
        cdef Status status = self._send(PIECE, <Served*>request, piece, size_bytes) if self._is_in_turn else CLOSED
        return self._stop(NULL) if status == CLOSED else status

    cdef void ended(self, Request* request) noexcept nogil:
        self._unfinished_count -= 1
        self._mailbox.owes_replies = self._is_in_turn
        remove(&(<Served*>request).by_fetch)
        append(&self._replies, &request.by_stage, request)

    cdef void _serve_after_the_end(self) noexcept nogil:
        """Once the mailbox is over, sends the remaining replies and fails later requests."""
        while first(&self._replies) or not self._is_gone:
            if self.advance():
                self._group.disarm()
            elif self._group.is_armed():
                self._group.sleep(FOR_EVER_NS)
            else:
                self._group.arm_for(self._link, self._wants())

    cdef uint32_t _wants(self) noexcept nogil:
        """Returns the events on the client's link that should end a sleep.

        Room is one whenever a request is unfinished, since that may find that it needs room only after the sleep has
        been armed.
        """
        if first(&self._replies):
            return WANTS_ROOM
        return WANTS_CELLS | (WANTS_ROOM if self._unfinished_count else 0)

    cdef Status _receive_frame(self) noexcept nogil:
        cdef const char* payload = NULL
        cdef const Header* header = &self._link.header
        cdef Status status = self._link.peek(0)
        cdef uint32_t kind = header.kind % (1 << PURPOSE_SHIFT)
        cdef Served* send = self._find_fetching(header.sequence) if status == READY and header.kind == PIECE else NULL
        # Putting a piece aside costs a copy, so its send has until we would go to sleep to take it.
        if send and not self._mailbox.group.is_armed():
            return PENDING
        status = self._link.view(&payload) if status == READY else status
        if status != READY:
            self._is_gone = status == CLOSED
            return status
        if header.kind == OPTIONS and header.payload_bytes == sizeof(Options):
            snapshot(&self._options, payload, sizeof(Options))
        elif kind == SEND or kind == RECEIVE or kind == SYNC:
            if not self._start(header, payload):
                return CLOSED
        elif send:
            if not self._spill(send, payload, header.payload_bytes):
                return CLOSED
        elif header.kind != PIECE:  # Pieces may still come for a send that has failed.
            return self._stop("it sent a frame of an unknown kind")
        self._is_gone = self._link.release() != READY
        return READY

    cdef Served* _find_fetching(self, uint64_t number) noexcept nogil:
        cdef Node* node = self._fetching.next
        while node.item and (<Served*>node.item).number != number:
            node = node.next
        return <Served*>node.item

    cdef bint _fits(self, Served* send, size_t size_bytes) noexcept nogil:
        """Returns whether the send's next piece may have this size. If not, it drops the client."""
        cdef size_t offset_bytes = send.request.moved_bytes + send.spilled_bytes
        if offset_bytes < send.request.granted_bytes and 0 < size_bytes <= send.request.size_bytes - offset_bytes:
            return True
        return self._stop("it sent a piece that does not fit") == READY

    cdef bint _spill(self, Served* send, const char* payload, size_t size_bytes) noexcept nogil:
        """Copies a piece off the link, so that the frames behind it need not wait for its receiver."""
        if not self._fits(send, size_bytes):
            return False
        cdef Piece* piece = <Piece*>malloc(sizeof(Piece) + size_bytes)
        if not piece:
            return self._stop("it asked for more memory than there is") == READY
        piece.size_bytes = size_bytes
        copy(<char*>&piece[1], payload, size_bytes, False)
        append(&send.spilled, &piece.node, piece)
        send.spilled_bytes += size_bytes
        return True

    cdef void _grant(self, Served* send) noexcept nogil:
        """Asks for more pieces once half of those asked for have moved on."""
        cdef Request* request = &send.request
        cdef size_t before_bytes = request.granted_bytes
        if before_bytes >= min(request.size_bytes, request.moved_bytes + WINDOW_BYTES // 2):
            return
        request.granted_bytes = request.moved_bytes + WINDOW_BYTES
        if self._send(FETCH, send, NULL, 0) != READY:
            request.granted_bytes = before_bytes
        elif not before_bytes:
            append(&self._fetching, &send.by_fetch, send)

    cdef bint _start(self, const Header* header, const char* payload) noexcept nogil:
        """Checks a request from the client, and submits it. Returns False if the client was dropped."""
        cdef uint32_t kind = header.kind % (1 << PURPOSE_SHIFT), purpose = <uint8_t>(header.kind >> PURPOSE_SHIFT)
        cdef uint32_t action = header.kind >> ACTION_SHIFT
        cdef uint64_t peer_or_any = header.sequence >> PEER_SHIFT
        cdef Options options = self._options
        cdef size_t small_bytes = header.whole_bytes if header.whole_bytes <= EAGER_BYTES_MAX else 0
        memset(&self._options, 0, sizeof(Options))
        if (
            purpose > ACCESS
            or action > CANCEL
            or (header.kind >= ANY_TAG_FLAG and (kind != RECEIVE or purpose != MESSAGE))
            or (header.kind >= ANY_SIZE_FLAG and header.whole_bytes)
            or not (kind == SEND) <= peer_or_any <= <uint64_t>self._mailbox.rank_count
            or header.payload_bytes != (small_bytes if kind == SEND else 0)
            or (kind == SYNC and header.whole_bytes)
            or not 0 <= options.timeout_ns <= FOR_EVER_NS
            or self._unfinished_count >= NUMBERS_MAX
        ):
            return self._stop("a request makes no sense") == READY
        cdef Served* served = <Served*>malloc(sizeof(Served) + small_bytes)
        if not served:
            return self._stop("it asked for more memory than there is") == READY
        memset(served, 0, sizeof(Served))
        init_list(&served.spilled)
        cdef Request* request = &served.request
        served.number, request.requester = <uint32_t>header.sequence, <PyObject*>self
        request.is_send, request.peer = kind == SEND, <int>peer_or_any - 1
        request.purpose, request.action, request.ticket = purpose, action, served.number + 1
        request.tag = <uint64_t><uint32_t>header.tag + 1 if action == CANCEL else <uint64_t>header.tag
        request.is_any_tag = header.kind & ANY_TAG_FLAG != 0
        request.is_any_size = header.kind & ANY_SIZE_FLAG != 0
        request.size_bytes, request.timeout_ns = header.whole_bytes, options.timeout_ns
        memcpy(request.signature, header.signature, sizeof(request.signature))
        if header.whole_bytes <= EAGER_BYTES_MAX:
            request.data = <char*>&served[1]
            copy(request.data, payload, header.payload_bytes, False)
        elif options.place.region_id:
            served.region = self._regions.hold(options.place, request.size_bytes)
            served.is_unmapped = not served.region
            request.data = served.region.start + options.place.offset_bytes if served.region else NULL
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
        """Tells the client how a request ended. Returns False if the link has no room yet."""
        cdef Request* request = &served.request
        cdef bint has_data = not request.is_send and request.size_bytes <= EAGER_BYTES_MAX and moves_data(request)
        if self._is_gone and self._link.send_failure:
            return True
        if request.outcome != DONE:
            return self._send_error(served) != PENDING
        return self._send(ENDED, served, request.data, request.size_bytes if has_data else 0) != PENDING

    cdef Status _send(self, uint32_t kind, Served* served, const char* payload, size_t size_bytes) noexcept nogil:
        cdef Header header
        memset(&header, 0, sizeof(Header))
        header.kind, header.sequence, header.payload_bytes = kind, served.number, size_bytes
        header.whole_bytes = served.request.granted_bytes if kind == FETCH else served.request.size_bytes
        if kind == ENDED:
            header.sequence |= <uint64_t>(served.request.matched_peer + 1) << PEER_SHIFT
            header.tag, header.signature = served.request.tag, served.request.signature
        cdef Status status = self._link.send(&header, payload, CAPTURE)
        return CLOSED if status == PENDING and self._is_gone else status

    cdef void _free(self, Served* served) noexcept nogil:
        while first(&served.spilled):
            free(pop(&served.spilled))
        if served.region:
            served.region.user_count -= 1
        if served.request.owns_data:
            free(served.request.data)
        free(served)

    # The rest is rare, and takes the GIL.

    cdef Status _send_error(self, Served* served) noexcept with gil:
        if served.is_unmapped:
            error = unmapped_error()
        else:
            if served.request.outcome == FAILED:
                self._mailbox.await_failure()
            error = self._mailbox.error_of(&served.request)
        cdef bytes encoded = error_to_proto(error).SerializeToString()
        return self._send(REFUSED, served, encoded, min(<size_t>len(encoded), self._link.frame_bytes_max))

    cdef Status _stop(self, const char* violation) noexcept with gil:
        """Drops the client, which fails its communicator, and returns CLOSED.

        `violation` says how the client broke the protocol. It is NULL if the client went away in the middle of a
        message.
        """
        self._is_gone = True
        if not self._mailbox.is_over():
            self._mailbox.keep_error(BadClientError(violation.decode()) if violation else ClientGoneError())
        return CLOSED
