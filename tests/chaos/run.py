"""One job's run: bursts of faults and volleys of harmless events, until it has had its share."""

import asyncio
import collections
import contextlib
import math
import os
import random
import re
import shutil
import signal
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from benchmarks import hosts
from chaos import ChaosError, faults, growth, harmless
from chaos.job import HOSTS, LASTING_SLOTS, TCP_DAEMON_SLOT, Job, Shape
from chaos.processes import end_with_parent

FAILURES = "failures"
_GROUPS = faults.GROUP, harmless.GROUP
_STRAY_ERROR = re.compile("Traceback|Exception ignored|never retrieved|never awaited|Task was destroyed")
# A wake-up that came late would turn a brief freeze into a fault.
_PRIORITY = -10


def cpu_key(group: str) -> str:
    return f"CPU-seconds: {group}"


class Goal(NamedTuple):
    """When to stop: after `counts` of each group of events, or else at `end_s`. With no counts, the groups are even."""

    counts: dict[str, int]
    end_s: float
    keeps_going: bool
    # Of harmless events.
    kinds: list[str]

    def next_group(self, done: collections.Counter[str]) -> str | None:
        shares = {group: done[group] / count for group, count in self.counts.items() if done[group] < count}
        if time.monotonic() >= self.end_s or (self.counts and not shares):
            return None
        return min(shares, key=shares.__getitem__) if shares else min(_GROUPS, key=done.__getitem__)

    def share(self, jobs: int) -> "Goal":
        return self._replace(counts={group: math.ceil(count / jobs) for group, count in self.counts.items()})


class Run:
    """It sends its counts to `parent` as they change, and lines of text to be shown. SIGTERM stops it early."""

    def __init__(self, shape: Shape, goal: Goal, seed: int, parent: Connection) -> None:
        self._shape, self._goal, self._seed, self._parent = shape, goal, seed, parent
        self._dice = random.Random(seed)
        self._counts: collections.Counter[str] = collections.Counter()
        self._is_stopped = False

    def main(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent passes it on as SIGTERM.
        signal.signal(signal.SIGTERM, self._stop)
        end_with_parent(signal.SIGTERM)
        with contextlib.suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, 0, _PRIORITY)
        while not self._passes() and self._goal.keeps_going and self._next_group():
            pass

    def _stop(self, *_: object) -> None:
        self._is_stopped = True

    def _next_group(self) -> str | None:
        return None if self._is_stopped else self._goal.next_group(self._counts)

    def _passes(self) -> bool:
        """Runs a new job. Its log is kept only if it fails."""
        directory = Path(tempfile.mkdtemp(prefix="hcomm-chaos-"))
        failure = None
        try:
            with hosts.switched_hosts(HOSTS) as switch:
                asyncio.run(self._run_job(switch, directory))
            if _STRAY_ERROR.search((directory / "log").read_text(errors="replace")):
                raise ChaosError("a process printed an unexpected error")
            shutil.rmtree(directory)
        except* ChaosError as errors:
            failure = errors.exceptions[0]
        if failure:
            self._counts[FAILURES] += 1
            self._show(f"FAILED: {failure}\nSee {directory / 'log'}")
        self._parent.send(self._counts)
        return not failure

    async def _run_job(self, switch: hosts.Switch, directory: Path) -> None:
        with contextlib.closing(Job(self._shape, switch, directory, self._dice, self._counts)) as job:
            await job.start()
            embedded, other = (job.slots[number] for number in LASTING_SLOTS)
            watched = {"an embedded rank": embedded.client, "a client" if other.daemon else "another": other.client}
            if self._shape.has_daemons:
                watched |= {"its daemon": other.daemon, "a TCP daemon": job.slots[TCP_DAEMON_SLOT].daemon}
            samples: dict[str, list[growth.Sample]] = collections.defaultdict(list)
            cpu_s = job.cpu_s()
            while group := self._next_group():
                await (faults.burst(job) if group == faults.GROUP else harmless.volley(job, self._goal.kinds))
                earlier_cpu_s, cpu_s = cpu_s, job.cpu_s()
                self._counts[cpu_key(group)] += cpu_s - earlier_cpu_s
                self._parent.send(self._counts)
                for name, child in watched.items():
                    samples[name].append(growth.sample(child.process, job.epoch))
                job.note(f"settled in epoch {job.epoch}: { {name: each[-1].usage for name, each in samples.items()} }")
        for name, each in samples.items():
            self._show(growth.check(name, each))

    def _show(self, text: str) -> None:
        self._parent.send(f"Seed {self._seed}, {text}")
