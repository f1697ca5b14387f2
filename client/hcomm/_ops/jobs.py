"""Jobs, and the call descriptors that they run.

A job is a collective whose arguments have been checked. It is a function that takes a lane (whatever runs one stream's
collectives), runs the call there, and returns what the user gets. A stream calls it when its turn comes.
"""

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

# What a preamble moves.
COUNT: DType = np.dtype(np.int64)


class Place(NamedTuple):
    """This rank's number, and how many ranks its communicator has."""

    rank: int
    size: int


class Recorder:
    """A lane that lists the calls it is given and runs none. A plan uses it to learn which calls a job makes."""

    def __init__(self) -> None:
        self.calls: list[tuple[Call, Sequence[Part]]] = []

    def run(self, call: Call, parts: Sequence[Part], timeout_s: float | None) -> None:
        self.calls.append((call, parts))

    run_indirect = run

    def run_steps(self, steps: Steps, timeout_s: float | None) -> None:
        self.calls += steps.calls

    def refuse(self, description: str) -> None:
        """Does nothing: a call that is only recorded has no sequence number to use up."""


@lru_cache(maxsize=1024)
def interned_call(op: Op, dtype: DType | None, count: int, label: str, reduction: str, root: int, *rest: Any) -> Call:
    """A cached `Call`, since programs repeat their calls, and making one means hashing it."""
    if dtype is None:
        return Call(op, label=label)
    return Call(op, dtype_name(dtype), dtype.itemsize, count, reduction, root, label, *rest)


def make_call(
    op: Op, dtype: DType | None, count: int, label: Any, reduction: Any = "", root: int = 0, *rest: Any
) -> Call:
    """The descriptor of a call, from the user's `label` and `reduction`. `rest` are `Call`'s fields after `label`."""
    try:
        return interned_call(op, dtype, count, "" if label is None else label, reduction, root, *rest)
    except TypeError:
        raise InvalidArgumentError(f"op={reduction!r:.100} and label={label!r:.100} must be text") from None


def make_counted_call(op: Op, dtype: DType, row_size: int, label: Any, reduction: Any, counts: tuple[int, ...]) -> Call:
    """An all-gather or reduce-scatter in which rank `r`'s part has `counts[r]` rows of `row_size` elements."""
    return make_call(op, dtype, row_size, label, reduction, 0, counts)


def make_own_counts_call(
    op: Op, dtype: DType, row_size: int, label: Any, root: int, sent: tuple[int, ...], received: tuple[int, ...]
) -> Call:
    """An all-to-all, gather or scatter in which this rank's input and output parts have these numbers of rows."""
    return make_call(op, dtype, row_size, label, "", root, (), sent, received)


def make_all_to_all_call(
    dtype: DType, row_size: int, label: Any, send_counts: tuple[int, ...], recv_counts: tuple[int, ...]
) -> Call:
    """An all-to-all in which this rank sends `send_counts[r]` rows to rank `r`, and receives `recv_counts[r]`."""
    return make_own_counts_call(Op.ALL_TO_ALL, dtype, row_size, label, 0, send_counts, recv_counts)


def make_preamble(op: Op, name: str, label: Any, root: int = 0, *, count: int = 1) -> Call:
    """A call that prepares the one called `name`, and shares its sequence number. Each part is `count` of `COUNT`."""
    return make_call(op, COUNT, count, label, "", root, (), (), (), name)


@dataclass(slots=True)
class DirectJob(Generic[T]):
    """A job that is one call on contiguous arrays. Compiled code can read its fields and run it without Python."""

    call: Call
    parts: list[Array]
    timeout_s: float | None
    result: T

    def __call__(self, lane: Lane) -> T:
        lane.run(self.call, self.parts, self.timeout_s)
        return self.result


@dataclass(slots=True)
class JobWithPreamble(Generic[T]):
    """A job that runs `preamble`, and then the job that `prepare` makes from the bytes of the preamble's result.

    A plan has no preambles, and records the job that `plan` makes from the arguments alone. Compiled code can read the
    fields, and `main` is there for it: the job that `prepare` made.
    """

    preamble: DirectJob[Array]
    prepare: Callable[[bytes], Job[T]]
    plan: Callable[[], Job[T]]
    main: Job[T] | None = None

    def __call__(self, lane: Lane) -> T:
        if isinstance(lane, Recorder):
            return self.plan()(lane)
        return self.finish(lane, self.preamble(lane).tobytes())

    def finish(self, lane: Lane, found: bytes) -> T:
        """Runs what follows the preamble."""
        self.main = or_refuse(lane, lambda: self.prepare(found))
        return self.main(lane)


def job(call: Call, parts: Sequence[Part], timeout_s: float | None, result: T) -> Job[T]:
    """The job that runs `call` on `parts` (inputs, then outputs) and returns `result`.

    If any part is not a contiguous array, the data goes through the lane's staging buffer.
    """
    arrays = [part for part in parts if type(part) is np.ndarray]
    if len(arrays) == len(parts):
        return DirectJob(call, arrays, timeout_s, result)

    def run_staged(lane: Lane) -> T:
        lane.run_indirect(call, parts, timeout_s)
        return result

    return run_staged


def apart(inputs: Sequence[Array], outputs: Sequence[Array], make_job: Callable[..., Job[T]]) -> Job[T]:
    """The job `make_job(*inputs)`, kept from overwriting its own input.

    An input that may share memory with an output is replaced by a copy. That is made only when the job's turn comes,
    since an earlier call on the stream may still be writing the input.
    """
    overlapping = [any(np.may_share_memory(source, target) for target in outputs) for source in inputs]
    if not any(overlapping):
        return make_job(*inputs)

    def copy_inputs() -> Job[T]:
        return make_job(*(x.copy() if copied else x for x, copied in zip(inputs, overlapping, strict=True)))

    return lambda lane: or_refuse(lane, copy_inputs)(lane)


def or_refuse(lane: Lane, prepare: Callable[[], T]) -> T:
    """Returns `prepare()`, a step that a running job takes before its call.

    If the step fails, the lane is told to refuse the call. That uses up the call's sequence number, so that the other
    ranks cannot match their call with this rank's next one. A plan cannot record such a step.
    """
    if isinstance(lane, Recorder):
        raise InvalidArgumentError(
            "a plan's calls must be complete: give their counts, and an `out` apart from the input"
        )
    try:
        return prepare()
    except Exception as error:
        lane.refuse(f"refused: {error!r}")
        raise
