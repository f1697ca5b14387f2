"""The one timing loop, which runs in every rank of every library.

Calls run back to back in batches, each timed by itself. A batch starts from new values and ends with a check of every
bit of the result; neither is timed. An all-reduce in place feeds on its own result, so its batches end before the sums
would have to be rounded.
"""

import functools
import os
import time
from dataclasses import dataclass, field

import numpy as np
import psutil

from benchmarks import libraries
from benchmarks.contenders import Cell, Contender
from hcomm.cli.workload import DTYPES, Workload

BATCH_CALLS_MAX = 200


@dataclass
class Turn:
    """What one rank measured."""

    times_s: list[float] = field(default_factory=list)
    cpu_s: float = 0.0  # Of all its threads, and of its daemon.
    correct: bool = True


def take_turn(contender: Contender, cell: Cell, warmup_calls: int, calls: int, seed: int) -> Turn:
    library = libraries.joined(contender)
    work = make_workload(library, cell)
    call = library.bind(work)
    turn = Turn()
    clock = time.perf_counter
    untimed = warmup_calls  # New arrays are slow at first: pages are mapped, plans made and links built.
    while len(turn.times_s) < calls:
        work.fill(seed=seed + warmup_calls - untimed + len(turn.times_s))
        batch = min(untimed + calls - len(turn.times_s), BATCH_CALLS_MAX)
        if work.output is work.input:
            batch = _expect_repeated_sums(work, batch)
        skipped = min(untimed, batch)
        untimed -= skipped
        library.barrier()
        for _ in range(skipped):
            call()
        cpu_start_s = _cpu_s()
        for _ in range(batch - skipped):
            start = clock()
            call()
            turn.times_s.append(clock() - start)
        turn.cpu_s += _cpu_s() - cpu_start_s
        library.barrier()  # Checking must not take a core from a rank that is still being timed.
        turn.correct &= work.is_correct()
    return turn


def make_workload(library: libraries.Library, cell: Cell) -> Workload:
    in_place = cell.op == "all_reduce"
    dtype = DTYPES[cell.dtype]
    return Workload(cell.op, cell.nbytes, dtype, library.rank, library.size, in_place=in_place, allocate=library.empty)


def _expect_repeated_sums(work: Workload, calls_max: int) -> int:
    """Return how many all-reduces in a row stay exact, up to `calls_max`, and make `work` expect their result."""
    total = work.expected[0].astype(np.float64)
    # Every partial sum of the next call is one of these multiples of an element.
    partial_sums = np.outer(np.unique(total), np.arange(1, work.size + 1))
    calls, scale = 1, 1
    with np.errstate(over="ignore", invalid="ignore"):
        while calls < calls_max and _is_exact(partial_sums, scale, work.dtype):
            calls, scale = calls + 1, scale * work.size
    work.expected = [(total * float(scale)).astype(work.dtype)]
    return calls


def _is_exact(whole_numbers: np.ndarray, scale: int, dtype: np.dtype) -> bool:
    odd_factor = scale // (scale & -scale)
    fits_float64 = np.abs(whole_numbers).max() * odd_factor < 2**53 and scale < 2**500
    scaled = whole_numbers * float(scale)
    return fits_float64 and np.array_equal(scaled.astype(dtype), scaled)


@functools.cache
def own_processes() -> list[psutil.Process]:
    """This rank, and then its daemon if the launcher started one."""
    rank = psutil.Process()
    if "HCOMM_DAEMON" not in os.environ:
        return [rank]
    socket_path = os.environ["HCOMM_DAEMON"].removeprefix("unix:")
    return [rank, next(sibling for sibling in rank.parent().children() if socket_path in sibling.cmdline())]


def _cpu_s() -> float:
    return sum(cpu_s_of(process.pid) for process in own_processes())


def cpu_s_of(pid: int) -> float:
    # The id is what clock_getcpuclockid gives on Linux. psutil's figures come in ticks of 10 ms.
    return time.clock_gettime(~pid << 3 | 2)
