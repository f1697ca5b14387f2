"""All of a rank's sends and receives: a channel with each peer, timeouts, and what follows when ranks leave."""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport INT64_MAX
from libc.stdlib cimport free

from hcomm_proto.ipc.ring cimport WANTS_CELLS, WANTS_ROOM
from hcomm_proto.ipc.sync cimport exchange, load, store, to_ns
from hcomm_service.engine.p2p.lists cimport append, first, init_list
from hcomm_service.engine.p2p.matching cimport Message
from hcomm_service.engine.p2p.request cimport (
    ANY_PEER,
    EXPIRED,
    LEAVING,
    PEER_HAD_LEFT,
    SENDER_LEFT,
    TOO_MANY,
    describe,
    is_standing,
)

from hcomm_service.links.link import LinkClosedError
from hcomm_service.links.loopback import LoopbackLink


cdef class Exchange(TransferLane):
    """`Mailbox` in mailbox.py adds the reports and the wording of errors."""

    def __init__(self, group, int32_t rank, int32_t size, double timeout_s, size_t pending_max):
        TransferLane.__init__(self, group, size)
        self._rank, self._default_timeout_ns, self.pending_max = rank, to_ns(timeout_s), pending_max
        self._matcher, self._channels, self._departed, self._next_deadline_ns = Matcher(), {}, set(), INT64_MAX
        self._by_peer = <PyObject**>PyMem_Calloc(size, sizeof(PyObject*))
        self._begun = <PyObject**>PyMem_Calloc(size, sizeof(PyObject*))
        self._has_departed = <bint*>PyMem_Calloc(size, sizeof(bint))
        self._is_silent = <bint*>PyMem_Calloc(size, sizeof(bint))
        if not (self._by_peer and self._begun and self._has_departed and self._is_silent):
            raise MemoryError
        init_list(&self._open_receives)

    def __dealloc__(self):
        PyMem_Free(self._by_peer)
        PyMem_Free(self._begun)
        PyMem_Free(self._has_departed)
        PyMem_Free(self._is_silent)

    def peer_left(self, int32_t peer):
        if 0 <= peer < self.rank_count:
            self._departed.add(peer)
            store(&self._has_news, True)
            self.group.wake()

    def free_buffers(self):
        """Once idle."""
        self._begun_count = 0
        self._channels.clear()
        self._matcher.clear()

    cdef void start(self, Request* request) noexcept nogil:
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
        self._review(<Channel>channel)
        # What a rank sends itself must have arrived before a receive could find that nobody is left to send.
        while (<Channel>channel).peer == self._rank and self._advance_one(<Channel>channel):
            pass

    cdef bint take_news(self) noexcept nogil:
        if not load(&self._has_news) and load(&self.group.changes) == self._group_changes_seen:
            return False
        self._meet_news()
        return True

    cdef bint advance(self) noexcept nogil:
        cdef bint has_progressed = False
        cdef size_t index
        for index in range(self._begun_count):
            has_progressed |= self._advance_one(<Channel>self._begun[index])
        return has_progressed

    cdef bint has_frames_to_send(self) noexcept nogil:
        cdef size_t index
        for index in range(self._begun_count):
            if (<Channel>self._begun[index]).has_frames_to_send():
                return True
        return False

    cdef void arm(self, bint is_alone) noexcept nogil:
        cdef PyObject* each
        cdef size_t index
        for index in range(self._begun_count):
            each = self._begun[index]
            if (<Channel>each).link is not None and not (<Channel>each).has_ended:
                self.group.watch(
                    (<Channel>each).link,
                    (0 if (<Channel>each).is_held_up else WANTS_CELLS)
                    | (WANTS_ROOM if (<Channel>each).needs_room() else 0),
                )
        self.group.arm()

    cdef int64_t attend(self, int64_t clock_ns) noexcept nogil:
        if clock_ns >= self._next_deadline_ns:
            self._expire_overdue(clock_ns)
            return clock_ns
        return self._next_deadline_ns

    cdef void start_leaving(self) noexcept nogil:
        """Peers are told, or two ranks that left with receives open would both wait."""
        cdef Node* node = self.pending.next
        cdef Request* request
        cdef Message* message
        cdef int32_t peer
        cdef size_t index
        while node.item:
            request, node = <Request*>node.item, node.next
            if is_standing(request) and request.by_key.line:
                self._matcher.withdraw(&request.by_key)
                self.end(request, LEAVING)
        for peer in range(self.rank_count):
            if not self._by_peer[peer] and (first(&self._open_receives) or peer == self._rank):
                self._begin(peer, False)
        for index in range(self._begun_count):
            (<Channel>self._begun[index]).say_leaving()
        message = self._matcher.take_oldest_message()
        while message:
            (<Channel>self._by_peer[message.peer]).decline(&message.header)
            free(message)
            message = self._matcher.take_oldest_message()

    cdef void forget_requests(self) noexcept nogil:
        self._matcher.clear()

    cdef void _start_receive(self, Request* receive) noexcept nogil:
        cdef Message* message = self._matcher.take_message(receive)
        cdef PyObject* channel
        if message:
            channel = self._by_peer[message.peer]
            (<Channel>channel).deliver(receive, &message.header, <char*>&message[1])
            free(message)
            self._review(<Channel>channel)
            return
        if self._is_nobody_left() if receive.peer == ANY_PEER else self._is_silent[receive.peer]:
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

    cdef PyObject* _channel(self, int32_t peer) noexcept nogil:
        """NULL if there was an error."""
        cdef PyObject* channel = self._by_peer[peer] or self._begin(peer, True)
        if channel and (<Channel>channel).link is not None:
            self.awaited_ring = (<Channel>channel).link.ring
        return channel

    cdef PyObject* _begin(self, int32_t peer, bint greets) noexcept with gil:
        try:
            channel = self._channels[peer] = Channel(peer, self, self._matcher)
        except BaseException as error:
            self.keep_error(error)
            return NULL
        self._by_peer[peer] = self._begun[self._begun_count] = <PyObject*>channel
        self._begun_count += 1
        if self.is_leaving and greets:
            (<Channel>channel).say_leaving()
        store(&self._has_news, True)
        try:
            self._meet_link(channel)
        except BaseException as error:
            self.keep_error(error)
        return self._by_peer[peer]

    cdef bint _advance_one(self, Channel channel) noexcept nogil:
        if not channel.advance():
            return False
        self._review(channel)
        return True

    cdef void _review(self, Channel channel) noexcept nogil:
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
        self._silence(channel.peer)

    cdef void _silence(self, int32_t peer) noexcept nogil:
        cdef Request* receive
        if self._is_silent[peer]:
            return
        self._is_silent[peer] = True
        self._silent_peer_count += peer != self._rank
        while self._is_nobody_left() and first(&self._open_receives):
            receive = <Request*>first(&self._open_receives)
            self._matcher.withdraw(&receive.by_key)
            self.end(receive, SENDER_LEFT)

    cdef bint _is_nobody_left(self) noexcept nogil:
        return self._is_silent[0] if self.rank_count == 1 else self._silent_peer_count == self.rank_count - 1

    cdef void _meet_news(self) noexcept with gil:
        exchange(&self._has_news, False)
        self._group_changes_seen = load(&self.group.changes)
        try:
            departed = tuple(self._departed)  # Before the links, since a rank's link comes before its goodbye.
            for peer in tuple(self.group.links):
                self._channel(peer)
            for peer in departed:
                self._has_departed[<int32_t>peer] = True
                if peer not in self._channels:
                    self._silence(peer)
            for channel in tuple(self._channels.values()):
                self._meet_link(channel)
                self._review(channel)
        except BaseException as error:
            self.keep_error(error)

    cdef int _meet_link(self, Channel channel) except -1:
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
        return request.started_ns + (request.timeout_ns or self._default_timeout_ns)

    cdef void _expire_overdue(self, int64_t clock_ns) noexcept nogil:
        cdef Node* node = self.pending.next
        cdef Request* request
        self._next_deadline_ns = INT64_MAX
        while node.item and not self._is_doomed:
            request, node = <Request*>node.item, node.next
            if clock_ns < self._deadline_ns(request):
                self._next_deadline_ns = min(self._next_deadline_ns, self._deadline_ns(request))
            elif not request.is_send and request.by_key.line:
                self._matcher.withdraw(&request.by_key)
                self.end(request, EXPIRED)
            else:
                self._is_doomed = True  # The verdict will fail every transfer.
                self._report_timeout(request)

    cdef void _report_timeout(self, Request* request) noexcept with gil:
        try:
            self.report_timeout(describe(request))
        except BaseException as error:
            self.keep_error(error)
