"""The tensors of one call, as the arrays that the engine reads and writes."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from hcomm._ops.jobs import Job, or_refuse
from hcomm._ops.transfers import Batch
from hcomm.torch._pins import pin
from hcomm.torch._reductions import SUM, Reduction
from hcomm.torch._tensors import view
from hcomm_proto.dtypes import Array
from hcomm_proto.session import Lane

T = TypeVar("T")


class Operands:
    """Views and pins tensors, and notes the arithmetic that has to come before and after their call."""

    def __init__(self, size: int) -> None:
        self._storages: list[Any] = []
        self._size = size
        self._before: list[Callable[[], object]] = []
        self._after: list[Callable[[], object]] = []

    def read(self, tensor: Any, reduction: Reduction = SUM) -> Array:
        """The array to send. It is a copy if the tensor's memory does not hold the values as they are to be sent."""
        array = self._pinned_view(tensor)
        steps = _lazy_steps(tensor)
        if reduction.factor is not None:
            steps.append(partial(np.multiply, array.dtype.type(reduction.factor)))
        if not steps:
            return array
        copy = np.empty(array.shape, array.dtype)
        self._before.append(partial(_store, copy, array, steps))
        return copy

    def write(self, tensor: Any, reduction: Reduction = SUM) -> Array:
        """The array to receive in."""
        array = self._pinned_view(tensor)
        if steps := [partial(_truncated_quotient, self._size)] * reduction.divides + _lazy_steps(tensor):
            self._after.append(partial(_store, array, array, steps))
        return array

    def completed(self, job: Job[T]) -> Job[T]:
        """The job, with the arithmetic of the tensors given since the last one. Without any, it needs no GIL."""
        if not self._before and not self._after:
            return job
        before, after, self._before, self._after = self._before, self._after, [], []

        def run(lane: Lane) -> T:
            or_refuse(lane, partial(_run_each, before))  # Only now, since an earlier call may be writing the input.
            result = job(lane)
            _run_each(after)
            return result

        return run

    def completed_batch(self, batch: Batch[T]) -> Batch[T]:
        """As `completed`, for a send or receive, which is about to start."""
        _run_each(self._before)

        def result() -> T:
            sender = batch.result()
            _run_each(self._after)
            return sender

        return Batch(batch.transfers, result)

    def take_storages(self) -> list[Any]:
        """What it has pinned, which the caller must now unpin."""
        storages, self._storages = self._storages, []
        return storages

    def _pinned_view(self, tensor: Any) -> Array:
        array = view(tensor)
        if array.size:
            self._storages.append(pin(tensor.untyped_storage()))
        return array


def _lazy_steps(tensor: Any) -> list[Callable[[Array], Any]]:
    """What turns the values in a tensor's memory into those that it shows, and back again."""
    return [step for step, is_due in ((np.conjugate, tensor.is_conj()), (np.negative, tensor.is_neg())) if is_due]


def _truncated_quotient(divisor: int, dividends: Array) -> Any:
    wide = dividends.astype(np.uint64 if dividends.dtype.kind == "u" else np.int64)  # The divisor must fit too.
    return (wide - np.fmod(wide, divisor)) // divisor


def _store(target: Array, values: Array, steps: list[Callable[[Array], Any]]) -> None:
    with np.errstate(all="ignore"):
        for step in steps:
            values = step(values)
    target[...] = values


def _run_each(steps: list[Callable[[], object]]) -> None:
    for step in steps:
        step()
