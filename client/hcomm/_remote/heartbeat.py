"""Finds out that a separate daemon is frozen or cut off.

gRPC's own pings cannot do that. Their timer goes on while this process is paused, so it would end every call as a
paused job wakes, before the daemon could answer.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

import grpc

from hcomm_proto import clock

_INTERVAL_S_MAX = 1.0


class Heartbeat:
    """Asks the daemon one question after another, and times each answer in running time."""

    def __init__(self, ask: Callable[[], Any], silence_s_max: float) -> None:
        """`ask` starts a gRPC call, and returns its future. `silence_s_max` may be changed later."""
        self.silence_s_max = silence_s_max
        # When the last question that got an answer was asked, on the monotonic clock.
        self.heard_at_s = time.monotonic()
        self._ask = ask
        self._stopped = threading.Event()

    def wait_for_silence(self) -> bool:
        """Returns True once a question has gone unanswered for `silence_s_max`, or False after `stop`."""
        question, asked_s, asked_at_s = None, clock.running_s(), self.heard_at_s
        while not self._stopped.wait(clock.TICK_S):
            waited_s = clock.running_s() - asked_s
            if question is not None and not question.done():
                if waited_s >= self.silence_s_max:
                    return True
            elif waited_s >= min(self.silence_s_max / 4, _INTERVAL_S_MAX):
                # A question that fails is no silence: the connection has broken, and its other calls fail too.
                if question is not None and question.code() is grpc.StatusCode.OK:
                    self.heard_at_s = asked_at_s
                question, asked_s, asked_at_s = self._ask(), clock.running_s(), time.monotonic()
        return False

    def stop(self) -> None:
        self._stopped.set()
