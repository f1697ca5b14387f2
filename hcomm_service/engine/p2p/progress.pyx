"""Which thread moves a rank's messages. None of them needs the GIL for it.

One thread at a time has the *turn*. A blocked caller takes it, since handing work to another thread costs more than a
small message does. The lane's own thread takes it for requests that nobody is blocked on, and when no caller has come
for a while. It gives the turn up as soon as a caller wants it.
"""

from cpython.exc cimport PyErr_CheckSignals

from hcomm_proto.ipc.ring cimport ring_shares_core
from hcomm_proto.ipc.sync cimport (
    FOR_EVER_NS,
    add,
    drop_gil,
    exchange,
    fence,
    futex_wait,
    futex_wake,
    load,
    lock,
    now_ns,
    store,
    try_lock,
    unlock,
)
from hcomm_proto.ipc.system cimport PyThread_get_thread_ident
from hcomm_proto.ipc.waiting cimport is_main_thread, sleep_limit_ns
from hcomm_service.engine.p2p.lists cimport append, first, init_list, pop, remove
from hcomm_service.engine.p2p.request cimport FAILED, describe, is_standing

# After a blocking call, the thread stands back this long: the next call then needs no hand-over.
cdef int64_t STAND_BACK_NS = 50_000_000
# The same where other ranks may be waiting for a one-sided access to this one.
cdef int64_t STAND_BACK_AS_TARGET_NS = 1_000_000
# How many steps in a row may make progress before we let go of the GIL, and before we look at the clock.
cdef uint32_t STEPS_WITH_GIL = 4, STEPS_PER_CLOCK_READ = 32


