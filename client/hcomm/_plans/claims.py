"""Keeps plans that run at the same time from sharing a scratch or a helper stream.

The later plan is refused. Making it wait could deadlock, since ranks may start the two in different orders.
"""

import os
import threading
from dataclasses import dataclass

import numpy as np

from hcomm._streams.queue import CallQueue
from hcomm_proto.dtypes import Array

_lock = threading.Lock()
_held: set["Claim"] = set()  # For the whole process: plans of different communicators may be given one scratch.


@dataclass(eq=False, slots=True)
class Claim:
    """What one run of a plan needs for itself alone."""

    plan: object
    tag: str
    scratch: Array
    queue: CallQueue
    helpers: frozenset[CallQueue]

    def take(self) -> str:
        """Takes the claim and gives "", or else gives the reason why it cannot be taken."""
        with _lock:
            for other in _held:
                if clash := self._clash_with(other):
                    return f"plan {self.tag!r} {clash}; wait for that first"
            _held.add(self)
            return ""

    def drop(self) -> None:
        with _lock:
            _held.discard(self)

    def _clash_with(self, other: "Claim") -> str:
        if self.plan is other.plan:
            return "is running on another stream"
        if np.may_share_memory(self.scratch, other.scratch):
            return f"shares its scratch with plan {other.tag!r}, which is running"
        if self.helpers & {other.queue, *other.helpers} or self.queue in other.helpers:
            return f"shares a helper stream with plan {other.tag!r}, which is running"
        return ""


def _forget_parents_claims() -> None:
    global _lock
    _lock = threading.Lock()  # The thread that holds it may not exist in a forked child.
    _held.clear()


os.register_at_fork(after_in_child=_forget_parents_claims)
