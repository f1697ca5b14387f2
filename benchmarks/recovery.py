"""From SIGKILL of one rank to the survivors' first good all-reduce, or to their next training step."""

import contextlib
import datetime
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import hcomm
from benchmarks import job
from benchmarks.contenders import Contender

RANKS, TRAINING_RANKS = 8, 4
TARGETS_S = {"hcomm": 0.5, "torch": 1.0}  # By library.
_LAYERS, _WIDTH, _BATCH = 4, 512, 8  # A million parameters.
_COUNT = 1 << 16
_CALLS_BEFORE_FAULT = 20

AllReduce = Callable[[np.ndarray], object]


def measure_s(contender: Contender, turn: int) -> float:
    """Of the slowest survivor. Turn 0 loses rank 0, and later turns lose others."""
    size, function = (TRAINING_RANKS, survive_in_training) if contender.library == "torch" else (RANKS, survive)
    with job.started(contender, size, deaths=1) as started:
        return max(started.call(function, 3 * turn % size))


def survive(contender: Contender, victim: int) -> float:
    rank = int(os.environ["HCOMM_RANK"])
    all_reduce, reform = _hcomm() if contender.library == "hcomm" else _gloo(rank, victim)

    for _ in range(_CALLS_BEFORE_FAULT):
        all_reduce(np.ones(_COUNT, np.float32))
    if rank == victim:
        threading.Timer(0.05, _die).start()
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
    return done_s - float(_death_record().read_text())


def survive_in_training(contender: Contender, victim: int) -> float:
    """The time includes wrapping the model again, which broadcasts its parameters."""
    import torch
    import torch.distributed as dist

    import hcomm.torch

    rank, store = int(os.environ["HCOMM_RANK"]), f"file://{os.environ['GLOO_STORE_FILE']}"
    dist.init_process_group("hcomm", init_method=store, rank=rank, world_size=TRAINING_RANKS)
    torch.manual_seed(rank)
    net = torch.nn.Sequential(*(torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS)))
    optimizer, inputs = torch.optim.SGD(net.parameters(), lr=0.1), torch.randn(_BATCH, _WIDTH)

    def train(steps: int) -> None:
        model = torch.nn.parallel.DistributedDataParallel(net)
        for step in range(steps):
            if rank == victim and step == _CALLS_BEFORE_FAULT:
                threading.Timer(0.05, _die).start()
            optimizer.zero_grad()
            (model(inputs) - inputs).square().mean().backward()
            optimizer.step()

    with contextlib.suppress(hcomm.PeerLostError):
        train(sys.maxsize)
    hcomm.torch.shrink()
    train(1)
    done_s = time.monotonic()
    replicas = hcomm.torch.communicator().all_gather(
        torch.nn.utils.parameters_to_vector(net.parameters()).detach().numpy()
    )
    if np.ptp(replicas.reshape(TRAINING_RANKS - 1, -1), axis=0).any():
        raise AssertionError("the survivors' models differ after their first step")
    dist.destroy_process_group()
    return done_s - float(_death_record().read_text())


def _death_record() -> Path:
    return Path(os.environ["GLOO_STORE_FILE"] + ".death")


def _die() -> None:
    _death_record().write_text(repr(time.monotonic()))
    os.kill(os.getpid(), signal.SIGKILL)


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
