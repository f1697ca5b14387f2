"""The progress engine: it decides which thread moves a rank's messages. No thread needs the GIL for that.

Only the thread that holds the lane's lock, called the *turn*, may move messages. A blocked caller takes the turn
itself, since handing work to another thread costs more than a small message does. The *progress thread* takes it for
requests that nobody is blocked on, and when no caller has come for a while. It gives the turn up as soon as a caller
wants it.
"""

from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Calloc, PyMem_Free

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

import threading

# After a blocking call, the progress thread backs off this long, so the next call finds the turn free.
cdef int64_t BACK_OFF_NS = 50_000_000
# The same where other ranks may be waiting for a one-sided access to this one.
cdef int64_t BACK_OFF_AS_TARGET_NS = 1_000_000
# How many steps in a row may make progress before we let go of the GIL, and before we look at the clock.
cdef uint32_t STEPS_WITH_GIL = 4, STEPS_PER_CLOCK_READ = 32

# The progress thread is *parked* while it wants the turn and a caller has it.
cdef enum:
    NOT_PARKED
    # It tries again after each back-off.
    PARKED
    # One call has kept the turn through a back-off, as an idle daemon's does. To save wake-ups, the thread sleeps until
    # the turn ends, and then takes it with no back-off.
    PARKED_LONG


