"""hcomm, Gloo and Open MPI behind one interface. Each is called as its own users would call it."""

import atexit
import functools
import importlib.metadata
import os
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np

import hcomm
from benchmarks.contenders import Contender
from hcomm.cli.bench import bind
from hcomm.cli.workload import Array, Workload

Call = Callable[[], object]


class Library(Protocol):
    rank: int
    size: int
    version: str
    barrier: Call
    empty: Callable[[int, np.dtype[Any]], Array]

    def bind(self, work: Workload) -> Call:
        """The call that carries out `work`, with its arguments already converted."""


@functools.cache
def joined(contender: Contender) -> Library:
    """This process's communicator, made on first use."""
    return {"hcomm": Hcomm, "torch": Torch, "gloo": Torch, "mpi": Mpi}[contender.library](contender)


def version(contender: Contender) -> str:
    return joined(contender).version


def _lap(work: Workload, send: Callable[[int], Call], receive: Callable[[int], Call]) -> Call:
    """A message goes once round the ranks with blocking calls. Between two ranks that is a ping-pong."""
    calls = send((work.rank + 1) % work.size), receive((work.rank - 1) % work.size)
    first, second = calls if work.rank == 0 else reversed(calls)
    return lambda: (first(), second())


class Hcomm:
    def __init__(self, contender: Contender) -> None:
        self.comm = hcomm.init()
        self.rank, self.size, self.barrier = self.comm.rank, self.comm.size, self.comm.barrier
        self.empty = self.comm.empty if contender.shared_arrays else np.empty
        self.version = f"hcomm {importlib.metadata.version('hcomm')}, NumPy {np.__version__}"

    def bind(self, work: Workload) -> Call:
        comm, x, out = self.comm, work.input, work.output
        if work.op == "send_recv":
            return _lap(work, lambda dst: partial(comm.send, x, dst), lambda src: partial(comm.recv, out, src))
        return bind(comm, work)


class Torch:
    """torch.distributed, over Gloo or over hcomm."""

    def __init__(self, contender: Contender) -> None:
        import torch
        import torch.distributed as dist

        importlib.import_module("hcomm.torch")  # Registers the backend.

        self._torch, self._dist = torch, dist
        self.rank, self.size = int(os.environ["HCOMM_RANK"]), int(os.environ["HCOMM_SIZE"])
        store = dist.FileStore(os.environ["GLOO_STORE_FILE"], self.size)
        backend = "gloo" if contender.library == "gloo" else "hcomm"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)
        atexit.register(dist.destroy_process_group)
        self.barrier, self.empty = dist.barrier, np.empty
        self.version = f"{backend} in torch {torch.__version__}"

    def bind(self, work: Workload) -> Call:
        dist, x, out = self._dist, self._tensor(work.input), self._tensor(work.output)
        return {
            "all_reduce": partial(dist.all_reduce, x),
            "broadcast": partial(dist.broadcast, x if self.rank == work.root else out, work.root),
            "all_gather": partial(dist.all_gather_single, out, x),
            "reduce_scatter": partial(dist.reduce_scatter_single, out, x),
            "all_to_all": partial(dist.all_to_all_single, out, x),
            "send_recv": _lap(work, lambda dst: partial(dist.send, x, dst), lambda src: partial(dist.recv, out, src)),
            "barrier": dist.barrier,
        }[work.op]

    def _tensor(self, array: Array) -> Any:
        # By way of integers, since torch does not know NumPy's bfloat16.
        return self._torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(self._torch, array.dtype.name))


class Mpi:
    DTYPES = ("float32", "float64", "int32")

    def __init__(self, contender: Contender) -> None:
        import mpi4py
        from mpi4py import MPI

        self._mpi, self._comm = MPI, MPI.COMM_WORLD
        self.rank, self.size, self.barrier, self.empty = self._comm.rank, self._comm.size, self._comm.Barrier, np.empty
        self.version = f"{MPI.Get_library_version().split(',')[0]} through mpi4py {mpi4py.__version__}"

    def bind(self, work: Workload) -> Call:
        comm, x, out = self._comm, work.input, work.output
        return {
            "all_reduce": partial(comm.Allreduce, self._mpi.IN_PLACE, x),
            "broadcast": partial(comm.Bcast, x if self.rank == work.root else out, work.root),
            "all_gather": partial(comm.Allgather, x, out),
            "reduce_scatter": partial(comm.Reduce_scatter_block, x, out),
            "all_to_all": partial(comm.Alltoall, x, out),
            "send_recv": _lap(work, lambda dst: partial(comm.Send, x, dst), lambda src: partial(comm.Recv, out, src)),
            "barrier": comm.Barrier,
        }[work.op]
