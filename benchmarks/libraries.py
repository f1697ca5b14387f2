"""hcomm, Gloo and the MPIs behind one interface. Each gives the line of Python that its own users would write.

The timing loop is compiled around that line, as in `timeit`. A wrapper would be a good part of a call that takes under
a microsecond, and would not cost every library the same: `functools.partial` is much slower with keywords.

A line may use the names that its library gives, and these:

- `x` and `out`: the input and the output, or None where a rank has none. A broadcast has only `x`.
- `left` and `right`: the neighbours in a ring of the ranks.
- `x_leftward` and `out_leftward`: in a halo exchange, the arrays of the message that goes to the left.
"""

import atexit
import functools
import importlib.metadata
import os
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

import hcomm
from benchmarks.contenders import Contender
from hcomm.cli.workload import Array

Names = dict[str, Any]


class Library(Protocol):
    rank: int
    size: int
    version: str
    barrier: Callable[[], object]
    empty: Callable[[int, np.dtype[Any]], Array]
    wrap: Callable[[Array], Any]  # Gives an array's memory in the form that the library takes.

    def statement(self, op: str, names: Names) -> tuple[str, Names]:
        """The line that carries out `op`, and the names that it needs beside `names`."""


@functools.cache
def joined(contender: Contender) -> Library:
    """This process's communicator, made on first use."""
    return {"hcomm": Hcomm, "torch": Torch, "gloo": Torch, "mpi": Mpi}[contender.library](contender)


def version(contender: Contender) -> str:
    return joined(contender).version


def _lap(rank: int, send: str, receive: str) -> str:
    """A message goes once round the ranks with blocking calls. Between two ranks that is a round trip."""
    return f"{send}; {receive}" if rank == 0 else f"{receive}; {send}"


@functools.cache
def _world() -> hcomm.Communicator:
    return hcomm.init()


class Hcomm:
    def __init__(self, contender: Contender) -> None:
        self.comm = _world()
        if contender.algorithm or contender.buffer_bytes:
            config = hcomm.Config(algorithm=contender.algorithm, buffer_size=contender.buffer_bytes)
            self.comm = self.comm.create_sub_comm(range(self.comm.size), config=config)
        self.rank, self.size, self.barrier = self.comm.rank, self.comm.size, self.comm.barrier
        self.empty, self.wrap = self.comm.empty if contender.shared_arrays else np.empty, np.asarray
        self.version = f"hcomm {importlib.metadata.version('hcomm')}, NumPy {np.__version__}"

    def statement(self, op: str, names: Names) -> tuple[str, Names]:
        if op == "halo":
            transfers = [
                hcomm.Recv(names["out"], names["left"], tag=0),
                hcomm.Recv(names["out_leftward"], names["right"], tag=1),
                hcomm.Send(names["x"], names["right"], tag=0),
                hcomm.Send(names["x_leftward"], names["left"], tag=1),
            ]
            return "comm.batch_send_recv(transfers)", {"comm": self.comm, "transfers": transfers}
        if op == "exchange":
            transfers = [hcomm.Recv(names["out"], names["left"]), hcomm.Send(names["x"], names["right"])]
            return "comm.batch_send_recv(transfers)", {"comm": self.comm, "transfers": transfers}
        line = {
            "all_reduce": "comm.all_reduce(x)",
            "broadcast": "comm.broadcast(x, root=0)",
            "reduce": "comm.reduce(x, root=0, out=out)",
            "gather": "comm.gather(x, root=0, out=out)",
            "scatter": "comm.scatter(x, root=0, out=out)",
            "all_gather": "comm.all_gather(x, out=out)",
            "reduce_scatter": "comm.reduce_scatter(x, out=out)",
            "all_to_all": "comm.all_to_all(x, out=out)",
            "barrier": "comm.barrier()",
            "send_recv": _lap(self.rank, "comm.send(x, right)", "comm.recv(out, left)"),
        }[op]
        return line, {"comm": self.comm}


class Torch:
    """torch.distributed, over Gloo or over hcomm."""

    def __init__(self, contender: Contender) -> None:
        import torch
        import torch.distributed as dist

        self._torch, self._dist = torch, dist
        self.rank, self.size = int(os.environ["HCOMM_RANK"]), int(os.environ["HCOMM_SIZE"])
        store = dist.FileStore(os.environ["GLOO_STORE_FILE"], self.size)
        backend = "gloo" if contender.library == "gloo" else "hcomm"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)
        atexit.register(dist.destroy_process_group)
        self.barrier, self.empty = dist.barrier, np.empty
        self.version = f"{backend} in torch {torch.__version__}"

    def wrap(self, array: Array) -> Any:
        # By way of integers, since torch does not know NumPy's bfloat16.
        return self._torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(self._torch, array.dtype.name))

    def statement(self, op: str, names: Names) -> tuple[str, Names]:
        dist = self._dist
        if op == "halo":
            transfers = [
                dist.P2POp(dist.irecv, names["out"], names["left"], tag=0),
                dist.P2POp(dist.irecv, names["out_leftward"], names["right"], tag=1),
                dist.P2POp(dist.isend, names["x"], names["right"], tag=0),
                dist.P2POp(dist.isend, names["x_leftward"], names["left"], tag=1),
            ]
            return "for work in dist.batch_isend_irecv(transfers): work.wait()", {"dist": dist, "transfers": transfers}
        line = {
            "all_reduce": "dist.all_reduce(x)",
            "broadcast": "dist.broadcast(x, 0)",
            "all_gather": "dist.all_gather_single(out, x)",
            "reduce_scatter": "dist.reduce_scatter_single(out, x)",
            "all_to_all": "dist.all_to_all_single(out, x)",
            "barrier": "dist.barrier()",
            "send_recv": _lap(self.rank, "dist.send(x, right)", "dist.recv(out, left)"),
        }[op]
        return line, {"dist": dist}


class Mpi:
    DTYPES = ("float32", "float64", "int32")

    def __init__(self, contender: Contender) -> None:
        import mpi4py
        from mpi4py import MPI

        comm = MPI.COMM_WORLD
        self._names = {"comm": comm, "IN_PLACE": MPI.IN_PLACE, "Waitall": MPI.Request.Waitall}
        self.rank, self.size, self.barrier = comm.rank, comm.size, comm.Barrier
        self.empty, self.wrap = np.empty, np.asarray
        vendor, release = MPI.get_vendor()
        if vendor != {"openmpi": "Open MPI", "intel": "Intel MPI", "mpich": "MPICH"}[contender.implementation]:
            raise RuntimeError(f"mpi4py loaded {vendor} for {contender.name}")
        self.version = f"{vendor} {'.'.join(map(str, release))} through mpi4py {mpi4py.__version__}"

    def statement(self, op: str, names: Names) -> tuple[str, Names]:
        line = {
            "all_reduce": "comm.Allreduce(IN_PLACE, x)",
            "broadcast": "comm.Bcast(x, 0)",
            "all_gather": "comm.Allgather(x, out)",
            "reduce_scatter": "comm.Reduce_scatter_block(x, out)",
            "all_to_all": "comm.Alltoall(x, out)",
            "barrier": "comm.Barrier()",
            "send_recv": _lap(self.rank, "comm.Send(x, right)", "comm.Recv(out, left)"),
            "halo": "Waitall([comm.Irecv(out, left, 0), comm.Irecv(out_leftward, right, 1), "
            "comm.Isend(x, right, 0), comm.Isend(x_leftward, left, 1)])",
        }[op]
        return line, self._names
