"""A job is a collective whose arguments have been checked, waiting for its turn on a lane."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from hcomm_proto.collective.call import Call
from hcomm_proto.collective.parts import Part
from hcomm_proto.dtypes import Array, DType, dtype_name
from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.ops import Op
from hcomm_proto.session import Lane, Steps

T = TypeVar("T")
Job: TypeAlias = Callable[[Lane], T]


class Place(NamedTuple):
    rank: int
    size: int


class Recorder:
    """A lane that only takes note."""

    def __init__(self) -> None:
        self.calls: list[tuple[Call, Sequence[Part]]] = []

    def run(self, call: Call, parts: Sequence[Part], timeout_s: float | None) -> None:
        self.calls.append((call, parts))

    run_indirect = run

    def run_steps(self, steps: Steps, timeout_s: float | None) -> None:
        self.calls += steps.calls

    def refuse(self, description: str) -> None:
        """What is only recorded has no sequence number."""


@lru_cache(maxsize=1024)
def interned_call(op: Op, dtype: DType | None, count: int, label: str, reduction: str, root: int, *rest: Any) -> Call:
    if dtype is None:
        return Call(op, label=label)
    return Call(op, dtype_name(dtype), dtype.itemsize, count, reduction, root, label, *rest)


def make_call(
    op: Op, dtype: DType | None, count: int, label: Any, reduction: Any = "", root: int = 0, *rest: Any
) -> Call:
    """`rest` are the fields of `Call` after `label`."""
    try:
        return interned_call(op, dtype, count, "" if label is None else label, reduction, root, *rest)
    except TypeError:
        raise InvalidArgumentError(f"op={reduction!r:.100} and label={label!r:.100} must be text") from None


@dataclass(slots=True)
class DirectJob(Generic[T]):
    """One call on contiguous arrays. Compiled code can run it without calling it."""

    call: Call
    parts: list[Array]
    timeout_s: float | None
    result: T

    def __call__(self, lane: Lane) -> T:
        lane.run(self.call, self.parts, self.timeout_s)
        return self.result


def job(call: Call, parts: Sequence[Part], timeout_s: float | None, result: T) -> Job[T]:
    arrays = [part for part in parts if type(part) is np.ndarray]
    if len(arrays) == len(parts):
        return DirectJob(call, arrays, timeout_s, result)

    def run_staged(lane: Lane) -> T:
        lane.run_indirect(call, parts, timeout_s)
        return result

    return run_staged


def apart(inputs: Sequence[Array], outputs: Sequence[Array], make_job: Callable[..., Job[T]]) -> Job[T]:
    """`make_job(*inputs)`, on copies of those that an output overlaps. They are copied when the job's turn comes."""
    overlapping = [any(np.may_share_memory(source, target) for target in outputs) for source in inputs]
    if not any(overlapping):
        return make_job(*inputs)

    def copy_inputs() -> Job[T]:
        return make_job(*(x.copy() if copied else x for x, copied in zip(inputs, overlapping, strict=True)))

    return lambda lane: or_refuse(lane, copy_inputs)(lane)


def or_refuse(lane: Lane, prepare: Callable[[], T]) -> T:
    """For a step that a job takes before its call: if it fails, the call's sequence number must still be used up."""
    if isinstance(lane, Recorder):
        raise InvalidArgumentError(
            "a plan's calls must be complete: give their counts, and an `out` apart from the input"
        )
    try:
        return prepare()
    except Exception as error:
        lane.refuse(f"refused: {error!r}")
        raise
