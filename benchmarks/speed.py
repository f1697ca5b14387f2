"""Runs the contenders in turns, and works out their figures and ratios."""

import contextlib
import dataclasses
import itertools
import math
import os
import platform
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import click
import numpy as np

from benchmarks import busy, job, libraries, mpi, timing
from benchmarks.contenders import BEST_MPI, MIB, PATHS, SHM_MPIS, TARGETS, Cell, Contender, peers_of
from benchmarks.hosts import Host

# Reading the clock takes about 0.1 µs, which is 1% of this.
SAMPLE_MIN_S = 10e-6
SAMPLES_MIN = 3  # In one turn.
# The scheduler's time slices last a few milliseconds, and a mean beside busy processes has to include many.
BUSY_TURN_MIN_S = 0.3
# A call that takes this long outgrows the caches, so another just before it would warm nothing.
SLOW_CALL_S = 0.015
# An idle job may answer heartbeats. One that uses more of a core than this is spinning.
IDLE_CORE_SHARE_MAX = 0.2
_IDLE_WATCH_S = 0.15

# Every turn gets new values, so that what an earlier one left in a buffer is a wrong answer.
_seeds = itertools.count()


@dataclass(frozen=True)
class Figures:
    """One contender in one cell. Times are those of the slowest rank, and CPU time is that of all ranks together."""

    median_us: float  # The median of the turns' medians.
    turn_medians_us: list[float]
    mean_us: float  # The wall time of all turns, over their calls.
    p99_us: float
    cpu_us: float
    calls: int
    correct: bool

    def compared_us(self, cell: Cell) -> float:
        """Beside busy processes most calls are quick and a few wait for a time slice, which a median would hide."""
        return self.mean_us if cell.busy else self.median_us


@dataclass(frozen=True)
class Ratio:
    """The peer's time over ours."""

    path: str
    peer: str
    ratio: float
    target: float | None

    @property
    def missed(self) -> bool:
        return self.target is not None and self.ratio < self.target


@dataclass(frozen=True)
class Result:
    cell: Cell
    figures: dict[str, Figures]
    ratios: list[Ratio]


class Entry:
    """The turns of one job in one cell."""

    def __init__(self, each: job.Job, cell: Cell) -> None:
        self.job, self.cell = each, cell
        self._turns: list[list[timing.Turn]] = []
        # The first trial has several calls, so that one stall cannot mislead it, unless they are surely slow.
        self._samples, self._calls_per_sample = SAMPLES_MIN if cell.nbytes <= 16 * MIB else 1, 1
        self._is_slow, self._has_arrays, self._correct = False, False, True
        self._p99_us: float | None = None

    def calibrate(self, turn_s: float) -> None:
        """Find how many calls fill a turn. This also maps pages, makes plans and builds links, which no turn times."""
        while True:
            trial = summarise([self._run(self._samples, self._calls_per_sample)])
            call_s = trial.compared_us(self.cell) / 1e6
            is_enough = trial.calls * call_s >= turn_s / 4
            calls = turn_s / call_s if is_enough else min(turn_s / call_s / 2, 20 * trial.calls)
            self._calls_per_sample = math.ceil(SAMPLE_MIN_S * 1e6 / trial.median_us)
            self._samples = max(math.ceil(calls / self._calls_per_sample), SAMPLES_MIN)
            self._is_slow = call_s >= SLOW_CALL_S
            if is_enough:
                return

    def take_turn(self) -> None:
        self._turns.append(self._run(self._samples, self._calls_per_sample))

    def timed_s(self) -> float:
        figures = self.figures()
        return figures.mean_us * figures.calls / 1e6

    def measure_tail(self) -> None:
        """A sample of several calls hides a slow one, so the 99th percentile then needs a turn of single calls."""
        if self._calls_per_sample > 1:
            self._p99_us = summarise([self._run(self._samples * self._calls_per_sample, 1)]).p99_us

    def figures(self) -> Figures:
        figures = summarise(self._turns)
        return dataclasses.replace(figures, p99_us=self._p99_us or figures.p99_us, correct=self._correct)

    def free_arrays(self) -> None:
        self.job.call(timing.free_arrays)
        self._has_arrays = False

    def _run(self, samples: int, calls_per_sample: int) -> list[timing.Turn]:
        warmup_calls = 0 if self._is_slow and self._has_arrays else math.ceil(samples * calls_per_sample / 10)
        ranks = self.job.call(timing.take_turn, self.cell, warmup_calls, samples, next(_seeds), calls_per_sample)
        self._has_arrays = True
        self._correct &= all(rank.correct for rank in ranks)
        return ranks


