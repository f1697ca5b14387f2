"""Reports calls that have waited long, so that the control plane can find out for whom.

The control loop looks at the lanes now and then. The waiting thread cannot do it, since it would need the GIL, and its
call would stand still for as long as another thread held that.
"""

import dataclasses
import time
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from hcomm_service.engine.context import FIRST_STALL_REPORT_S, Context, Trouble


class Wait(NamedTuple):
    """The call that has been running longest on a lane."""

    start_ns: int  # Monotonic. It also tells one call from the next.
    stall: Trouble | None  # None while the call is at work.


class Watched(Protocol):
    """A lane that can be checked for stalls."""

    def longest_wait(self) -> Wait | None: ...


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
            waited_s, report_s = (time.monotonic_ns() - start_ns) / 1e9, earlier.get(start_ns, FIRST_STALL_REPORT_S)
            if waited_s >= report_s and stall:
                self._context.report(dataclasses.replace(stall, waited_s=waited_s))
                report_s = self._context.next_stall_report_s(waited_s)
            self._report_s[start_ns] = report_s
            if waited_s < report_s:
                pause_s = min(pause_s, report_s - waited_s)
        return pause_s
