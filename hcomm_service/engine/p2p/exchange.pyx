"""All of a rank's sends and receives: a conversation with each peer, timeouts, and what follows when ranks leave."""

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
        self._matcher, self._conversations, self._departed, self._next_deadline_ns = Matcher(), {}, set(), INT64_MAX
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
        self._conversations.clear()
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
        cdef PyObject* conversation = self._conversation(request.peer)
        if not conversation:
            return
        (<Conversation>conversation).send(request)
        self._review(<Conversation>conversation)
        # What a rank sends itself must have arrived before a receive could find that nobody is left to send.
        while (<Conversation>conversation).peer == self._rank and self._advance_one(<Conversation>conversation):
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
            has_progressed |= self._advance_one(<Conversation>self._begun[index])
        return has_progressed

    cdef bint has_frames_to_send(self) noexcept nogil:
        cdef size_t index
        for index in range(self._begun_count):
            if (<Conversation>self._begun[index]).has_frames_to_send():
                return True
        return False

    cdef void arm(self, bint is_alone) noexcept nogil:
        cdef PyObject* each
        cdef size_t index
        for index in range(self._begun_count):
            each = self._begun[index]
            if (<Conversation>each).link is not None and not (<Conversation>each).has_ended:
                self.group.watch(
                    (<Conversation>each).link,
                    (0 if (<Conversation>each).is_held_up else WANTS_CELLS)
                    | (WANTS_ROOM if (<Conversation>each).needs_room() else 0),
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
            (<Conversation>self._begun[index]).say_leaving()
        message = self._matcher.take_oldest_message()
        while message:
            (<Conversation>self._by_peer[message.peer]).decline(&message.header)
            free(message)
            message = self._matcher.take_oldest_message()

    cdef void forget_requests(self) noexcept nogil:
        self._matcher.clear()

    cdef void _start_receive(self, Request* receive) noexcept nogil:
        cdef Message* message = self._matcher.take_message(receive)
        cdef PyObject* conversation
        if message:
            conversation = self._by_peer[message.peer]
            (<Conversation>conversation).deliver(receive, &message.header, <char*>&message[1])
            free(message)
            self._review(<Conversation>conversation)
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
            conversation = self._conversation(receive.peer)  # Its link tells us when the peer has gone.
            if conversation:
                append(&(<Conversation>conversation).receives, &receive.by_stage, receive)

    cdef PyObject* _conversation(self, int32_t peer) noexcept nogil:
        """NULL if there was an error."""
        cdef PyObject* conversation = self._by_peer[peer] or self._begin(peer, True)
        if conversation and (<Conversation>conversation).link is not None:
            self.awaited_ring = (<Conversation>conversation).link.ring
        return conversation

    cdef PyObject* _begin(self, int32_t peer, bint greets) noexcept with gil:
        try:
            conversation = self._conversations[peer] = Conversation(peer, self, self._matcher)
        except BaseException as error:
            self.keep_error(error)
            return NULL
        self._by_peer[peer] = self._begun[self._begun_count] = <PyObject*>conversation
        self._begun_count += 1
        if self.is_leaving and greets:
            (<Conversation>conversation).say_leaving()
        store(&self._has_news, True)
        try:
            self._meet_link(conversation)
        except BaseException as error:
            self.keep_error(error)
        return self._by_peer[peer]

    cdef bint _advance_one(self, Conversation conversation) noexcept nogil:
        if not conversation.advance():
            return False
        self._review(conversation)
        return True

    cdef void _review(self, Conversation conversation) noexcept nogil:
        """Fails the transfers that need this peer, if it will send no more."""
        if not conversation.has_ended and not conversation.peer_is_leaving:
            return
        # A goodbye can be lost when many ranks leave together. What the peer said on the link cannot.
        if not conversation.peer_is_leaving and not self._has_departed[conversation.peer]:
            if not conversation.is_closure_reported:
                self._report_closure(conversation)
            return
        if conversation.has_ended:
            conversation.abandon()
        conversation.end_all(&conversation.receives, SENDER_LEFT)
        self._silence(conversation.peer)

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
                self._conversation(peer)
            for peer in departed:
                self._has_departed[<int32_t>peer] = True
                if peer not in self._conversations:
                    self._silence(peer)
            for conversation in tuple(self._conversations.values()):
                self._meet_link(conversation)
                self._review(conversation)
        except BaseException as error:
            self.keep_error(error)

    cdef int _meet_link(self, Conversation conversation) except -1:
        if conversation.link is not None or conversation.has_ended:
            return 0
        try:
            is_own = conversation.peer == self._rank
            conversation.link = LoopbackLink(self._rank, self.group) if is_own else self.group.link(conversation.peer)
        except LinkClosedError:
            conversation.has_ended = True
        if conversation.link is not None:
            conversation.start()
        return 0

    cdef void _report_closure(self, Conversation conversation) noexcept with gil:
        conversation.is_closure_reported = True
        try:
            link, peer = conversation.link, conversation.peer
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