@contextlib.contextmanager
def joined_jobs(
    contenders: Sequence[Contender], size: int, versions: set[str], placed: Sequence[Host] = ()
) -> Iterator[list[job.Job]]:
    """A job for each contender that can run `size` ranks here. Their libraries are added to `versions`."""
    with contextlib.ExitStack() as stack:

        def start(contender: Contender) -> job.Job:
            started = stack.enter_context(job.started(contender, size, placed))
            versions.update(started.call(libraries.version))
            return started

        with ThreadPoolExecutor(max_workers=2) as pool:
            jobs = list(pool.map(start, (each for each in contenders if mpi.can_run(each, size))))
        refuse_spinning(jobs)
        yield jobs
        refuse_spinning(jobs)


def refuse_spinning(jobs: Sequence[job.Job]) -> None:
    """A job that spun between its turns would take a core from the one that is being timed."""
    suspects = {each: each.pids() for each in jobs}
    for _ in range(3):  # A job may still be tidying up after its last call.
        start_s = time.monotonic()
        before_s = {each: sum(map(timing.cpu_s_of, pids)) for each, pids in suspects.items()}
        time.sleep(_IDLE_WATCH_S)
        allowed_s = IDLE_CORE_SHARE_MAX * (time.monotonic() - start_s)
        suspects = {
            each: pids
            for each, pids in suspects.items()
            if sum(map(timing.cpu_s_of, pids)) > before_s[each] + allowed_s
        }
        if not suspects:
            return
    names = ", ".join(each.contender.name for each in suspects)
    raise click.ClickException(f"{names} keeps a core busy between its turns, which would slow the other contenders")


def take_turns(entries: Sequence[Entry], turns: int, turn_s: float, *, with_tails: bool = False) -> None:
    """Every other round goes in reverse, so that no entry always follows the same one."""
    is_busy = entries[0].cell.busy
    if is_busy:
        turn_s = max(turn_s, BUSY_TURN_MIN_S)
        for entry in entries:
            entry.job.call(busy.lead_own_session)
    with busy.on_every_core() if is_busy else contextlib.nullcontext():
        for entry in entries:
            entry.calibrate(turn_s)
        for turn in itertools.count(1):
            for entry in entries if turn % 2 else reversed(entries):
                entry.take_turn()
            # A trial that met many time slices makes the turns too short, so more of them make up the time.
            if turn >= turns and not (is_busy and min(entry.timed_s() for entry in entries) < turns * turn_s / 2):
                break
        if with_tails:
            for entry in entries:
                entry.measure_tail()
    for entry in entries:
        entry.free_arrays()


def measure(jobs: Sequence[job.Job], cell: Cell, turns: int, turn_s: float) -> Result:
    able = [each for each in jobs if each.contender.library != "mpi" or cell.dtype in libraries.Mpi.DTYPES]
    entries = {each.contender.name: Entry(each, cell) for each in able}
    take_turns(list(entries.values()), turns, turn_s, with_tails=True)
    figures = {name: entry.figures() for name, entry in entries.items()}
    return Result(cell, figures, ratios(cell, figures))


def summarise(turns: Sequence[Sequence[timing.Turn]]) -> Figures:
    """`turns` holds, for each turn, what each rank measured."""
    times_us = np.array([[rank.times_s for rank in turn] for turn in turns]) * 1e6  # By turn, rank and sample.
    turn_medians_us = np.median(times_us, axis=2).max(axis=1)
    calls = times_us[:, 0].size * turns[0][0].calls_per_sample
    return Figures(
        median_us=float(np.median(turn_medians_us)),
        turn_medians_us=turn_medians_us.tolist(),
        mean_us=float(times_us.mean(axis=2).max(axis=1).mean()),
        p99_us=float(np.percentile(times_us.max(axis=1), 99)),
        cpu_us=sum(rank.cpu_s for turn in turns for rank in turn) * 1e6 / calls,
        calls=calls,
        correct=all(rank.correct for turn in turns for rank in turn),
    )


def best_mpi(cell: Cell, figures: dict[str, Figures]) -> str | None:
    """The fastest MPI over shared memory. None if one that could have run was left out, since it might have won."""
    names = [peer.name for peer in SHM_MPIS if mpi.can_run(peer, cell.ranks)]
    return min(names, key=lambda name: figures[name].compared_us(cell)) if figures.keys() >= set(names) else None


def ratios(cell: Cell, figures: dict[str, Figures]) -> list[Ratio]:
    times_us = {name: each.compared_us(cell) for name, each in figures.items()}
    if best := best_mpi(cell, figures):
        times_us[BEST_MPI] = times_us[best]
    return [
        Ratio(path, peer, times_us[peer] / times_us[path], TARGETS.get((path, peer, cell)))
        for path in figures
        if path in PATHS
        for peer in [each.name for each in peers_of(PATHS[path])] + [BEST_MPI] * (PATHS[path].link == "shm")
        if peer in times_us
    ]


def machine_text() -> str:
    return f"{len(os.sched_getaffinity(0))} {platform.machine()} cores, Python {platform.python_version()}"
