"""Virtual time, and an event loop for each simulated process, which can be stopped while the others run.

asyncio's own tasks and futures run on these loops. Only what they need is here, since a seed's cost is mostly in it.
"""

import asyncio
import collections
import heapq
import itertools
from functools import partial

from hcomm_proto import clock

# A timer fires this late, so that rounding never lets a task wake before its deadline.
_LATE_S = 1e-7
_STEPS_AT_ONE_MOMENT_MAX = 1_000_000


class _Call(list):
    """A callback and its arguments, or nothing once it is cancelled."""

    __slots__ = ()
    cancel = list.clear


class _Timer(_Call):
    __slots__ = ("when_s",)

    def when(self):
        return self.when_s


class Scheduler:
    """Runs events in the order of their times, and jumps ahead where a real loop would sleep."""

    def __init__(self):
        self.now_s = 0.0
        self.loops = []
        self.runnable = collections.deque()
        self._events = []
        self._order = itertools.count()

    def after(self, delay_s, callback, *args):
        """Calls `callback` outside any process. The result has `cancel`."""
        call = _Call((callback, args))
        heapq.heappush(self._events, (self.now_s + delay_s, next(self._order), call))
        return call

    def run(self, duration_s, until=bool):
        """Runs for `duration_s`, or until `until()` holds. Returns whether it does."""
        end_s, events, runnable = self.now_s + duration_s, self._events, self.runnable
        try:
            while True:
                while runnable:
                    runnable.popleft().run_ready()
                if until():
                    return True
                if not events or events[0][0] > end_s:
                    self.now_s = end_s
                    return False
                self.now_s, _, call = heapq.heappop(events)
                if call:
                    call[0](*call[1])
        finally:
            asyncio._set_running_loop(None)

    def close(self):
        """Ends every task, and returns the errors that nobody had collected."""
        errors = [task.exception() for loop in self.loops for task in loop.tasks if task._log_traceback]
        try:
            for loop in self.loops:
                loop.close()
        finally:
            asyncio._set_running_loop(None)
        return errors


class Loop(asyncio.AbstractEventLoop):
    """One process's control loop. As with `ControlLoop`, its clock leaves out all but brief stops."""

    get_debug = bool

    def __init__(self, scheduler):
        self.tasks = []
        self.create_future = partial(asyncio.Future, loop=self)
        self._scheduler = scheduler
        self._ready = collections.deque()
        self._overdue = []
        self._stopped_at_s = None
        self.paused_s = 0.0
        scheduler.loops.append(self)

    def time(self):
        return self._scheduler.now_s - self.paused_s

    def create_task(self, coroutine, **options):
        self.tasks.append(task := asyncio.Task(coroutine, loop=self))
        return task

    def call_soon(self, callback, *args, context=None):
        if not self._ready:
            self._scheduler.runnable.append(self)
        self._ready.append(call := _Call((callback, args)))
        return call

    def call_later(self, delay_s, callback, *args, context=None):
        return self.call_at(self.time() + delay_s, callback, *args)

    def call_at(self, when_s, callback, *args, context=None):
        timer = _Timer((callback, args))
        timer.when_s = when_s
        self._set(timer)
        return timer

    def call_exception_handler(self, context):
        """Only a future that is being freed calls this, which is too late. `Scheduler.close` finds the errors."""

    def stop(self):
        if self._stopped_at_s is None:
            self._stopped_at_s = self._scheduler.now_s

    def resume(self):
        gap_s, self._stopped_at_s = self._scheduler.now_s - self._stopped_at_s, None
        if gap_s > clock._GAP_S_MAX:
            self.paused_s += gap_s
        self._scheduler.runnable.append(self)
        while self._overdue:
            self._set(self._overdue.pop(0))

    def run_ready(self):
        if self._stopped_at_s is not None:
            return
        asyncio._set_running_loop(self)
        ready = self._ready
        for _ in range(_STEPS_AT_ONE_MOMENT_MAX):
            if not ready:
                return
            if call := ready[0]:
                call[0](*call[1])
            ready.popleft()
        raise AssertionError("a task spins without waiting")

    def close(self):
        self._stopped_at_s = None
        while running := [task for task in self.tasks if not task.done()]:
            for task in running:
                task.cancel()
            self.run_ready()

    def _set(self, timer):
        self._scheduler.after(max(timer.when_s - self.time(), 0) + _LATE_S, self._fire, timer)

    def _fire(self, timer):
        if not timer:
            return
        if self._stopped_at_s is not None:
            self._overdue.append(timer)
        elif timer.when_s > self.time():
            self._set(timer)
        else:
            if not self._ready:
                self._scheduler.runnable.append(self)
            self._ready.append(timer)
