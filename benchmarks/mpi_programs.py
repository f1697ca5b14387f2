"""The Jacobi solver, sample sort and task farm of examples/, as an mpi4py user would write them.

The arithmetic is the examples' own, so only the communication differs.
"""

from typing import Any

import numpy as np
from mpi4py import MPI

from examples import jacobi, sample_sort, task_farm


def gather_v(comm: Any, x: np.ndarray) -> np.ndarray | None:
    """As in hcomm's call, the root does not know the counts beforehand."""
    counts = np.empty(comm.size, np.int64)
    comm.Gather(np.array([x.size]), counts)
    if comm.rank:
        comm.Gatherv(x, None)
        return None
    comm.Gatherv(x, (out := np.empty(counts.sum(), x.dtype), counts))
    return out


def scatter_v(comm: Any, packed: np.ndarray | None, counts: np.ndarray | None) -> np.ndarray:
    """As in hcomm's call, the others do not know their counts beforehand. They do know the dtype."""
    comm.Scatter(counts, count := np.empty(1, np.int64))
    comm.Scatterv(None if comm.rank else (packed, counts), out := np.empty(count[0]))
    return out


def solve(comm: Any, grid: np.ndarray) -> np.ndarray | None:
    strip = jacobi.own_strip(grid, comm.rank, comm.size)
    above = comm.rank - 1 if comm.rank else MPI.PROC_NULL
    below = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL
    top_halo, top, bottom, bottom_halo, change = strip[0], strip[1], strip[-2], strip[-1], np.empty(1)
    while True:
        change[0] = jacobi.sweep(strip)
        comm.Allreduce(MPI.IN_PLACE, change, MPI.MAX)
        if change[0] <= jacobi.TOLERANCE:
            break
        comm.Sendrecv(top, above, jacobi.UP, bottom_halo, below, jacobi.UP)
        comm.Sendrecv(bottom, below, jacobi.DOWN, top_halo, above, jacobi.DOWN)
    rows = gather_v(comm, strip[1:-1])
    return None if rows is None else rows.reshape(-1, grid.shape[1])


def sort(comm: Any, keys: np.ndarray) -> tuple[int, np.ndarray]:
    ordered, samples = np.sort(keys), np.empty((comm.size, sample_sort.SAMPLES_PER_RANK))
    comm.Allgather(sample_sort.samples_of(ordered), samples)
    send_counts = np.array([len(run) for run in sample_sort.cut(ordered, samples)])
    comm.Alltoall(send_counts, recv_counts := np.empty_like(send_counts))
    comm.Alltoallv((ordered, send_counts), (own := np.empty(recv_counts.sum()), recv_counts))
    own.sort()
    return comm.exscan(len(own)) or 0, own


def manage(comm: Any) -> np.ndarray:
    image, status = np.empty((task_farm.ROWS, task_farm.COLUMNS), np.int32), MPI.Status()
    waiting, idle = task_farm.tasks(), list(range(1, comm.size))
    for _ in range(task_farm.ROWS):
        while waiting and idle:
            comm.send(waiting.pop(), idle.pop(), task_farm.TASK)
        row, steps = comm.recv(status=status)
        image[row] = steps
        idle.append(status.source)
    for worker in idle:
        comm.send(None, worker, task_farm.STOP)
    return image


def work(comm: Any) -> None:
    status = MPI.Status()
    while (task := comm.recv(source=0, status=status)) and status.tag == task_farm.TASK:
        comm.send(task_farm.compute(task), 0)
