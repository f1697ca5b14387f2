"""The compiled half of `CallQueue`: the lock on a stream's lane, called the *turn*, and the worker for queued calls.

The worker runs prepared calls back to back, and never needs the GIL for them. Completing their futures does need it, so
that is left to a second thread, the *notifier*. Any other job is Python code, which the worker runs and completes
itself.
"""

from libc.stdint cimport SIZE_MAX, uint32_t

from hcomm_proto.collective.lane cimport checked_parts, timeout_to_ns
from hcomm_proto.ipc.sync cimport FOR_EVER_NS, Gil, add, futex_wait, futex_wake, load, lock, store, try_lock, unlock
from hcomm_proto.ipc.system cimport PyThread_get_thread_ident

from collections import deque


cdef class Entry:
    """A queued job. If it is one call on contiguous arrays, `prepare` lets it run without the GIL."""

    def __init__(self, job, future):
        self.job, self.future = job, future

    def prepare(self, CompiledLane lane not None, call, list parts, timeout_s, result):
        prepared = lane.prepare(call)
        if prepared is not None:
            self._parts, self._timeout_ns = checked_parts(prepared, parts, 0, SIZE_MAX), timeout_to_ns(timeout_s)
            self._prepared, self.result = prepared, result

    def outcome(self):
        if self.error is not None:
            raise self.error
        return self.result


cdef class Holds:
    """The part of a stream's `Waits` that every call looks at."""

    def __init__(self):
        # For each queued wait, what will post the transfers that are held behind it.
        self.holding = deque()
        # Everything fails with it until `synchronize`: it would work on data that is not there.
        self.failure = None


cdef class Runner:
    """Runs one stream's calls in order: on the caller's thread if the stream is idle, and otherwise on the worker."""

    def __init__(self, CompiledLane lane not None, Holds waits not None):
        self.closed, self._lane, self.waits = "", lane, waits
        self._queued, self._outstanding, self.shortcuts = set(), deque(), {}

    @property
    def is_in_use(self):
        return load(&self._turn) != 0

    @property
    def is_in_use_here(self):
        """Whether this very thread holds the turn, as when a signal handler has interrupted its call."""
        return self._turn_owner == PyThread_get_thread_ident()

    def run_if_idle(self, job):
        """Runs the job on this thread if nothing is ahead of it. Returns whether it ran, and its result."""
        if not self.try_turn():
            return False, None
        try:
            return True, job(self._lane)
        finally:
            self.end_turn()

    def run_in_turn(self, job):
        with nogil:
            self._take_turn()
        try:
            return job(self._lane)
        finally:
            self.end_turn()

    def forget_shortcuts(self):
        self.shortcuts = {}

    def push(self, Entry entry not None):
        self._queued.add(entry.future)
        self._outstanding.append(entry)
        lock(&self._list_lock)
        if self._first:
            (<Entry>self._last)._next = <PyObject*>entry
        else:
            self._first = <PyObject*>entry
        self._last = <PyObject*>entry
        unlock(&self._list_lock)
        _wake(&self._worker_wake_count)

    def stop_worker(self):
        """Tells the worker to stop once it has run what is queued."""
        store(&self._is_stopping, True)
        _wake(&self._worker_wake_count)

    def run_prepared_entries(self):
        """Runs queued entries on the worker, until it comes to one that Python must run.

        It returns that entry, or None when it is time to stop.
        """
        cdef PyObject* entry = NULL
        cdef bint is_held_back = self.waits.failure is not None  # Only the worker's own jobs set that.
        with nogil:
            while True:
                entry = self._next_entry()
                if not entry or is_held_back or (<Entry>entry)._prepared is None:
                    break
                self._take_turn()
                is_held_back = not self._execute(<Entry>entry, self._lane)
                self.end_turn()
                if is_held_back:
                    break
                store(&(<Entry>entry)._is_finished, True)  # From here on, the notifier may free it.
                _wake(&self._notifier_wake_count)
        return <Entry>entry if entry else None

    def finish(self, Entry entry not None):
        """Marks an entry that Python has run as finished."""
        store(&entry._is_finished, True)

    def pop_finished(self):
        """Removes and returns the oldest entry if it has finished, and otherwise returns None."""
        if self._outstanding and load(&(<Entry>self._outstanding[0])._is_finished):
            return self._outstanding.popleft()
        return None

    def await_finished(self, uint32_t seen):
        """Puts the notifier to sleep until it is woken, and returns the number to pass as `seen` next time.

        It returns at once if there has been a wake-up since `seen` was returned.
        """
        with nogil:
            if load(&self._notifier_wake_count) == seen:
                futex_wait(&self._notifier_wake_count, seen, FOR_EVER_NS)
        return load(&self._notifier_wake_count)

    def wake_notifier(self):
        _wake(&self._notifier_wake_count)

    cdef TransferLane open_mailbox(self):
        """Returns the mailbox if a transfer may go straight to it, and otherwise None.

        It may if the mailbox is compiled, the stream is open, and no event holds the stream's transfers back.
        """
        if not isinstance(self._mailbox, TransferLane) or self.closed:
            return None
        if self.waits.holding or self.waits.failure is not None:
            return None
        return <TransferLane>self._mailbox

    cdef bint try_turn(self) except -1:
        """Takes the turn if the stream is open and nothing is ahead."""
        if self.closed or self._queued or self.waits.failure is not None or not try_lock(&self._turn):
            return False
        self._turn_owner = PyThread_get_thread_ident()
        return True

    cdef void end_turn(self) noexcept nogil:
        self._turn_owner = 0
        unlock(&self._turn)

    cpdef interrupted(self, error):
        """Aborts the communicator after Ctrl-C or the like. `CallQueue` implements it."""

    cdef void _take_turn(self) noexcept nogil:
        lock(&self._turn)
        self._turn_owner = PyThread_get_thread_ident()

    cdef PyObject* _next_entry(self) noexcept nogil:
        cdef PyObject* entry
        cdef uint32_t seen
        cdef bint is_stopping
        while True:
            seen, is_stopping = load(&self._worker_wake_count), load(&self._is_stopping)
            lock(&self._list_lock)
            entry = self._first
            if entry:
                self._first = (<Entry>entry)._next
            unlock(&self._list_lock)
            if entry or is_stopping:
                return entry
            futex_wait(&self._worker_wake_count, seen, FOR_EVER_NS)

    cdef bint _execute(self, Entry entry, CompiledLane lane) noexcept nogil:
        """Runs an entry's call. Returns False, without running it, if it was prepared for an earlier epoch."""
        cdef Gil gil = Gil(False, NULL)
        if entry._prepared.lane is not lane:
            return False
        if not lane.execute(entry._prepared, entry._parts.addresses, entry._timeout_ns, &gil):
            self._keep_error(entry, lane)
        return True

    cdef void _keep_error(self, Entry entry, CompiledLane lane) noexcept with gil:
        try:
            lane.raise_error()
        except BaseException as error:
            entry.error = error


cdef void _wake(Word* wakes) noexcept nogil:
    add(wakes, 1)
    futex_wake(wakes)
