"""The all-reduce of a sparse tensor."""

from typing import Any

import numpy as np
import torch

from hcomm._ops import uneven
from hcomm._ops.jobs import Job, Place, or_refuse
from hcomm.torch._reductions import SUM, Reduction
from hcomm.torch._tensors import view
from hcomm_proto.errors import NotSupportedError
from hcomm_proto.session import Lane


def all_reduce(place: Place, tensor: Any, reduction: Reduction, timeout_s: float | None) -> Job[None]:
    """Every rank gathers all entries, and adds them up in rank order."""
    if reduction != SUM:
        raise NotSupportedError("a sparse all_reduce can only sum; pass a dense tensor")
    label = f"sparse {tuple(tensor.shape)}"[:100]

    def own_entries() -> list[Any]:
        own = tensor.detach().coalesce()
        return [own.indices().T.clone(), own.values().clone()]  # Copies, which the user cannot resize.

    def run(lane: Lane) -> None:
        # The stream's thread does not share its caller's modes.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            gathered = []
            for rows in or_refuse(lane, own_entries):
                arrays = uneven.all_gather_v(place, view(rows), timeout=timeout_s, label=label)(lane)
                gathered.append(rows.new_empty((sum(map(len, arrays)), *rows.shape[1:])))
                np.concatenate(arrays, out=view(gathered[-1]))
            total = torch.sparse_coo_tensor(gathered[0].T, gathered[1], tensor.shape, check_invariants=False)
            tensor.copy_(total.coalesce())

    return run
