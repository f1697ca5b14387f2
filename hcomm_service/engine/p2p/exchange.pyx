"""All of a rank's sends and receives: a channel with each peer, timeouts, and what follows when ranks leave."""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport INT64_MAX
from libc.stdlib cimport free

from hcomm_proto.ipc.ring cimport WANTS_CELLS, WANTS_ROOM
from hcomm_proto.ipc.sync cimport exchange, load, now_ns, store, to_ns
from hcomm_service.engine.p2p.lists cimport append, first, init_list
from hcomm_service.engine.p2p.matching cimport Message
from hcomm_service.engine.p2p.request cimport (
    ANY_PEER,
    CANCEL,
    DONE,
    EXPIRED,
    LEAVING,
    MOVE,
    PEER_HAD_LEFT,
    POLL,
    SENDER_LEFT,
    TOO_MANY,
    describe,
    is_standing,
    moves_data,
)

from hcomm_proto import clock, limits
from hcomm_service.links.link import LinkClosedError
from hcomm_service.links.loopback import LoopbackLink

cdef size_t EAGER_BYTES_MAX = limits.EAGER_BYTES_MAX
# A probe that does not wait reads the links this often at most, so that a flood of other messages cannot hold it.
cdef int POLL_STEPS_MAX = 1024


cdef class Exchange(TransferLane):
    """Routes each request to its peer's channel, and ends those that time out or whose peer has left.

    Its subclass `Mailbox`, in mailbox.py, adds the reports and the wording of errors.
    """

    def __init__(self, group, int32_t rank, int32_t size, double timeout_s, size_t pending_max):
        TransferLane.__init__(self, group, size)
        self._rank, self._default_timeout_ns, self.pending_max = rank, to_ns(timeout_s), pending_max
        self._matcher, self._channels, self._departed, self._next_deadline_ns = Matcher(), {}, set(), INT64_MAX
        self.recorder = TransferRecorder()
        self._by_peer = <PyObject**>PyMem_Calloc(size, sizeof(PyObject*))
        self._opened = <PyObject**>PyMem_Calloc(size, sizeof(PyObject*))
        self._has_departed = <bint*>PyMem_Calloc(size, sizeof(bint))
        self._is_done_sending = <bint*>PyMem_Calloc(size, sizeof(bint))
        if not (self._by_peer and self._opened and self._has_departed and self._is_done_sending):
            raise MemoryError
        init_list(&self._open_receives)

    def __dealloc__(self):
        PyMem_Free(self._by_peer)
        PyMem_Free(self._opened)
        PyMem_Free(self._has_departed)
        PyMem_Free(self._is_done_sending)

    def peer_left(self, int32_t peer):
        """Notes that a peer has left the communicator in good order. Any thread may call this."""
        if 0 <= peer < self.rank_count:
            self._departed.add(peer)
            store(&self._has_updates, True)
            self.group.wake()

    def free_buffers(self):
        """Frees the channels and the unmatched messages. The lane must be idle."""
        self._opened_count = 0
        self._channels.clear()
        self._matcher.clear()

    cdef void start(self, Request* request) noexcept nogil:
        if request.action == CANCEL:
            self._cancel(request)
            return
        if request.action == POLL:
            self._poll(request)
            return
        if is_standing(request) and self.is_leaving:
            self.end(request, LEAVING)
            return
        if self.pending_count >= self.pending_max and not is_standing(request):
            self.end(request, TOO_MANY)
            return
        self.add_pending(request)
        self._next_deadline_ns = min(self._next_deadline_ns, self._deadline_ns(request))
        if not request.is_send:
            self._start_receive(request)
            return
        if self._has_departed[request.peer]:
            self.end(request, PEER_HAD_LEFT)
            return
        cdef PyObject* channel = self._channel(request.peer)
        if not channel:
            return
        (<Channel>channel).send(request)
        self._check_peer_gone(<Channel>channel)
        # What a rank sends itself must have arrived before a receive could find that nobody is left to send.
        while (<Channel>channel).peer == self._rank and self._advance_one(<Channel>channel):
            pass

    cdef void end(self, Request* request, Outcome outcome) noexcept nogil:
        """Records the request too. A small one that hardly waited is over too soon to be worth reading the clock."""
        if request.by_age.next and not is_standing(request) and moves_data(request):
            if not self.recent_ns or request.size_bytes > EAGER_BYTES_MAX:
                self.recent_ns = now_ns()
            self.recorder.add(request, outcome == DONE, self.recent_ns)
        TransferLane.end(self, request, outcome)

    cdef bint apply_updates(self) noexcept nogil:
        if not load(&self._has_updates) and load(&self.group.changes) == self._group_changes_seen:
            return False
        self._apply_updates_with_gil()
        return True

    cdef bint advance(self) noexcept nogil:
        cdef bint has_progressed = False
        cdef size_t index
        for index in range(self._opened_count):
            has_progressed |= self._advance_one(<Channel>self._opened[index])
        return has_progressed

    cdef bint has_frames_to_send(self) noexcept nogil:
        cdef size_t index
        for index in range(self._opened_count):
            if (<Channel>self._opened[index]).has_frames_to_send():
                return True
        return False

    cdef void arm(self, bint is_alone) noexcept nogil:
        cdef PyObject* each
        cdef size_t index
        for index in range(self._opened_count):
            each = self._opened[index]
            if (<Channel>each).link is not None and not (<Channel>each).has_ended:
                self.group.watch(
                    (<Channel>each).link,
                    (0 if (<Channel>each).is_held_up else WANTS_CELLS)
                    | (WANTS_ROOM if (<Channel>each).needs_room() else 0),
                )
        self.group.arm()

    cdef int64_t check_deadlines(self, int64_t clock_ns) noexcept nogil:
        if clock_ns >= self._next_deadline_ns:
            self._expire_overdue(clock_ns)
            return clock_ns
        return self._next_deadline_ns

    cdef void start_leaving(self) noexcept nogil:
        """Tells peers that this rank will send no more, and declines the offers that it has not matched.

        Without that, two ranks that left with receives open would wait for each other.
        """
        cdef Node* node = self.pending.next
        cdef Request* request
        cdef Message* message
        cdef int32_t peer
        cdef size_t index
        while node.item:
            request, node = <Request*>node.item, node.next
            if is_standing(request) and request.by_key.queue:
                self._matcher.withdraw(&request.by_key)
                self.end(request, LEAVING)
        for peer in range(self.rank_count):
            if not self._by_peer[peer] and (first(&self._open_receives) or peer == self._rank):
                self._open_channel(peer, False)
        for index in range(self._opened_count):
            (<Channel>self._opened[index]).send_leaving()
        message = self._matcher.take_oldest_message()
        while message:
            (<Channel>self._by_peer[message.peer]).decline(&message.header)
            free(message)
            message = self._matcher.take_oldest_message()

    cdef void forget_requests(self) noexcept nogil:
        self._matcher.clear()

    cdef void _start_receive(self, Request* receive) noexcept nogil:
        cdef bint takes = receive.action == MOVE
        cdef Message* message = self._matcher.take_message(receive) if takes else self._matcher.find_message(receive)
        cdef PyObject* channel
        if message and not takes:
            (<Channel>self._by_peer[message.peer]).show(receive, &message.header)
            return
        if message:
            channel = self._by_peer[message.peer]
            (<Channel>channel).deliver(receive, &message.header, <char*>&message[1])
            free(message)
            self._check_peer_gone(<Channel>channel)
            return
        if self._is_nobody_left() if receive.peer == ANY_PEER else self._is_done_sending[receive.peer]:
            self.end(receive, SENDER_LEFT)
            return
        if not self._matcher.keep_receive(receive):
            with gil:
                self.keep_error(MemoryError())
        elif receive.peer == ANY_PEER:
            append(&self._open_receives, &receive.by_stage, receive)
        else:
            channel = self._channel(receive.peer)  # Its link tells us when the peer has gone.
            if channel:
                append(&(<Channel>channel).receives, &receive.by_stage, receive)

    cdef void _poll(self, Request* probe) noexcept nogil:
        """Ends a probe at once. It reads the links first, since a caller that keeps polling lets no other thread."""
        cdef Message* message = self._matcher.find_message(probe)
        for _ in range(POLL_STEPS_MAX):
            if message or self._is_stopped or not self.advance():
                break
            message = self._matcher.find_message(probe)
        if message:
            (<Channel>self._by_peer[message.peer]).show(probe, &message.header)
        else:
            self.end_unmatched(probe)

    cdef void _cancel(self, Request* cancel) noexcept nogil:
        cdef Request* receive = self.find_ticket(cancel.tag)
        if not receive or receive.is_send or not receive.by_key.queue:
            self.end_unmatched(cancel)
            return
        self._matcher.withdraw(&receive.by_key)
        self.end_unmatched(receive)
        cancel.matched_peer = self._rank
        self.end(cancel, DONE)

    cdef PyObject* _channel(self, int32_t peer) noexcept nogil:
        """Returns the channel to a peer, opening it on first use, or NULL if there was an error."""
        cdef PyObject* channel = self._by_peer[peer] or self._open_channel(peer, True)
        if channel and (<Channel>channel).link is not None:
            self.awaited_ring = (<Channel>channel).link.ring
        return channel

    cdef PyObject* _open_channel(self, int32_t peer, bint sends_leaving) noexcept with gil:
        try:
            channel = self._channels[peer] = Channel(peer, self, self._matcher)
        except BaseException as error:
            self.keep_error(error)
            return NULL
        self._by_peer[peer] = self._opened[self._opened_count] = <PyObject*>channel
        self._opened_count += 1
        if self.is_leaving and sends_leaving:
            (<Channel>channel).send_leaving()
        store(&self._has_updates, True)
        try:
            self._attach_link(channel)
        except BaseException as error:
            self.keep_error(error)
        return self._by_peer[peer]

    cdef bint _advance_one(self, Channel channel) noexcept nogil:
        if not channel.advance():
            return False
        self._check_peer_gone(channel)
        return True

    cdef void _check_peer_gone(self, Channel channel) noexcept nogil:
        """Fails the transfers that need this peer, if it will send no more."""
        if not channel.has_ended and not channel.peer_is_leaving:
            return
        # A goodbye can be lost when many ranks leave together. What the peer said on the link cannot.
        if not channel.peer_is_leaving and not self._has_departed[channel.peer]:
            if not channel.is_closure_reported:
                self._report_closure(channel)
            return
        if channel.has_ended:
            channel.abandon()
        channel.end_all(&channel.receives, SENDER_LEFT)
        self._mark_done_sending(channel.peer)

    cdef void _mark_done_sending(self, int32_t peer) noexcept nogil:
        """Notes that a peer will send no more. If it was the last, receives from any peer fail."""
        cdef Request* receive
        if self._is_done_sending[peer]:
            return
        self._is_done_sending[peer] = True
        self._done_peer_count += peer != self._rank
        while self._is_nobody_left() and first(&self._open_receives):
            receive = <Request*>first(&self._open_receives)
            self._matcher.withdraw(&receive.by_key)
            self.end(receive, SENDER_LEFT)

    cdef bint _is_nobody_left(self) noexcept nogil:
        return self._is_done_sending[0] if self.rank_count == 1 else self._done_peer_count == self.rank_count - 1

    cdef void _apply_updates_with_gil(self) noexcept with gil:
        """Gives new links to their channels, and acts on peers that have left."""
        exchange(&self._has_updates, False)
        self._group_changes_seen = load(&self.group.changes)
        try:
            departed = tuple(self._departed)  # Before the links, since a rank's link comes before its goodbye.
            for peer in tuple(self.group.links):
                self._channel(peer)
            for peer in departed:
                self._has_departed[<int32_t>peer] = True
                if peer not in self._channels:
                    self._mark_done_sending(peer)
            for channel in tuple(self._channels.values()):
                self._attach_link(channel)
                self._check_peer_gone(channel)
        except BaseException as error:
            self.keep_error(error)

    cdef int _attach_link(self, Channel channel) except -1:
        if channel.link is not None or channel.has_ended:
            return 0
        try:
            is_own = channel.peer == self._rank
            channel.link = LoopbackLink(self._rank, self.group) if is_own else self.group.link(channel.peer)
        except LinkClosedError:
            channel.has_ended = True
        if channel.link is not None:
            channel.start()
        return 0

    cdef void _report_closure(self, Channel channel) noexcept with gil:
        channel.is_closure_reported = True
        try:
            link, peer = channel.link, channel.peer
            cause = LinkClosedError(peer, self.group.unreachable[peer]) if link is None else link.closed_error()
            if not isinstance(cause, LinkClosedError):  # A signal handler raised it.
                raise cause
            self.report_closure(peer, str(cause))
        except BaseException as error:
            self.keep_error(error)

    cdef int64_t _deadline_ns(self, const Request* request) noexcept nogil:
        return request.started_ns + request.paused_ns + (request.timeout_ns or self._default_timeout_ns)

    cdef void _expire_overdue(self, int64_t clock_ns) noexcept nogil:
        """Ends overdue receives that are still unmatched. Any other timeout fails the communicator."""
        cdef Node* node = self.pending.next
        cdef Request* request
        self._next_deadline_ns = INT64_MAX
        while node.item and not self._has_reported_timeout:
            request, node = <Request*>node.item, node.next
            if clock_ns >= self._deadline_ns(request) and not self._allow_for_pauses(request):
                return
            if clock_ns < self._deadline_ns(request):
                self._next_deadline_ns = min(self._next_deadline_ns, self._deadline_ns(request))
            elif not request.is_send and request.by_key.queue:
                self._matcher.withdraw(&request.by_key)
                self.end(request, EXPIRED)
            else:
                self._has_reported_timeout = True  # The verdict will fail every transfer.
                self._report_timeout(request)

    cdef bint _allow_for_pauses(self, Request* request) noexcept with gil:
        """Pushes the request's deadline back by the time that the process was paused. False if there was an error."""
        try:
            request.paused_ns = to_ns(clock.paused_since_s(request.started_ns / 1e9))
        except BaseException as error:
            self.keep_error(error)
            return False
        return True

    cdef void _report_timeout(self, Request* request) noexcept with gil:
        try:
            self.report_timeout(describe(request))
        except BaseException as error:
            self.keep_error(error)
