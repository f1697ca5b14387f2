"""Running time: a clock that stands still while this process does not run.

The system's monotonic clock goes on through `docker pause` or SIGSTOP. A deadline on that clock would expire as the
process wakes, although the ranks that it waits for were paused too. Linux does not tell a process that it was stopped,
so a pause is found as a long gap between two readings. That works only while some thread reads the clock at least every
`TICK_S`, as a daemon's control loop does. Time in which another thread kept the GIL is also a pause.
"""

import collections
import time
from collections.abc import Callable

from hcomm_proto.locks import process_lock

TICK_S = 0.2
_GAP_S_MAX = 0.5
_PAUSES_KEPT = 1024

_lock = process_lock()  # A signal handler may read the clock while the interrupted code is doing so.
_read_at_s = time.monotonic()
_paused_s = 0.0
# The start and the end of each of the latest pauses, on the monotonic clock.
_pauses: collections.deque[tuple[float, float]] = collections.deque(maxlen=_PAUSES_KEPT)


def running_s() -> float:
    """Like `time.monotonic`, but without the pauses."""
    global _read_at_s, _paused_s
    with _lock:
        earlier_s, _read_at_s = _read_at_s, time.monotonic()
        if _read_at_s - earlier_s > _GAP_S_MAX:
            _pauses.append((earlier_s, _read_at_s))
            _paused_s += _read_at_s - earlier_s
        return _read_at_s - _paused_s


def wait_for(wait: Callable[[float], object], timeout_s: float) -> bool:
    """Calls `wait` with short timeouts until its result is true, or `timeout_s` of running time is over. Says which."""
    deadline_s = running_s() + timeout_s
    while not wait(max(min(left_s := deadline_s - running_s(), TICK_S), 0)):
        if left_s <= 0:
            return False
    return True


def paused_since_s(start_s: float) -> float:
    """For how long this process has been paused since `start_s`, which is a reading of `time.monotonic`."""
    with _lock:
        running_s()
        return sum(end_s - max(begin_s, start_s) for begin_s, end_s in _pauses.copy() if end_s > start_s)
