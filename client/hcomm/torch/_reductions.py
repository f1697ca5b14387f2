"""torch's reductions, in hcomm's terms."""

from typing import Any, NamedTuple

import torch
from torch.distributed import ReduceOp

from hcomm_proto.errors import NotSupportedError

_NAMES = {
    ReduceOp.SUM.value: "sum",
    ReduceOp.PRODUCT.value: "prod",
    ReduceOp.MIN.value: "min",
    ReduceOp.MAX.value: "max",
    ReduceOp.AVG.value: "avg",
    ReduceOp.BAND.value: "band",
    ReduceOp.BOR.value: "bor",
    ReduceOp.BXOR.value: "bxor",
}
_BOOL_NAMES = {"sum": "max", "prod": "min"}


class Reduction(NamedTuple):
    """One of hcomm's reductions, and what this rank does before and after it."""

    name: str
    # What this rank's input is multiplied by, for PREMUL_SUM.
    factor: float | None = None
    # Whether the result is divided by the number of ranks, for AVG on integers.
    divides: bool = False

    @property
    def label(self) -> str | None:
        """It makes a rank that averages integers differ from one that sums them."""
        return "avg" if self.divides else None


SUM = Reduction("sum")


def reduction_of(op: Any, dtype: Any) -> Reduction:
    """For booleans, torch's sum means "any" and its product "all". Integers are averaged as NCCL does it."""
    is_inexact = dtype.is_floating_point or dtype.is_complex
    if not (name := _NAMES.get(op.op.value)):
        if op.op.name != "PREMUL_SUM" or not is_inexact:
            raise NotSupportedError(f"hcomm has no {op.op.name} for {dtype}; scale the tensor, and use ReduceOp.SUM")
        return Reduction("sum", factor=float(op.factor))
    if dtype is torch.bool:
        return Reduction(_BOOL_NAMES.get(name, name))
    return Reduction("sum", divides=True) if name == "avg" and not is_inexact else Reduction(name)
