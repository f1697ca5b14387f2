"""Reports calls that have waited long, so that the control plane can find out for whom.

The control loop looks at the lanes now and then. The waiting thread cannot do it, since it would need the GIL, and its
call would stand still for as long as another thread held that.
"""

import dataclasses
import time
import weakref
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from hcomm_proto import clock
from hcomm_proto.locks import process_lock
from hcomm_service.engine.context import FIRST_STALL_REPORT_S, Context, Trouble


class Wait(NamedTuple):
    """The call that has been running longest on a lane."""

    start_ns: int  # Monotonic. It also tells one call from the next.
    stall: Trouble | None  # None while the call is at work.


class Watched(Protocol):
    """A lane that can be checked for stalls."""

    def longest_wait(self) -> Wait | None: ...


# Every lane of this process, with its communicator's context.
_lanes: weakref.WeakKeyDictionary[Watched, weakref.ref[Context]] = weakref.WeakKeyDictionary()
_lanes_lock = process_lock()


def waited_since_s(start_ns: int) -> float:
    """The time since a monotonic `start_ns`, without the time that this process was paused."""
    now_ns = time.monotonic_ns()  # First, so that a pause between the two readings cannot count as waiting.
    return max((now_ns - start_ns) / 1e9 - clock.paused_since_s(start_ns / 1e9), 0)


def list_lane(lane: Watched, context: Context) -> None:
    """Makes a new lane known to `waits_in_another_communicator`."""
    with _lanes_lock:
        _lanes[lane] = weakref.ref(context)


def waits_in_another_communicator(context: Context) -> bool:
    """Whether the program of this rank has an unfinished call as another of this daemon's ranks."""
    with _lanes_lock:
        lanes = [(lane, listed()) for lane, listed in _lanes.items()]
    return any(
        other and other is not context and _process(other) == _process(context) and lane.longest_wait()
        for lane, other in lanes
    )


def _process(context: Context) -> tuple[str, int]:
    identity = context.identify_rank(context.geometry.rank)
    return identity.host_name, identity.pid


class StallWatch:
    """Reports a call once it has waited for `FIRST_STALL_REPORT_S`, and again from time to time while it waits."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # For each call that has been reported, by its start: after how many seconds to report it again.
        self._report_s: dict[int, float] = {}

    def check(self, lanes: Iterable[Watched]) -> float:
        """Reports the stalls that are due, and returns the seconds until the next check.

        No call that starts meanwhile is due before then.
        """
        earlier, self._report_s, pause_s = self._report_s, {}, FIRST_STALL_REPORT_S
        for start_ns, stall in filter(None, (lane.longest_wait() for lane in lanes)):
            waited_s, report_s = waited_since_s(start_ns), earlier.get(start_ns, FIRST_STALL_REPORT_S)
            if waited_s >= report_s and stall:
                self._context.report(dataclasses.replace(stall, waited_s=waited_s))
                report_s = self._context.next_stall_report_s(waited_s)
            self._report_s[start_ns] = report_s
            if waited_s < report_s:
                pause_s = min(pause_s, report_s - waited_s)
        return pause_s