cdef class Progress(Submitter):
    """Runs requests to their end. A subclass carries them out, by overriding the methods that come first here."""

    def __cinit__(self):
        init_list(&self.pending)
        init_list(&self._submitted)
        init_list(&self._waiting_threads)

    def __init__(self, LinkGroup group not None):
        self.group = group

    cdef void start(self, Request* request) noexcept nogil:
        """Starts one request."""

    cdef bint advance(self) noexcept nogil:
        """Does what can be done without waiting, and returns whether it made progress."""

    cdef bint apply_updates(self) noexcept nogil:
        """Acts on what other threads have changed, such as new links. Returns whether anything had."""

    cdef bint has_frames_to_send(self) noexcept nogil:
        """Returns whether frames are still waiting for room on a link."""

    cdef void arm(self, bint is_alone) noexcept nogil:
        """Prepares the group to sleep on the lane's links. Unless `is_alone`, it watches another link already."""

    cdef int64_t check_deadlines(self, int64_t clock_ns) noexcept nogil:
        """Acts on requests that have timed out, and returns the time at which to check again."""
        return clock_ns + FOR_EVER_NS

    cdef void start_leaving(self) noexcept nogil:
        """Called once, after `leave`."""

    cdef void forget_requests(self) noexcept nogil:
        """Drops every reference to the pending requests, which are all about to fail."""

    # For subclasses and requesters, while they hold the turn.

    cdef void add_pending(self, Request* request) noexcept nogil:
        self.recent_ns = now_ns()
        request.started_ns, request.paused_ns = self.recent_ns, 0
        self.pending_count += 1
        self.standing_count += is_standing(request)
        lock(&self.pending_lock)
        append(&self.pending, &request.by_age, request)
        unlock(&self.pending_lock)

    cdef void end(self, Request* request, Outcome outcome) noexcept nogil:
        """Gives a request its outcome and tells its requester. It must have been withdrawn from the matcher."""
        remove(&request.by_stage)
        if request.by_age.next:
            self.pending_count -= 1
            self.standing_count -= is_standing(request)
            lock(&self.pending_lock)
            remove(&request.by_age)
            unlock(&self.pending_lock)
        request.outcome = outcome
        (<Requester>request.requester).ended(request)
        self._wake_waiting_callers()

    cdef void keep_error(self, error) noexcept:
        """Saves an exception that arose while holding the turn. Nothing more moves until the lane fails."""
        self._error, self._has_error, self._is_stopped = error, True, True

    cdef bint is_over(self) noexcept nogil:
        """Returns whether the lane has failed, or this rank has left."""
        return load(&self._has_failed) or load(&self._has_left)

    # For any thread.

    @property
    def is_in_use(self):
        return load(&self._turn) != 0

    @property
    def is_in_interrupted_call(self):
        """Whether this thread is in a signal handler, with a blocking send or receive beneath it."""
        return is_main_thread() and load(&self._main_thread_depth) != 0

    @property
    def unfinished_count(self):
        """How many requests somebody is waiting for."""
        return max(<Py_ssize_t>(self.pending_count - self.standing_count), 0)

    def unfinished(self, Py_ssize_t count):
        """Returns up to `count` of those, oldest first, as (transfer, start, whether it has yet to be matched)."""
        cdef Request* copies = <Request*>PyMem_Calloc(count, sizeof(Request))
        cdef Py_ssize_t found = 0
        if not copies:
            raise MemoryError
        names = [None] * count
        lock(&self.pending_lock)
        cdef Node* node = self.pending.next
        while node.item and found < count:
            if not is_standing(<Request*>node.item):
                copies[found] = (<Request*>node.item)[0]
                if copies[found].dtype_name:  # The request may end, and free its name, once the lock is released.
                    names[found] = <object>copies[found].dtype_name
                found += 1
            node = node.next
        unlock(&self.pending_lock)
        try:
            return [
                (describe(&copies[index]), copies[index].started_ns, copies[index].by_key.queue != NULL)
                for index in range(found)
            ]
        finally:
            PyMem_Free(copies)

    def blocked_threads(self):
        """Returns the ids of the threads that are in a blocking call. The progress thread may be among them."""
        idents = [self._turn_owner]
        if load(&self._main_thread_depth):  # It leaves the turn now and then, to run signal handlers.
            idents.append(threading.main_thread().ident)
        lock(&self.pending_lock)
        cdef Node* node = self._waiting_threads.next
        try:
            while node.item:
                idents.append(<size_t>node.item)
                node = node.next
        finally:
            unlock(&self.pending_lock)
        return idents

    def leave(self):
        """Starts an orderly shutdown: pending transfers finish, and the caller starts no more."""
        store(&self._must_leave, True)
        self._wake_progress_thread()

    def hurry(self):
        """Wakes the progress thread, so that it looks at the links now."""
        self._wake_progress_thread()

    def stop_requests(self):
        """Makes every pending request fail, and every later one."""
        exchange(&self._has_failed, True)
        self._wake_progress_thread()

    cdef void submit(self, Request* request) noexcept nogil:
        self._queue(request)
        if load(&self._has_failed):  # The thread may have ended.
            self._start_submitted()
        elif self._turn_owner != PyThread_get_thread_ident():
            self._wake_progress_thread()

    cdef void start_here(self, Request* request, bint may_linger) noexcept nogil:
        """As `submit`, but this thread takes the first step if the turn is free. It never waits.

        With `may_linger`, a request that is the only work left does not wake the progress thread. It goes on when its
        caller blocks on it, or when the thread's back-off ends.
        """
        store(&self._calls, load(&self._calls) + 1)
        if self.is_over() or not self._try_turn():
            self.submit(request)
            return
        self._queue(request)
        self._step()
        may_linger &= self.pending_count == self.standing_count + 1 and not self._is_stopped
        self._hand_over(may_linger and not self.has_frames_to_send())

    cdef bint call(self, Requester requester, Request* requests, size_t count, Gil* gil) noexcept nogil:
        """Starts the requests, and blocks until the requester is done. If it returns False, call `take_error`."""
        cdef Wait wait = Wait(0, 0, False, False)
        cdef int64_t until_ns = 0
        cdef size_t index
        cdef bint is_ok = True, has_turn = self._try_turn(), is_main = is_main_thread()
        store(&self._calls, load(&self._calls) + 1)  # Two callers that count as one do no harm.
        if is_main:
            store(&self._main_thread_depth, load(&self._main_thread_depth) + 1)
        if has_turn and not self.is_over() and not self._is_stopped:
            self.apply_updates()
            self._start_submitted()
        for index in range(count):
            if has_turn and not self.is_over() and not self._is_stopped:
                self.start(&requests[index])
            else:
                self._queue(&requests[index])
        while True:
            if has_turn:
                is_ok = self._drive(requester, &wait, gil, &until_ns)
                if not is_ok or requester.is_done():
                    self._hand_over(False)
                    break
                self._end_turn()
            else:
                drop_gil(gil)
                self._await_turn(requester, &until_ns)
                if requester.is_done():
                    break
            if until_ns and now_ns() >= until_ns:  # Handlers run outside the turn, so they may send and receive.
                until_ns, is_ok = 0, self._run_signal_handlers()
                if not is_ok:
                    break
            has_turn = self._try_turn()
        if is_main:
            store(&self._main_thread_depth, load(&self._main_thread_depth) - 1)
        return is_ok

    cdef take_error(self):
        error, self._error = self._error, None
        return error

    def run_thread(self):
        """Runs the progress thread's loop until the lane is over. It raises what `keep_error` saved."""
        cdef Wait wait
        cdef Gil gil = Gil(False, NULL)
        cdef uint32_t wakes = load(&self._wake_count) - 1, calls = load(&self._calls)
        cdef int64_t until_ns = 0
        cdef bint has_no_new_call, is_wanted, is_ok = True, is_over = False
        with nogil:
            while is_ok and not is_over:
                if load(&self._wake_count) == wakes:
                    futex_wait(&self._wake_count, wakes, self._back_off_ns())
                has_no_new_call = load(&self._calls) == calls
                is_wanted = load(&self._wake_count) != wakes or has_no_new_call or self.is_over()
                wakes, calls = load(&self._wake_count), load(&self._calls)
                # If a caller has the turn, it does all the work, and wakes us for what it leaves unfinished.
                # The main thread ends its turn often, to run signal handlers, so parking long would save nothing.
                if has_no_new_call and load(&self._parking) and not load(&self._main_thread_depth):
                    exchange(&self._parking, PARKED_LONG)
                else:
                    exchange(&self._parking, PARKED if is_wanted else NOT_PARKED)
                if is_wanted and not load(&self._waiting_callers) and self._try_turn():
                    store(&self._parking, NOT_PARKED)
                    wait, until_ns = Wait(0, 0, False, False), 0
                    is_ok, is_over = self._drive(None, &wait, &gil, &until_ns), self.is_over()
                    if is_over:
                        self._step()
                    self._end_turn()
        if not is_ok:
            raise self.take_error()

    def step_once(self):
        """Ends every request that is left. Call it once the lane has failed."""
        with nogil:
            lock(&self._turn)
            self._step()
            self._end_turn()

    cdef int64_t _back_off_ns(self) noexcept nogil:
        cdef uint32_t parking = load(&self._parking)
        if parking == PARKED_LONG:
            return FOR_EVER_NS
        return BACK_OFF_AS_TARGET_NS if parking == NOT_PARKED and self.standing_count else BACK_OFF_NS

    cdef bint _try_turn(self) noexcept nogil:
        if not try_lock(&self._turn):
            return False
        self._turn_owner = PyThread_get_thread_ident()
        return True

    cdef void _end_turn(self) noexcept nogil:
        self._turn_owner = 0
        unlock(&self._turn)
        if load(&self._parking) == PARKED_LONG:
            store(&self._parking, NOT_PARKED)
            self._wake_progress_thread()
        if load(&self._waiting_callers):
            add(&self._caller_wake_count, 1)
            futex_wake(&self._caller_wake_count)

    cdef void _hand_over(self, bint may_linger) noexcept nogil:
        """Ends a caller's turn, and wakes the progress thread if there is work left for it."""
        cdef bint is_busy = self._is_busy() and not may_linger, is_target = self.standing_count != 0
        self._end_turn()
        # Whoever brought the thread work while we had the turn has left it parked.
        if is_busy or (load(&self._parking) and (is_target or load(&self._must_leave) or self.is_over())):
            store(&self._parking, NOT_PARKED)
            self._wake_progress_thread()
        elif load(&self._submitted_count):
            self._wake_progress_thread()

    cdef void _wake_progress_thread(self) noexcept nogil:
        add(&self._wake_count, 1)
        futex_wake(&self._wake_count)
        self.group.interrupt()

    cdef void _wake_waiting_callers(self) noexcept nogil:
        fence()
        if load(&self._waiting_callers):
            add(&self._caller_wake_count, 1)
            futex_wake(&self._caller_wake_count)

    cdef void _await_turn(self, Requester requester, int64_t* until_ns) noexcept nogil:
        """Sleeps until the turn is free, some request has ended, or it is time for signal handlers."""
        cdef uint32_t wakes = load(&self._caller_wake_count)
        cdef Node listed
        add(&self._waiting_callers, 1)
        self.group.interrupt()
        until_ns[0] = until_ns[0] or now_ns() + sleep_limit_ns(FOR_EVER_NS)
        if load(&self._turn) and not requester.is_done():
            lock(&self.pending_lock)
            append(&self._waiting_threads, &listed, <void*>PyThread_get_thread_ident())
            unlock(&self.pending_lock)
            futex_wait(&self._caller_wake_count, wakes, until_ns[0] - now_ns())
            lock(&self.pending_lock)
            remove(&listed)
            unlock(&self.pending_lock)
        add(&self._waiting_callers, -1)
        if requester.is_done():  # The thread may have given up the turn for us.
            self._wake_progress_thread()

    cdef void _queue(self, Request* request) noexcept nogil:
        lock(&self._submitted_lock)
        append(&self._submitted, &request.by_stage, request)
        add(&self._submitted_count, 1)
        unlock(&self._submitted_lock)

    cdef bint _start_submitted(self) noexcept nogil:
        """Starts the queued requests. The caller must hold the turn, unless the lane has failed."""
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
        """Makes one pass over the lane's work without waiting, and returns whether it made progress."""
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
        has_progressed = self.apply_updates()
        has_progressed |= self._start_submitted()
        if load(&self._must_leave) and not self.is_leaving:
            self.is_leaving = has_progressed = True
            self.start_leaving()
        has_progressed |= self.advance()
        if self.is_leaving and not has_progressed and not self._is_busy():
            store(&self._has_left, True)
            self._wake_progress_thread()
        return has_progressed

    cdef bint _thread_may_rest(self) noexcept nogil:
        return load(&self._waiting_callers) or self.is_over()

    cdef bint _drive(self, Requester requester, Wait* wait, Gil* gil, int64_t* until_ns) noexcept nogil:
        """Advances the lane until the requester is done, or until it is time for signal handlers.

        The progress thread passes no requester. It returns False if there is an error for `take_error`.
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
                if wait.is_past_pausing:
                    self.recent_ns = 0
                continue
            self.recent_ns = clock_ns = now_ns()
            until_ns[0] = until_ns[0] or clock_ns + sleep_limit_ns(FOR_EVER_NS)
            if clock_ns >= until_ns[0]:
                break
            due_ns = until_ns[0] if self.is_over() or self._is_stopped else self.check_deadlines(clock_ns)
            if not has_progressed and not (self._thread_may_rest() if requester is None else requester.is_done()):
                self.group.sleep(min(due_ns, until_ns[0]) - clock_ns)
                self.recent_ns = 0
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
