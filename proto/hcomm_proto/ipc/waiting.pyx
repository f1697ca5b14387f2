"""What a thread does between attempts, before it goes to sleep.

Falling asleep and being woken costs as much as many small calls, so a wait has up to three stages:

1. *Pausing* keeps the core, and notices a peer on another core soonest. Where the job's processes outnumber the
   cores, it would keep one of them from running. So it is then brief, and only takes the place of yielding.
2. *Yielding* lets another of them run, for less than a sleep costs. But it gives a whole time slice to any busy process
   outside the job. So after a slow yield there is no yielding for a while, and for longer each time that it recurs.
3. *Sleeping* is the caller's part, once `spin` returns False.

Under a CPU quota, spinning spends the time that the job needs, so both of the first stages are brief.
"""

from hcomm_proto.ipc.sync cimport drop_gil, now_ns, pause
from hcomm_proto.ipc.system cimport PyThread_get_thread_ident, sched_yield

import threading

cdef int64_t PAUSE_NS = 50_000
cdef int64_t CROWDED_PAUSE_NS = 5_000
cdef int64_t YIELD_NS = 1_000_000
cdef int64_t YIELD_NS_MAX = 20_000_000
cdef int64_t OVER_QUOTA_NS = 5_000
# Longer than a rank works between two waits, and shorter than a time slice.
cdef int64_t SLOW_YIELD_NS = 700_000
# The most that the time without yields can be, as a multiple of the time that the slow yield took.
cdef int64_t PENALTY_MAX = 256
# A slow yield has recurred if it comes within this multiple of its own length after yielding was resumed.
cdef int64_t RECURRENCE_MAX = 8
# Reading the clock takes as long as an attempt does.
cdef uint32_t ATTEMPTS_PER_CLOCK_READ = 16
# Other Python threads can do without the GIL for this long.
cdef int64_t GIL_HELD_NS_MAX = 3_000
# Python runs signal handlers only on the main thread, and only when that asks for them.
cdef int64_t SIGNAL_CHECK_NS = 20_000_000

cdef unsigned long main_thread = threading.main_thread().ident


cdef class Spinner:
    """Decides whether a waiting thread pauses, yields or sleeps. Only one thread at a time may use it."""

    def __init__(self, share):
        """`share` is this process's `CpuShare`."""
        cdef double crowding = max(share.processes_per_core, 1)
        self._pause_ns, self._is_crowded = PAUSE_NS if crowding == 1 else CROWDED_PAUSE_NS, crowding > 1
        # A process that yields gets its core back only after all the others, and a call takes many such turns.
        self._yield_ns = min(<int64_t>(YIELD_NS * max(crowding / 2, 1) ** 2), YIELD_NS_MAX)
        self._slow_yield_ns = <int64_t>(SLOW_YIELD_NS * max(crowding / 4, 1))
        if share.is_over_quota:
            self._pause_ns, self._yield_ns = min(self._pause_ns, OVER_QUOTA_NS), OVER_QUOTA_NS

    cdef bint spin(self, Wait* wait, bint shares_core, Gil* gil) noexcept nogil:
        """Lets a moment pass after a failed attempt. False when it is time to sleep instead.

        `shares_core` says that the awaited process last ran on this very core.
        """
        cdef int64_t clock_ns
        wait.attempts += 1
        if wait.attempts == 1 and self._is_crowded:
            wait.is_past_pausing = now_ns() >= self._yield_again_ns
        if not wait.is_past_pausing and not shares_core:
            if wait.attempts % ATTEMPTS_PER_CLOCK_READ == 0:
                clock_ns = now_ns()
                wait.started_ns = wait.started_ns or clock_ns
                wait.is_past_pausing = clock_ns - wait.started_ns >= self._pause_ns
                if clock_ns - wait.started_ns >= GIL_HELD_NS_MAX:
                    drop_gil(gil)
            pause()
            return True
        drop_gil(gil)
        if not wait.is_past_yielding:
            clock_ns = now_ns()
            wait.started_ns = wait.started_ns or clock_ns
            wait.is_past_yielding = clock_ns - wait.started_ns >= self._yield_ns or clock_ns < self._yield_again_ns
            if not wait.is_past_yielding:
                self._yield(clock_ns)
        wait.is_past_pausing = True
        return not wait.is_past_yielding

    cdef void _yield(self, int64_t before_ns) noexcept nogil:
        sched_yield()
        cdef int64_t after_ns = now_ns(), lost_ns = after_ns - before_ns
        if lost_ns < self._slow_yield_ns:
            return
        # One slow yield may have been to a rank that was at its own work. A busy process takes the next one too.
        lost_ns = min(lost_ns, 4 * self._slow_yield_ns)
        if before_ns - self._yield_again_ns < RECURRENCE_MAX * lost_ns:
            self._penalty = min(4 * self._penalty or 1, PENALTY_MAX)
        else:
            self._penalty = 0
        self._yield_again_ns = after_ns + self._penalty * lost_ns


cdef bint is_main_thread() noexcept nogil:
    return PyThread_get_thread_ident() == main_thread


cdef int64_t sleep_limit_ns(int64_t limit_ns) noexcept nogil:
    """How long this thread may go without returning to Python."""
    return min(limit_ns, SIGNAL_CHECK_NS) if is_main_thread() else limit_ns
