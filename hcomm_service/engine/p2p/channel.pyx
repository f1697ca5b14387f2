"""Sends and receives between this rank and one other, as frames.

As in MPI, there are two protocols. *Eager*: a small message is sent at once, within a credit that the receiver renews.
*Rendezvous*: any other is offered, and its data follows in pieces when a receive has accepted it. Either way a message
is matched by its first frame, so messages with one tag keep their order.
"""

from libc.stdlib cimport free, malloc
from libc.string cimport memcmp, memcpy, memset

from hcomm_proto.ipc.copy cimport STREAMED_OUTPUT_BYTES_MIN, copy
from hcomm_service.engine.p2p.lists cimport append, first, init_list, pop, remove
from hcomm_service.engine.p2p.request cimport DECLINED, DONE, PEER_LEFT_MIDWAY, Requester, describe
from hcomm_service.links.link cimport (
    ACCEPT,
    CAPTURE,
    CLOSED,
    CREDIT,
    DATA,
    DECLINE,
    EAGER,
    LEAVING,
    LEND,
    OFFER,
    PENDING,
    PURPOSE_SHIFT,
    READY,
)

from hcomm_proto import limits

cdef size_t EAGER_BYTES_MAX = limits.EAGER_BYTES_MAX
cdef uint64_t CREDIT_BYTES_MIN = 1 << 20
cdef uint64_t MESSAGE_OVERHEAD_BYTES = 256  # Counted against the credit, so that empty messages are bounded too.
# Over shared memory, the receiver copies one piece out while the sender copies the next one in.
# The first piece has nothing to overlap with, and each costs a little, so a long message has longer ones.
cdef size_t STAGED_PIECE_BYTES = 128 << 10, LONG_MESSAGE_BYTES = 4 << 20
cdef int FRAMES_PER_TURN = 16


# A frame that the link has had no room for. Its payload follows it in memory.
cdef struct Frame:
    Node node
    Header header


