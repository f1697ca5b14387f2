"""From SIGKILL of one rank to the survivors' first good all-reduce."""

import datetime
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import hcomm
from benchmarks import job
from benchmarks.contenders import Contender

RANKS = 8
TARGET_S = 0.5
_COUNT = 1 << 16
_CALLS_BEFORE_FAULT = 20

AllReduce = Callable[[np.ndarray], object]


def measure_s(contender: Contender, victim: int) -> float:
    """Of the slowest survivor."""
    with job.started(contender, RANKS, deaths=1) as started:
        return max(started.call(survive, victim))


def survive(contender: Contender, victim: int) -> float:
    rank, record = int(os.environ["HCOMM_RANK"]), Path(os.environ["GLOO_STORE_FILE"] + ".death")
    all_reduce, reform = _hcomm() if contender.library == "hcomm" else _gloo(rank, victim)

    def die() -> None:
        record.write_text(repr(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)

    for _ in range(_CALLS_BEFORE_FAULT):
        all_reduce(np.ones(_COUNT, np.float32))
    if rank == victim:
        threading.Timer(0.05, die).start()
    try:
        while True:
            all_reduce(np.ones(_COUNT, np.float32))
    except (hcomm.PeerLostError, RuntimeError):
        pass  # Outside the handler, the failed call no longer keeps Gloo's sockets open.
    positions = np.arange(_COUNT, dtype=np.float32)
    reform()(x := positions + rank)
    done_s = time.monotonic()
    if not np.array_equal(x, (RANKS - 1) * positions + sum(range(RANKS)) - victim):
        raise AssertionError("the first all-reduce of the survivors is wrong")
    return done_s - float(record.read_text())


def _hcomm() -> tuple[AllReduce, Callable[[], AllReduce]]:
    comm = hcomm.init()
    return comm.all_reduce, lambda: comm.shrink().all_reduce


def _gloo(rank: int, victim: int) -> tuple[AllReduce, Callable[[], AllReduce]]:
    """Gloo is told who died, and its store is a file, which no death takes away. A real job has to do more."""
    import torch
    import torch.distributed as dist

    def form(name: str, own_rank: int, size: int) -> AllReduce:
        store, timeout = dist.FileStore(os.environ["GLOO_STORE_FILE"] + name, size), datetime.timedelta(seconds=120)
        dist.init_process_group("gloo", store=store, rank=own_rank, world_size=size, timeout=timeout)
        return lambda x: dist.all_reduce(torch.from_numpy(x))

    def reform() -> AllReduce:
        dist.destroy_process_group()
        return form(".survivors", rank - (rank > victim), RANKS - 1)

    return form("", rank, RANKS), reform
