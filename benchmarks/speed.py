"""Runs the contenders in turns, and works out their figures and ratios."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from benchmarks import job, libraries, timing
from benchmarks.contenders import PATHS, TARGETS, Cell, Contender, peers_of

CALLS_MIN, CALLS_MAX = 3, 2000  # In one turn.


@dataclass(frozen=True)
class Figures:
    """One contender in one cell. Times are those of the slowest rank, and CPU time is that of all ranks together."""

    median_us: float  # The median of the turns' medians.
    turn_medians_us: list[float]
    mean_us: float
    p99_us: float
    cpu_us: float
    calls: int
    correct: bool


@dataclass(frozen=True)
class Ratio:
    """The peer's median time over ours."""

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


@contextlib.contextmanager
def joined_jobs(contenders: Sequence[Contender], size: int, versions: set[str]) -> Iterator[list[job.Job]]:
    """A job of `size` ranks for each contender, all started side by side. Their libraries are added to `versions`."""
    with contextlib.ExitStack() as stack:

        def start(contender: Contender) -> job.Job:
            started = stack.enter_context(job.started(contender, size))
            versions.update(started.call(libraries.version))
            return started

        with ThreadPoolExecutor(max_workers=2) as pool:
            jobs = list(pool.map(start, contenders))
        yield jobs


def measure(jobs: Sequence[job.Job], cell: Cell, turns: int, turn_s: float) -> Result:
    jobs = [each for each in jobs if each.contender.library != "mpi" or cell.dtype in libraries.Mpi.DTYPES]
    calls = {each: calls_per_turn(each, cell, turn_s) for each in jobs}
    taken: dict[job.Job, list[list[timing.Turn]]] = {each: [] for each in jobs}
    for turn in range(turns):
        for each in jobs if turn % 2 == 0 else reversed(jobs):
            taken[each].append(take_turn(each, cell, calls[each], turn))
    figures = {each.contender.name: summarise(taken[each]) for each in jobs}
    return Result(cell, figures, ratios(cell, figures))


def take_turn(each: job.Job, cell: Cell, calls: int, turn: int) -> list[timing.Turn]:
    return each.call(timing.take_turn, cell, math.ceil(calls / 10), calls, turn * 2 * CALLS_MAX)


def calls_per_turn(each: job.Job, cell: Cell, turn_s: float) -> int:
    if cell.nbytes / turn_s > 1e9:  # No trial is needed to see that few such calls fit.
        return CALLS_MIN
    trial = summarise([each.call(timing.take_turn, cell, 2, CALLS_MIN, 0)])
    return int(np.clip(turn_s * 1e6 / trial.median_us, CALLS_MIN, CALLS_MAX))


def summarise(turns: Sequence[Sequence[timing.Turn]]) -> Figures:
    """`turns` holds, for each turn, what each rank measured."""
    times_us = np.array([[rank.times_s for rank in turn] for turn in turns]) * 1e6  # By turn, rank and call.
    turn_medians_us = np.median(times_us, axis=2).max(axis=1)
    calls = times_us[:, 0].size
    return Figures(
        median_us=float(np.median(turn_medians_us)),
        turn_medians_us=turn_medians_us.tolist(),
        mean_us=float(times_us.mean(axis=2).max(axis=1).mean()),
        p99_us=float(np.percentile(times_us.max(axis=1), 99)),
        cpu_us=sum(rank.cpu_s for turn in turns for rank in turn) * 1e6 / calls,
        calls=calls,
        correct=all(rank.correct for turn in turns for rank in turn),
    )


def ratios(cell: Cell, figures: dict[str, Figures]) -> list[Ratio]:
    return [
        Ratio(name, peer.name, figures[peer.name].median_us / ours.median_us, TARGETS.get((name, peer.name, cell)))
        for name, ours in figures.items()
        if name in PATHS
        for peer in peers_of(PATHS[name])
        if peer.name in figures
    ]