cdef class Channel:
    """The state of the protocol with one peer. Only the thread that holds the lane's turn may use it."""

    def __cinit__(self):
        init_list(&self.receives)
        init_list(&self._frames)
        init_list(&self._unlinked)
        init_list(&self._offered)
        init_list(&self._outflows)
        init_list(&self._flushing)
        init_list(&self._inflows)

    def __init__(self, int32_t peer, Progress lane not None, Matcher matcher not None):
        self.peer, self._lane, self._matcher, self._credit_bytes = peer, lane, matcher, _full_credit_bytes(lane)

    def __dealloc__(self):
        while first(&self._frames):
            free(pop(&self._frames))

    cdef void start(self) noexcept nogil:
        """Starts the sends that were waiting for `link`, which has just been set.

        They go ahead of any control frames that were queued meanwhile.
        """
        cdef Node queued_frames, waiting
        _move_all(&self._frames, &queued_frames)
        _move_all(&self._unlinked, &waiting)
        while first(&waiting):
            self.send(<Request*>pop(&waiting))
        while first(&queued_frames):
            _move_first(&queued_frames, &self._frames)

    cdef void send(self, Request* send) noexcept nogil:
        """Sends a message eagerly if it is small and there is credit for it, and otherwise offers it."""
        cdef const char* payload = send.data
        cdef size_t size_bytes = send.size_bytes
        cdef bint is_small = size_bytes <= EAGER_BYTES_MAX
        if self.link is not None and is_small and size_bytes + MESSAGE_OVERHEAD_BYTES > self._credit_bytes:
            self.advance()  # More credit may have come.
        if self.link is None or self.link.send_failure or self.has_ended:
            append(&self._unlinked, &send.by_stage, send)
            return
        cdef Header header = self._header(send.purpose << PURPOSE_SHIFT, 0, size_bytes)
        header.signature, header.tag = send.signature, send.tag
        if not is_small or size_bytes + MESSAGE_OVERHEAD_BYTES > self._credit_bytes:
            header.kind, header.sequence, send.number = header.kind | OFFER, self._offer_count, self._offer_count
            self._offer_count += 1
            append(&self._offered, &send.by_stage, send)
            if not self._matcher.keep_offer(send):
                self.out_of_memory()
            self._put(&header, NULL)
            return
        if send.is_indirect and (<Requester>send.requester).fetch(send, &payload, &size_bytes) != READY:
            return
        header.kind, header.payload_bytes = header.kind | EAGER, size_bytes
        self._credit_bytes -= size_bytes + MESSAGE_OVERHEAD_BYTES
        if self._put(&header, payload) == READY:
            self._finish(send)
        else:
            append(&self._unlinked, &send.by_stage, send)

    cdef void deliver(self, Request* receive, const Header* header, const char* data) noexcept nogil:
        """Gives a message to the receive that it has matched."""
        receive.tag, receive.is_any_tag = header.tag, False
        if (
            (header.whole_bytes != receive.size_bytes and not receive.is_any_size)
            or memcmp(header.signature, receive.signature, sizeof(header.signature))
        ):
            self._report_mismatch(receive, header)  # The verdict will fail every transfer.
            return
        if receive.is_any_size:
            receive.size_bytes, receive.is_any_size = header.whole_bytes, False
            if not (<Requester>receive.requester).make_room(receive):
                self.out_of_memory()
                return
        if header.kind % (1 << PURPOSE_SHIFT) == OFFER:
            receive.number = header.sequence
            append(&self._inflows, &receive.by_stage, receive)
            self._send_control(ACCEPT, header.sequence, 0)
            return
        if not receive.is_indirect:
            copy(receive.data, data, receive.size_bytes, False)
        elif (<Requester>receive.requester).store(receive, data, receive.size_bytes) != READY:
            return
        self._owed_bytes += receive.size_bytes + MESSAGE_OVERHEAD_BYTES
        self._finish(receive)
        if self._owed_bytes >= CREDIT_BYTES_MIN // 4:
            self._send_control(CREDIT, 0, self._owed_bytes)
            self._lent_bytes, self._owed_bytes = self._lent_bytes - self._owed_bytes, 0

    cdef void show(self, Request* probe, const Header* header) noexcept nogil:
        """Ends a probe with the description of the message that it has found."""
        probe.tag, probe.is_any_tag, probe.size_bytes = header.tag, False, header.whole_bytes
        memcpy(probe.signature, header.signature, sizeof(probe.signature))
        self._matcher.withdraw(&probe.by_key)
        self._finish(probe)

    cdef void decline(self, const Header* header) noexcept nogil:
        """Tells the peer that its offer will never be received. An eager message needs no answer."""
        if header.kind % (1 << PURPOSE_SHIFT) == OFFER:
            self._send_control(DECLINE, header.sequence, 0)

    cdef void send_leaving(self) noexcept nogil:
        self._send_control(LEAVING, 0, 0)

    cdef bint advance(self) noexcept nogil:
        """Receives and sends what it can without waiting, and returns whether it made progress."""
        cdef bint has_progressed = False
        cdef size_t pending_count = self._lane.pending_count
        cdef Status status
        if self.link is None or self.has_ended:
            return False
        for _ in range(FRAMES_PER_TURN):
            status = self._receive_frame()
            if status == PENDING:
                break
            has_progressed, self.has_ended = True, status == CLOSED
            # A caller may be waiting for just that request, and looking for another frame can be a system call.
            if self.has_ended or self._lane.pending_count < pending_count:
                break
        if first(&self._frames) or first(&self._outflows) or first(&self._flushing) or self.link.is_backlogged:
            has_progressed |= self._send_queued()
        return has_progressed

    cdef bint has_frames_to_send(self) noexcept nogil:
        if self.link is None or self.has_ended or self.link.send_failure:
            return False
        return first(&self._frames) or self.link.is_backlogged

    cdef bint needs_room(self) noexcept nogil:
        return first(&self._frames) or first(&self._outflows) or self.link.is_backlogged

    cdef void abandon(self) noexcept nogil:
        """Fails the transfers that are under way, because the peer has left and nothing more will come."""
        self.end_all(&self._unlinked, PEER_LEFT_MIDWAY)
        self.end_all(&self._offered, PEER_LEFT_MIDWAY)
        self.end_all(&self._outflows, PEER_LEFT_MIDWAY)
        self.end_all(&self._flushing, PEER_LEFT_MIDWAY)
        self.end_all(&self._inflows, PEER_LEFT_MIDWAY)

    cdef void end_all(self, Node* requests, Outcome outcome) noexcept nogil:
        cdef Request* request
        while first(requests):
            request = <Request*>first(requests)
            request.matched_peer = self.peer
            self._matcher.withdraw(&request.by_key)
            self._lane.end(request, outcome)

    cdef void out_of_memory(self) noexcept with gil:
        self._lane.keep_error(MemoryError())

    cdef Header _header(self, uint32_t kind, uint64_t number, uint64_t whole_bytes) noexcept nogil:
        cdef Header header
        memset(&header, 0, sizeof(Header))
        header.epoch, header.lane_id = self._lane.group.epoch, self._lane.group.lane_id
        header.kind, header.sequence, header.whole_bytes = kind, number, whole_bytes
        return header

    cdef Status _put(self, const Header* header, const char* payload) noexcept nogil:
        """Sends a frame, or keeps a copy of it for when the link has room."""
        cdef Status status = PENDING
        if self.link is not None and not self.has_ended and not first(&self._frames):
            status = self.link.send(header, payload, CAPTURE)
        if status != PENDING:
            return status
        cdef Frame* frame = <Frame*>malloc(sizeof(Frame) + header.payload_bytes)
        if not frame:
            self.out_of_memory()
            return CLOSED
        frame.header = header[0]
        copy(<char*>&frame[1], payload, header.payload_bytes, False)
        append(&self._frames, &frame.node, frame)
        return READY

    cdef void _send_control(self, uint32_t kind, uint64_t number, uint64_t whole_bytes) noexcept nogil:
        cdef Header header = self._header(kind, number, whole_bytes)
        self._put(&header, NULL)

    cdef void _finish(self, Request* request) noexcept nogil:
        request.matched_peer = self.peer
        self._lane.end(request, DONE)

    cdef bint _send_queued(self) noexcept nogil:
        """Sends queued frames and pieces while the link has room, and returns whether it made progress.

        A failure of the link is not acted on here, since what the peer sent before it went can still be read.
        """
        cdef bint has_progressed = False, was_backlogged = self.link.is_backlogged
        cdef Frame* frame
        for _ in range(FRAMES_PER_TURN):
            frame = <Frame*>first(&self._frames)
            if frame and self.link.send(&frame.header, <char*>&frame[1], CAPTURE) == READY:
                free(pop(&self._frames))
            elif frame or not first(&self._outflows) or self._send_piece(<Request*>first(&self._outflows)) != READY:
                break
            has_progressed = True
        if self.link.is_backlogged and (self.link.flush() if first(&self._flushing) else self.link.push()) != READY:
            return has_progressed
        if first(&self._flushing) and not self.link.send_failure:
            self.end_all(&self._flushing, DONE)
            return True
        return has_progressed or was_backlogged

    cdef Status _send_piece(self, Request* send) noexcept nogil:
        cdef const char* piece = send.data + send.moved_bytes if send.data else NULL
        cdef size_t size_bytes = min(send.size_bytes - send.moved_bytes, self.link.frame_bytes_max)
        cdef Status status = (<Requester>send.requester).fetch(send, &piece, &size_bytes) if send.is_indirect else READY
        if status != READY:
            return status
        if not send.is_indirect and self.link.stages(piece, size_bytes):
            size_bytes = min(size_bytes, STAGED_PIECE_BYTES << (send.size_bytes >= LONG_MESSAGE_BYTES))
        cdef Header header = self._header(DATA, send.number, 0)
        header.payload_bytes = size_bytes
        status = self.link.send(&header, piece, CAPTURE if send.is_indirect else LEND)
        if status != READY:
            return status
        if send.is_indirect:
            (<Requester>send.requester).fetched(send)
        send.moved_bytes += size_bytes
        if send.moved_bytes == send.size_bytes:
            _move_first(&self._outflows, &self._flushing)
        return READY

    cdef Status _receive_frame(self) noexcept nogil:
        """Checks the next frame and acts on it. Returns PENDING if it or its payload has yet to come."""
        cdef Request* request = <Request*>first(&self._inflows)
        cdef Status status = self.link.peek(request.size_bytes - request.moved_bytes if request else 0)
        if status != READY:
            return status
        cdef const Header* header = &self.link.header
        cdef uint32_t kind = header.kind % (1 << PURPOSE_SHIFT)
        if header.epoch != self._lane.group.epoch or header.lane_id != self._lane.group.lane_id:
            return self.link.fail("it sent a frame that does not belong on this link")
        if header.kind != DATA and header.payload_bytes != (header.whole_bytes if kind == EAGER else 0):
            return self.link.fail("it sent a frame whose lengths disagree")
        if header.kind == DATA and request and request.number == header.sequence:
            return self._receive_piece(request, header.payload_bytes)
        if kind == OFFER or (kind == EAGER and header.payload_bytes <= EAGER_BYTES_MAX):
            return self._receive_message(header)
        request = self._matcher.find_offer(self.peer, header.sequence)
        if request and (header.kind == ACCEPT or header.kind == DECLINE):
            self._matcher.withdraw(&request.by_key)
            remove(&request.by_stage)
            if header.kind == ACCEPT:
                append(&self._outflows, &request.by_stage, request)
            else:
                self._lane.end(request, DECLINED)
        elif header.kind == CREDIT:
            self._credit_bytes += min(header.whole_bytes, _full_credit_bytes(self._lane) - self._credit_bytes)
        elif header.kind == LEAVING:
            self.peer_is_leaving = True
        else:
            return self.link.fail("it sent a frame that belongs to no message")
        return self.link.release()

    cdef Status _receive_message(self, const Header* header) noexcept nogil:
        cdef const char* data = NULL
        cdef Status status = self.link.view(&data)
        if status != READY:
            return status
        if header.kind % (1 << PURPOSE_SHIFT) == EAGER:
            self._lent_bytes += header.payload_bytes + MESSAGE_OVERHEAD_BYTES
            if self._lent_bytes > _full_credit_bytes(self._lane):
                return self.link.fail("it sent more than its credit")
        cdef Request* receive = self._matcher.find_receive(self.peer, header)
        if receive:
            self._matcher.withdraw(&receive.by_key)
            remove(&receive.by_stage)
            self.deliver(receive, header, data)
        elif self._lane.is_leaving:
            self.decline(header)
        elif not self._matcher.keep_message(self.peer, header, data):
            self.out_of_memory()
        while not receive and self._matcher.find_probe(self.peer, header):
            self.show(self._matcher.find_probe(self.peer, header), header)
        return self.link.release()

    cdef Status _receive_piece(self, Request* receive, size_t size_bytes) noexcept nogil:
        cdef const char* piece = NULL
        cdef Status status
        if size_bytes > receive.size_bytes - receive.moved_bytes:
            return self.link.fail("it sent more than it offered")
        if receive.is_indirect:
            status = self.link.view(&piece)
            self.is_held_up = (
                status == READY and (<Requester>receive.requester).store(receive, piece, size_bytes) != READY
            )
            if self.is_held_up:
                self.link.unview()
                return PENDING
            status = self.link.release() if status == READY else status
        else:
            status = self.link.read_into(
                receive.data + receive.moved_bytes if size_bytes else NULL,
                receive.size_bytes >= STREAMED_OUTPUT_BYTES_MIN,
            )
        if status == READY:
            receive.moved_bytes += size_bytes
            if receive.moved_bytes == receive.size_bytes:
                self._finish(receive)
        return status

    cdef void _report_mismatch(self, Request* receive, const Header* header) noexcept with gil:
        try:
            signature = header.signature[:sizeof(header.signature)]
            (<object>self._lane).report_mismatch(describe(receive), self.peer, header.whole_bytes, signature)
        except BaseException as error:
            self._lane.keep_error(error)


cdef inline uint64_t _full_credit_bytes(Progress lane) noexcept nogil:
    """Credit takes a round trip to come back, so it grows with the window of a long link."""
    return max(CREDIT_BYTES_MIN, lane.group.window_bytes // 4)


cdef void _move_first(Node* source, Node* target) noexcept nogil:
    cdef Node* node = source.next
    remove(node)
    append(target, node, node.item)


cdef void _move_all(Node* source, Node* new) noexcept nogil:
    init_list(new)
    while first(source):
        _move_first(source, new)
