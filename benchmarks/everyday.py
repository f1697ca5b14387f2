"""Whole programs, objects, and the uneven calls, beside mpi4py on Open MPI."""

import contextlib
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import click
import numpy as np

from benchmarks import job, libraries
from benchmarks.contenders import KIB, MIB, PATHS, PEERS, Contender
from benchmarks.options import list_option, refuse_wrong, verdict
from benchmarks.report import markdown_table, time_text
from examples import jacobi, sample_sort, task_farm

SPAWN_RANKS, SPAWN_TARGET_S = 4, 2.0
_TURN_S = 0.05
_SPAWNING = f"""
import time, hcomm
start_s = time.perf_counter()
assert hcomm.spawn(lambda comm: comm.all_reduce(1), {SPAWN_RANKS}) == [{SPAWN_RANKS}] * {SPAWN_RANKS}
print(time.perf_counter() - start_s)
"""


class Task(NamedTuple):
    """What one rank runs, and whether a result of that is right."""

    run: Callable[[], Any]
    is_right: Callable[[Any], bool]


def _jacobi(comm: Any, mpi: Any) -> Task:
    grid, solve = jacobi.first_grid(), (mpi or jacobi).solve
    expected = None if comm.rank else jacobi.solve_serially(grid)
    return Task(lambda: solve(comm, grid), lambda result: np.array_equal(result, expected))


def _sample_sort(comm: Any, mpi: Any) -> Task:
    keys, expected, sort = (
        sample_sort.keys_of(comm.rank),
        sample_sort.sort_serially(comm.size),
        (mpi or sample_sort).sort,
    )

    def is_right(result: tuple[int, np.ndarray]) -> bool:
        start, own = result
        reaches_the_end = comm.rank < comm.size - 1 or start + len(own) == len(expected)
        return reaches_the_end and np.array_equal(own, expected[start : start + len(own)])

    return Task(lambda: sort(comm, keys), is_right)


def _task_farm(comm: Any, mpi: Any) -> Task:
    program, expected = mpi or task_farm, None if comm.rank else task_farm.compute_serially()
    play = program.work if comm.rank else program.manage
    return Task(lambda: play(comm), lambda result: np.array_equal(result, expected))


def _object_lap(make: Callable[[int], dict], comm: Any, mpi: Any) -> Task:
    """Each rank in turn sends its object to the next."""
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    own, expected = make(comm.rank), make(before)
    send = comm.send if mpi else comm.send_object
    receive = (lambda: comm.recv(source=before)) if mpi else (lambda: comm.recv_object(before).value)

    def lap() -> dict:
        if not comm.rank:
            send(own, after)
        received = receive()
        if comm.rank:
            send(own, after)
        return received

    return Task(lap, lambda result: all(np.array_equal(result[key], value) for key, value in expected.items()))


def _small_object(rank: int) -> dict:
    return {"rank": rank, "name": "task", "bounds": [0.5, 1.5]}


def _large_object(rank: int) -> dict:
    return {index: _values(rank + index, 16 * MIB) for index in range(4)}


