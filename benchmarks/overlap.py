"""How much of a queued all-reduce gets done while its caller runs Python code that never lets go of the GIL."""

import statistics
import time
from dataclasses import dataclass

from benchmarks import arrays, libraries
from benchmarks.contenders import Cell, Contender
from benchmarks.job import Job

# The caller is busy for this many times as long as the call takes by itself.
BUSY_FACTOR = 4


@dataclass(frozen=True)
class Overlap:
    alone_s: float
    left_s: float  # What the caller still waits for, after being busy.
    correct: bool

    @property
    def share(self) -> float:
        return max(1 - self.left_s / self.alone_s, 0)


def measure(job: Job, nbytes: int, turns: int) -> Overlap:
    """Of the rank that hides the least, in a job of 2 ranks."""
    ranks = job.call(_measure_in_rank, Cell("all_reduce", "float32", 2, nbytes), turns)
    worst = min(ranks, key=lambda rank: rank.share)
    return Overlap(worst.alone_s, worst.left_s, all(rank.correct for rank in ranks))


def _measure_in_rank(contender: Contender, cell: Cell, turns: int) -> Overlap:
    library = libraries.joined(contender)
    comm, work, verdicts = library.comm, arrays.make_workload(library, cell), []

    def wait_after_s(busy_s: float) -> float:
        work.fill(seed=len(verdicts))
        comm.barrier()
        until_s = time.perf_counter() + busy_s
        queued = comm.stream().all_reduce(work.input)
        while time.perf_counter() < until_s:
            pass
        queued.wait()
        waited_s = time.perf_counter() - until_s
        comm.barrier()
        verdicts.append(work.is_correct())
        return waited_s

    wait_after_s(0)
    alone_s = comm.all_reduce(statistics.median(wait_after_s(0) for _ in range(turns)), op="max")
    left_s = statistics.median(wait_after_s(BUSY_FACTOR * alone_s) for _ in range(turns))
    return Overlap(alone_s, left_s, all(verdicts))
