"""One lane's links, and how its thread waits for them."""

import ctypes
import os
import select
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from typing import Literal, TypeVar

from hcomm_service.links.link import Link, LinkClosedError
from hcomm_service.links.shm import Outbox

T = TypeVar("T")

# Falling asleep and being woken costs as much as many small calls.
SPIN_S, _SPIN_S_MAX = 0.001, 0.02
# Bulk data over tcp is the kernel's work. With more ranks than cores, it spreads that better if those that wait sleep.
BULK_SPIN_S = 0.00005
FIRST_ATTEMPTS, BUSY_ATTEMPTS = 8, 20
# Announcing sleep has no memory fence, so a doorbell can be missed just then. We look again after this long.
FIRST_SLEEP_S = 0.002
_SLEEP_S_MAX = 3600.0

_yield_core = ctypes.CDLL(None).sched_yield  # Unlike os.sched_yield, it lets go of the GIL.


class LinkGroup:
    """The control loop adds links and closes the group. All else is for the thread that runs the lane."""

    def __init__(
        self,
        lane_id: int,
        size: int,
        frame_bytes_max: int,
        *,
        ranks_per_core: float,
        dial: Callable[["LinkGroup", int], None],
    ) -> None:
        """`dial` asks the control loop for a link to a peer."""
        crowded = ranks_per_core > 1
        self.lane_id = lane_id
        self.frame_bytes_max = frame_bytes_max
        self.links: dict[int, Link] = {}
        self.unreachable: dict[int, str] = {}
        self.backlog: set[Link] = set()
        self.spins = True
        self._size = size
        self._busy_attempts = range(0 if crowded else BUSY_ATTEMPTS)
        self.first_attempts = range(1 if crowded else FIRST_ATTEMPTS)
        # A rank that yields gets its core back only after all the others, and a call takes many such rounds.
        self._spin_s = min(SPIN_S * max(ranks_per_core / 2, 1) ** 2, _SPIN_S_MAX)
        self._bulk_spin_s = BULK_SPIN_S if crowded else SPIN_S
        self._dial = dial
        self._dialled: set[int] = set()
        self._wake_descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._wake_lock = threading.RLock()

    @cached_property
    def outbox(self) -> Outbox:
        return Outbox(self._size, self.frame_bytes_max)

    def add(self, link: Link) -> None:
        if link.kind == "grpc":
            self.spins = False  # It would take the GIL from the thread that moves the frames.
        self.links[link.peer] = link
        self.wake()

    def give_up(self, peer: int, reason: str) -> None:
        self.unreachable[peer] = reason
        self.wake()

    def link(self, peer: int) -> Link | None:
        """The link to `peer`, once there is one."""
        if link := self.links.get(peer):
            return link
        if peer in self.unreachable:
            raise LinkClosedError(peer, self.unreachable[peer])
        if peer not in self._dialled:
            self._dialled.add(peer)
            self._dial(self, peer)
        return None

    def wake(self) -> None:
        """From any thread."""
        with self._wake_lock:
            if self._wake_descriptor >= 0:
                os.eventfd_write(self._wake_descriptor, 1)

    def flush(self) -> bool:
        for link in tuple(self.backlog):
            link.flush()
        return not self.backlog

    def wait(
        self,
        attempt: Callable[[], T | Literal[False] | None],
        links: Collection[Link],
        check: Callable[[], float],
        *,
        reading: bool = True,
        spin: bool = True,
        bulk: bool = False,
    ) -> T:
        """Repeats `attempt` until it has a result. Before each sleep, `check` raises or says how long it may last."""
        if spin and self.spins:
            for _ in self._busy_attempts:
                if (result := attempt()) is not None and result is not False:
                    return result
            until_s = time.perf_counter() + (self._bulk_spin_s if bulk else self._spin_s)
            while time.perf_counter() < until_s:
                if self.backlog:
                    self.flush()
                _yield_core()
                if (result := attempt()) is not None and result is not False:
                    return result
        return self._sleep(attempt, links, check, reading)

    def _sleep(
        self,
        attempt: Callable[[], T | Literal[False] | None],
        links: Collection[Link],
        check: Callable[[], float],
        reading: bool,
    ) -> T:
        armed: set[Link] = set()
        try:
            while True:
                poller = select.poll()
                poller.register(self._wake_descriptor, select.POLLIN)
                watched = {}
                limit_s = _SLEEP_S_MAX
                for link in self.backlog.union(links):
                    if link not in armed:
                        armed.add(link)
                        limit_s = FIRST_SLEEP_S
                    descriptor, events = link.arm(reading=reading and link in links)
                    if events:
                        poller.register(descriptor, events)
                        watched[descriptor] = link
                self.flush()
                if (result := attempt()) is not None and result is not False:
                    return result
                if not self.backlog <= armed:
                    continue
                for descriptor, _ in poller.poll(max(min(limit_s, check()), 0) * 1000):
                    if descriptor in watched:
                        watched[descriptor].woken()
                    else:
                        with suppress(BlockingIOError):
                            os.eventfd_read(descriptor)
        finally:
            for link in armed:
                link.disarm()

    def poison(self) -> None:
        for link in tuple(self.links.values()):
            link.poison()

    def close(self) -> None:
        for link in self.links.values():
            link.close()
        self.links.clear()
        self.backlog.clear()
        self.__dict__.pop("outbox", None)
        with self._wake_lock:
            if self._wake_descriptor >= 0:
                os.close(self._wake_descriptor)
            self._wake_descriptor = -1