cdef class Progress(Submitter):
    """A subclass says how requests are carried out, in the methods that are empty here."""

    def __cinit__(self):
        init_list(&self.pending)
        init_list(&self._submitted)

    def __init__(self, LinkGroup group not None):
        self.group = group

    cdef void start(self, Request* request) noexcept nogil:
        pass

    cdef bint advance(self) noexcept nogil:
        """Does what can be done without waiting, and says whether that was anything."""

    cdef bint take_news(self) noexcept nogil:
        """Acts on what other threads have changed, and says whether there was any."""

    cdef bint has_frames_to_send(self) noexcept nogil:
        pass

    cdef void arm(self, bint is_alone) noexcept nogil:
        """Arms the group. Unless `is_alone`, it is watching another link already."""

    cdef int64_t attend(self, int64_t clock_ns) noexcept nogil:
        """Sees to timeouts, and gives when that is next due."""
        return clock_ns + FOR_EVER_NS

    cdef void start_leaving(self) noexcept nogil:
        pass

    cdef void forget_requests(self) noexcept nogil:
        """They are all about to fail."""

    # For subclasses and requesters, in the turn.

    cdef void add_pending(self, Request* request) noexcept nogil:
        request.started_ns = now_ns()
        self.pending_count += 1
        self.standing_count += is_standing(request)
        lock(&self.pending_lock)
        append(&self.pending, &request.by_age, request)
        unlock(&self.pending_lock)

    cdef void end(self, Request* request, Outcome outcome) noexcept nogil:
        """The matcher must not have it."""
        remove(&request.by_stage)
        if request.by_age.next:
            self.pending_count -= 1
            self.standing_count -= is_standing(request)
            lock(&self.pending_lock)
            remove(&request.by_age)
            unlock(&self.pending_lock)
        request.outcome = outcome
        (<Requester>request.requester).ended(request)
        self._announce()

    cdef Request* oldest(self) noexcept nogil:
        """Of those that hold somebody up."""
        cdef Node* node = self.pending.next
        while node.item and is_standing(<Request*>node.item):
            node = node.next
        return <Request*>node.item

    cdef void keep_error(self, error) noexcept:
        """For an exception in Python code that was called in the turn. Nothing more moves until the lane fails."""
        self._error, self._has_error, self._is_stopped = error, True, True

    cdef bint is_over(self) noexcept nogil:
        """The lane has failed, or this rank has left."""
        return load(&self._has_failed) or load(&self._has_left)

    # For any thread.

    @property
    def is_in_use(self):
        return load(&self._turn) != 0

    @property
    def is_in_interrupted_call(self):
        """Whether this thread is in a signal handler, with a blocking send or receive beneath it."""
        return is_main_thread() and load(&self._main_thread_depth) != 0

    def longest_waiting(self):
        """That transfer and when it started, or None."""
        cdef Request copy
        lock(&self.pending_lock)
        cdef Request* request = self.oldest()
        if request:
            copy = request[0]
        unlock(&self.pending_lock)
        if not request:
            return None
        name = <object>copy.dtype_name if copy.dtype_name else None  # The request may end at any time now.
        transfer = describe(&copy)
        del name
        return transfer, copy.started_ns

    def leave(self):
        """No more transfers will start."""
        store(&self._must_leave, True)
        self._summon()

    def hurry(self):
        """Has the lane's thread look at the links now."""
        self._summon()

    def stop_requests(self):
        """Every request fails, and so does every later one."""
        exchange(&self._has_failed, True)
        self._summon()

    cdef void submit(self, Request* request) noexcept nogil:
        self._queue(request)
        if load(&self._has_failed):  # The thread may have ended.
            self._start_submitted()
        elif self._turn_owner != PyThread_get_thread_ident():
            self._summon()

    cdef bint call(self, Requester requester, Request* requests, size_t count, Gil* gil) noexcept nogil:
        """Starts the requests, and blocks until the requester is done. After False, see `take_error`."""
        cdef Wait wait = Wait(0, 0, False, False)
        cdef int64_t until_ns = 0
        cdef size_t index
        cdef bint is_well = True, has_turn = self._try_turn(), is_main = is_main_thread()
        store(&self._calls, load(&self._calls) + 1)  # Two callers that count as one do no harm.
        if is_main:
            store(&self._main_thread_depth, load(&self._main_thread_depth) + 1)
        if has_turn and not self.is_over() and not self._is_stopped:
            self.take_news()
            self._start_submitted()
        for index in range(count):
            if has_turn and not self.is_over() and not self._is_stopped:
                self.start(&requests[index])
            else:
                self._queue(&requests[index])
        while True:
            if has_turn:
                is_well = self._drive(requester, &wait, gil, &until_ns)
                if not is_well or requester.is_done():
                    self._hand_over()
                    break
                self._end_turn()
            else:
                drop_gil(gil)
                self._await_turn(requester, &until_ns)
                if requester.is_done():
                    break
            if until_ns and now_ns() >= until_ns:  # Handlers run outside the turn, so they may send and receive.
                until_ns, is_well = 0, self._run_signal_handlers()
                if not is_well:
                    break
            has_turn = self._try_turn()
        if is_main:
            store(&self._main_thread_depth, load(&self._main_thread_depth) - 1)
        return is_well

    cdef take_error(self):
        error, self._error = self._error, None
        return error

    def run_thread(self):
        """The loop of the lane's own thread. It returns once the lane is over, and raises what `keep_error` kept."""
        cdef Wait wait
        cdef Gil gil = Gil(False, NULL)
        cdef uint32_t summons = load(&self._summons) - 1, calls = load(&self._calls)
        cdef int64_t until_ns = 0
        cdef bint is_wanted, is_well = True, is_over = False
        with nogil:
            while is_well and not is_over:
                if load(&self._summons) == summons:
                    until_ns = STAND_BACK_AS_TARGET_NS if self.standing_count else STAND_BACK_NS
                    futex_wait(&self._summons, summons, STAND_BACK_NS if load(&self._thread_is_parked) else until_ns)
                is_wanted = load(&self._summons) != summons or load(&self._calls) == calls or self.is_over()
                summons, calls = load(&self._summons), load(&self._calls)
                # If a caller has the turn, it sees to everything, and summons us for what it leaves unfinished.
                exchange(&self._thread_is_parked, is_wanted)
                if is_wanted and not load(&self._waiting_callers) and self._try_turn():
                    store(&self._thread_is_parked, False)
                    wait, until_ns = Wait(0, 0, False, False), 0
                    is_well, is_over = self._drive(None, &wait, &gil, &until_ns), self.is_over()
                    if is_over:
                        self._step()
                    self._end_turn()
        if not is_well:
            raise self.take_error()

    def step_once(self):
        """For the thread, once the lane has failed: ends every request."""
        with nogil:
            lock(&self._turn)
            self._step()
            self._end_turn()

    cdef bint _try_turn(self) noexcept nogil:
        if not try_lock(&self._turn):
            return False
        self._turn_owner = PyThread_get_thread_ident()
        return True

    cdef void _end_turn(self) noexcept nogil:
        self._turn_owner = 0
        unlock(&self._turn)
        if load(&self._waiting_callers):
            add(&self._turn_news, 1)
            futex_wake(&self._turn_news)

    cdef void _hand_over(self) noexcept nogil:
        """Ends a caller's turn."""
        cdef bint is_busy = self._is_busy(), is_target = self.standing_count != 0
        self._end_turn()
        # Whoever brought the thread work while we had the turn has left it parked.
        if is_busy or (load(&self._thread_is_parked) and (is_target or load(&self._must_leave) or self.is_over())):
            store(&self._thread_is_parked, False)
            self._summon()
        elif load(&self._submitted_count):
            self._summon()

    cdef void _summon(self) noexcept nogil:
        add(&self._summons, 1)
        futex_wake(&self._summons)
        self.group.interrupt()

    cdef void _announce(self) noexcept nogil:
        fence()
        if load(&self._waiting_callers):
            add(&self._turn_news, 1)
            futex_wake(&self._turn_news)

    cdef void _await_turn(self, Requester requester, int64_t* until_ns) noexcept nogil:
        """Sleeps until the turn is free, some request has ended, or it is time for signal handlers."""
        cdef uint32_t news = load(&self._turn_news)
        add(&self._waiting_callers, 1)
        self.group.interrupt()
        until_ns[0] = until_ns[0] or now_ns() + sleep_limit_ns(FOR_EVER_NS)
        if load(&self._turn) and not requester.is_done():
            futex_wait(&self._turn_news, news, until_ns[0] - now_ns())
        add(&self._waiting_callers, -1)
        if requester.is_done():  # The thread may have given up the turn for us.
            self._summon()

    cdef void _queue(self, Request* request) noexcept nogil:
        lock(&self._submitted_lock)
        append(&self._submitted, &request.by_stage, request)
        add(&self._submitted_count, 1)
        unlock(&self._submitted_lock)

    cdef bint _start_submitted(self) noexcept nogil:
        """It needs the turn, unless the lane has failed."""
        cdef Request* request
        cdef bint has_any = False
        while load(&self._submitted_count):
            lock(&self._submitted_lock)
            request = <Request*>pop(&self._submitted)
            add(&self._submitted_count, -(request != NULL))
            unlock(&self._submitted_lock)
            if request and load(&self._has_failed):
                self.end(request, FAILED)
            elif request:
                self.start(request)
            has_any = True
        return has_any

    cdef bint _is_busy(self) noexcept nogil:
        if self.is_over():
            return False
        return self.pending_count > self.standing_count or self.owes_replies or self.has_frames_to_send()

    cdef bint _step(self) noexcept nogil:
        cdef bint has_progressed
        if load(&self._has_failed):
            if not load(&self._has_left):
                store(&self._has_left, True)
                self._poison_links()  # First, since peers may still be reading what we have lent.
                self.forget_requests()
            while first(&self.pending):
                self.end(<Request*>first(&self.pending), FAILED)
            return self._start_submitted()
        if self._is_stopped or load(&self._has_left):
            return False
        has_progressed = self.take_news()
        has_progressed |= self._start_submitted()
        if load(&self._must_leave) and not self.is_leaving:
            self.is_leaving = has_progressed = True
            self.start_leaving()
        has_progressed |= self.advance()
        if self.is_leaving and not has_progressed and not self._is_busy():
            store(&self._has_left, True)
            self._summon()
        return has_progressed

    cdef bint _thread_may_rest(self) noexcept nogil:
        return load(&self._waiting_callers) or self.is_over()

    cdef bint _drive(self, Requester requester, Wait* wait, Gil* gil, int64_t* until_ns) noexcept nogil:
        """Advances the lane until the requester is done, or else until it is time for signal handlers.

        The thread has no requester. False if there is an error to take.
        """
        cdef uint32_t steps = 0
        cdef int64_t clock_ns, due_ns
        cdef bint has_progressed, may_spin
        while not self._has_error and not (self._thread_may_rest() if requester is None else requester.is_done()):
            has_progressed = self._step()
            has_progressed |= requester is not None and requester.advance()
            if has_progressed:
                if self.group.is_armed():
                    self.group.disarm()
                wait[0], steps = Wait(0, 0, False, False), steps + 1
                if steps == STEPS_WITH_GIL:
                    drop_gil(gil)
                if steps % STEPS_PER_CLOCK_READ:
                    continue
            elif not self.group.is_armed():
                may_spin = self.group.spins and (requester is not None or self.pending_count > self.standing_count)
                if not may_spin or not self.group.spinner.spin(
                    wait, not self.is_over() and self.awaited_ring and ring_shares_core(self.awaited_ring), gil
                ):
                    drop_gil(gil)
                    if self.is_over() or self._is_stopped:
                        self.group.arm()
                    else:
                        self.arm(requester is None or not requester.watch())
                continue
            clock_ns = now_ns()
            until_ns[0] = until_ns[0] or clock_ns + sleep_limit_ns(FOR_EVER_NS)
            if clock_ns >= until_ns[0]:
                break
            due_ns = until_ns[0] if self.is_over() or self._is_stopped else self.attend(clock_ns)
            if not has_progressed and not (self._thread_may_rest() if requester is None else requester.is_done()):
                self.group.sleep(min(due_ns, until_ns[0]) - clock_ns)
        if self.group.is_armed():
            self.group.disarm()
        has_progressed, self._has_error = not self._has_error, False
        return has_progressed

    cdef bint _run_signal_handlers(self) noexcept with gil:
        try:
            PyErr_CheckSignals()
        except BaseException as error:
            self._error = error
            return False
        return True

    cdef void _poison_links(self) noexcept with gil:
        self.group.poison()
