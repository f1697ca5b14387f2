"""The jobs that only torch needs: several calls as one, a guard against resized tensors, and the sparse all-reduce."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from hcomm._ops import uneven
from hcomm._ops.jobs import Job, Place, or_refuse
from hcomm._ops.outputs import run_all
from hcomm.torch._tensors import view
from hcomm_proto.errors import InvalidArgumentError, NotSupportedError
from hcomm_proto.session import Lane


def in_turn(jobs: Sequence[Job[Any]]) -> Job[Any]:
    """One job that runs all of `jobs`, in order."""
    return jobs[0] if len(jobs) == 1 else lambda lane: run_all(partial(each, lane) for each in jobs)


def unless_resized(queued: Job[Any], tensors: Sequence[Any]) -> Job[Any]:
    """Wraps a queued job so that it is refused if any of `tensors`, which may be nested lists, has been resized.

    A job holds addresses, and resizing a tensor's storage frees the memory that they point to.
    """
    recorded = [(storage, storage.data_ptr(), storage.nbytes()) for storage in _storages(tensors)]

    def checked() -> Job[Any]:
        if any((storage.data_ptr(), storage.nbytes()) != (address, size) for storage, address, size in recorded):
            raise InvalidArgumentError("a tensor was resized while its call was queued; wait for the call first")
        return queued

    return lambda lane: or_refuse(lane, checked)(lane)


def _storages(tensors: Sequence[Any]) -> Iterator[Any]:
    for each in tensors:
        if isinstance(each, list | tuple):
            yield from _storages(each)
        elif each is not None and not each.is_sparse and each.numel():
            yield each.untyped_storage()


def sparse_all_reduce(place: Place, tensor: Any, reduction: str, timeout_s: float | None) -> Job[None]:
    """The job that sums a sparse tensor: every rank gathers all entries, and adds them up in rank order."""
    if reduction != "sum":
        raise NotSupportedError("a sparse all_reduce can only sum; pass a dense tensor")
    label = f"sparse {tuple(tensor.shape)}"[:100]

    def run(lane: Lane) -> None:
        own = tensor.detach().coalesce()
        gathered = []
        for rows in (own.indices().T, own.values()):
            arrays = uneven.all_gather_v(place, view(rows), timeout=timeout_s, label=label)(lane)
            gathered.append(rows.new_empty((sum(map(len, arrays)), *rows.shape[1:])))
            np.concatenate(arrays, out=view(gathered[-1]))
        with torch.no_grad():
            total = torch.sparse_coo_tensor(gathered[0].T, gathered[1], tensor.shape, check_invariants=False)
            tensor.copy_(total.coalesce())

    return run
