"""Ray's collectives, sends and receives, as calls of a communicator."""

from typing import Any

import numpy as np
from ray.util.collective.collective_group.base_collective_group import BaseGroup
from ray.util.collective.types import ReduceOp

from hcomm._ops.arrays import as_array
from hcomm.ray._joining import join
from hcomm_proto.dtypes import Array
from hcomm_proto.errors import InvalidArgumentError

BACKEND_NAME = "HCOMM"
_REDUCTIONS: dict[Any, Any] = {ReduceOp.SUM: "sum", ReduceOp.PRODUCT: "prod", ReduceOp.MIN: "min", ReduceOp.MAX: "max"}


class Group(BaseGroup):  # type: ignore[misc]
    """Ray wraps each tensor, and each list of tensors, in a list with one entry for each device. Here there is one."""

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        super().__init__(world_size, rank, group_name)
        self._comm = join(world_size, rank, group_name)

    @classmethod
    def backend(cls) -> str:
        return BACKEND_NAME

    @classmethod
    def check_backend_availability(cls) -> bool:
        return True

    def destroy_group(self) -> None:
        self._comm.destroy()

    def barrier(self, options: Any = None) -> None:
        self._comm.barrier()

    def allreduce(self, tensors: list[Any], options: Any) -> None:
        self._comm.all_reduce(_array(*tensors), op=_REDUCTIONS[options.reduceOp])

    def reduce(self, tensors: list[Any], options: Any) -> None:
        self._comm.reduce(_array(*tensors), root=options.root_rank, op=_REDUCTIONS[options.reduceOp])

    def broadcast(self, tensors: list[Any], options: Any) -> None:
        self._comm.broadcast(_array(*tensors), root=options.root_rank)

    def allgather(self, output_lists: list[list[Any]], tensors: list[Any], options: Any) -> None:
        outputs = [_array(output) for output in output_lists[0]]
        self._comm.all_gather_v(_array(*tensors)[np.newaxis], counts=[1] * self._comm.size, out=outputs)

    def reducescatter(self, outputs: list[Any], input_lists: list[list[Any]], options: Any) -> None:
        parts = [_array(part) for part in input_lists[0]]
        if len({(part.shape, part.dtype) for part in parts}) > 1:
            raise InvalidArgumentError("the tensors in reducescatter's list differ; give them one shape and dtype")
        self._comm.reduce_scatter(np.stack(parts), op=_REDUCTIONS[options.reduceOp], out=_array(*outputs))

    def send(self, tensors: list[Any], options: Any) -> None:
        self._comm.send(_array(*tensors), options.dst_rank)

    def recv(self, tensors: list[Any], options: Any) -> None:
        self._comm.recv(_array(*tensors), options.src_rank)


def _array(tensor: Any) -> Array:
    """torch shares a parameter's memory only once it is detached."""
    return as_array(tensor if isinstance(tensor, np.ndarray) else tensor.detach(), "tensor")