def _values(rank: int, size_bytes: int) -> np.ndarray:
    return np.arange(size_bytes // 8) % 1009 + 3.0 * rank


def _scan(size_bytes: int, comm: Any, mpi: Any) -> Task:
    x, out = _values(comm.rank, size_bytes), np.empty(size_bytes // 8)
    expected = sum(_values(rank, size_bytes) for rank in range(comm.rank + 1))
    scan = (lambda: comm.Scan(x, out)) if mpi else (lambda: comm.scan(x, out=out))
    return Task(scan, lambda _: np.array_equal(out, expected))


def _uneven_parts(size_bytes: int, size: int) -> list[np.ndarray]:
    return [_values(rank, size_bytes + 8 * rank) for rank in range(size)]


def _gather_v(size_bytes: int, comm: Any, mpi: Any) -> Task:
    x = (parts := _uneven_parts(size_bytes, comm.size))[comm.rank]
    gather = (lambda: mpi.gather_v(comm, x)) if mpi else (lambda: comm.gather_v(x))
    expected = np.concatenate(parts)
    return Task(
        gather, lambda got: got is None if comm.rank else np.array_equal(got if mpi else np.hstack(got), expected)
    )


def _scatter_v(size_bytes: int, comm: Any, mpi: Any) -> Task:
    parts = _uneven_parts(size_bytes, comm.size)
    packed, counts = (None, None) if comm.rank else (np.concatenate(parts), np.array([len(part) for part in parts]))
    given = None if comm.rank else parts
    scatter = (lambda: mpi.scatter_v(comm, packed, counts)) if mpi else (lambda: comm.scatter_v(given))
    return Task(scatter, lambda result: np.array_equal(result, parts[comm.rank]))


_SIZES = {"8 B": 8, "64 KiB": 64 * KIB, "16 MiB": 16 * MIB}
# How to make each task, and the least that mpi4py's time over ours may be.
TASKS: dict[str, tuple[Callable[[Any, Any], Task], float]] = {
    "Jacobi solver": (_jacobi, 1),
    "Sample sort": (_sample_sort, 1),
    "Task farm": (_task_farm, 1),
    "Small object": (functools.partial(_object_lap, _small_object), 1),
    "Object of 64 MiB": (functools.partial(_object_lap, _large_object), 1.5),
    **{
        f"{name} of {size}": (functools.partial(make, size_bytes), 1)
        for name, make in {"scan": _scan, "gather_v": _gather_v, "scatter_v": _scatter_v}.items()
        for size, size_bytes in _SIZES.items()
    },
}


@functools.lru_cache(maxsize=1)
def _task(contender: Contender, name: str) -> Task:
    if contender.library != "mpi":
        return TASKS[name][0](libraries.joined(contender).comm, None)
    from benchmarks import mpi_programs

    return TASKS[name][0](mpi_programs.MPI.COMM_WORLD, mpi_programs)


def take_turn(contender: Contender, name: str, count: int) -> tuple[float, bool]:
    """The mean time of `count` runs, and whether the last result was right."""
    run, is_right = _task(contender, name)
    libraries.joined(contender).barrier()
    start_s = time.perf_counter()
    for _ in range(count):
        result = run()
    return (time.perf_counter() - start_s) / count, is_right(result)


def _median_times_s(jobs: list[job.Job], name: str, turns: int) -> list[float]:
    def turn_s(started: job.Job, count: int) -> float:
        times_s, are_right = zip(*started.call(take_turn, name, count), strict=True)
        refuse_wrong([] if all(are_right) else [f"{name} on {started.contender.name}"])
        return max(times_s)

    # The first run makes links. The next ones show how many fill a turn.
    counts = [1] * len(jobs)
    for _ in range(3):
        counts = [max(round(_TURN_S / turn_s(each, count)), 1) for each, count in zip(jobs, counts, strict=True)]
    by_turn = [list(map(turn_s, jobs, counts)) for _ in range(turns)]
    return [statistics.median(times_s) for times_s in zip(*by_turn, strict=True)]


@click.command("everyday")
@list_option("--ranks", "rank_counts", click.IntRange(2), [2, 4], "Numbers of ranks.")
@click.option("--only", default="", help="Only the tasks that have this in their name.")
@click.option("--turns", type=click.IntRange(1), default=5, help="Turns of each library in each task.")
def everyday_command(rank_counts: list[int], only: str, turns: int) -> None:
    """Time three programs, objects, scan, gather_v and scatter_v beside mpi4py on Open MPI, and time spawn."""
    for ranks in rank_counts:
        rows = []
        with contextlib.ExitStack() as running:
            jobs = [running.enter_context(job.started(each, ranks)) for each in (PATHS["shm"], PEERS["mpi-shm"])]
            for name in (name for name in TASKS if only in name):
                ours_s, theirs_s = _median_times_s(jobs, name, turns)
                ratio, target = theirs_s / ours_s, TASKS[name][1]
                judged = f"{ratio:.2f} ({'target' if ratio >= target else 'MISSED'}: {target:g})"
                rows.append([name, time_text(ours_s * 1e6), time_text(theirs_s * 1e6), judged])
        click.echo(markdown_table([f"{ranks} ranks", "hcomm, µs", "mpi4py, µs", "Ratio"], rows))
    if only in "spawn":
        worst_s = max(float(subprocess.check_output([sys.executable, "-c", _SPAWNING])) for _ in range(turns))
        met = verdict(worst_s < SPAWN_TARGET_S, f"{SPAWN_TARGET_S:g} s")
        click.echo(f"spawn of {SPAWN_RANKS} ranks returns in at worst {worst_s:.2f} s{met}")
