"""The arrays of one operation under measurement, and what they must hold afterwards.

An array is made of parts, as `part_counts` has them. Each part repeats a random pattern of its own, so any rank can
work out the right result cheaply. The values are small integers: a reduction is exact in any order, in every dtype.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hcomm_proto.ops import REDUCING_OPS, SCAN_OPS, Op, part_counts

Array = NDArray[Any]

SEND_RECV = "send_recv"  # Each rank sends to the next one, round a ring.
# Each is measured on the same parts as its even form, so the two can be compared.
UNEVEN = {"gather_v": Op.GATHER, "scatter_v": Op.SCATTER}
OPERATIONS = (*(op.value for op in Op), *UNEVEN, SEND_RECV)
REDUCTIONS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
# NumPy's name for each name that a user may give.
DTYPES = {
    **{f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"{kind}{bits}": f"float{bits}" for kind in ("fp", "float") for bits in (16, 32, 64)},
    **dict.fromkeys(("bfp16", "bfloat16"), "bfloat16"),
}

PATTERN_LENGTH = 8191  # A prime, so that a chunk in the wrong place cannot line up with it.
ROWS_PER_BLOCK = 32  # Patterns compared at a time: a check takes little memory.


class Workload:
    """One rank's share of `op`. `nbytes` is the size of the largest array, rounded to whole elements in every part."""

    def __init__(
        self,
        op: str,
        nbytes: int,
        dtype: np.dtype[Any],
        rank: int,
        size: int,
        *,
        root: int = 0,
        reduction: str = "sum",
        in_place: bool = False,
        allocate: Callable[[int, np.dtype[Any]], Array] = np.empty,
    ) -> None:
        self.op, self.is_uneven = UNEVEN.get(op, op), op in UNEVEN
        self.dtype, self.rank, self.size, self.root, self.reduction = dtype, rank, size, root, reduction
        self._input_parts, output_parts = self._part_counts(rank)
        most_parts = max(self._part_counts(root))
        self._part_length = max(1, nbytes // (dtype.itemsize * most_parts)) if most_parts else 0
        self.part_bytes = self._part_length * dtype.itemsize
        self.nbytes = self.part_bytes * most_parts
        # Either array is empty on a rank that has no such side.
        self.input = allocate(self._input_parts * self._part_length, dtype)
        self.output = self.input if in_place else allocate(output_parts * self._part_length, dtype)
        self.expected: list[Array] = []  # The pattern of each output part.

    def fill(self, seed: int) -> None:
        """Give the input new values, and the output values that are all wrong. Every rank passes the same `seed`."""
        self.expected = self._results(functools.partial(self._pattern, seed)) if self.output.size else []
        if self.output is not self.input:
            for index, pattern in enumerate(self.expected):
                _repeat_into(self._part(self.output, index), ~_bits(pattern))
        for index in range(self._input_parts):
            _repeat_into(self._part(self.input, index), _bits(self._pattern(seed, self.rank, index)))

    def is_correct(self) -> bool:
        """Whether every bit of the output is right."""
        return all(_repeats(self._part(self.output, i), _bits(pattern)) for i, pattern in enumerate(self.expected))

    def _part_counts(self, rank: int) -> tuple[int, int]:
        return (1, 1) if self.op == SEND_RECV else part_counts(Op(self.op), rank, self.size, self.root)

    def _part(self, array: Array, index: int) -> Array:
        return _bits(array[index * self._part_length : (index + 1) * self._part_length])

    def _pattern(self, seed: int, rank: int, part: int) -> Array:
        random = np.random.default_rng([seed, rank, part])
        length = min(self._part_length, PATTERN_LENGTH)
        magnitudes = random.integers(1, max(1, 64 // self.size), length, endpoint=True)
        if self.reduction == "prod":
            magnitudes[np.arange(length) % self.size != rank] = 1
        values: Array = magnitudes * random.choice([-1, 1], length)
        return values.astype(self.dtype)

    def _results(self, pattern: Callable[[int, int], Array]) -> list[Array]:
        if self.op == SEND_RECV:
            return [pattern((self.rank - 1) % self.size, 0)]
        part = self.rank if self.op in (Op.SCATTER, Op.REDUCE_SCATTER, Op.ALL_TO_ALL) else 0
        if self.op in (Op.BROADCAST, Op.SCATTER):
            return [pattern(self.root, part)]
        from_each_rank = [pattern(rank, part) for rank in range(self.size)]
        if self.op in SCAN_OPS:
            from_each_rank = from_each_rank[: self.rank + (self.op == Op.SCAN)] or [self._identity(from_each_rank[0])]
        if self.op in REDUCING_OPS:
            return [functools.reduce(REDUCTIONS[self.reduction], from_each_rank)]
        return from_each_rank

    def _identity(self, like: Array) -> Array:
        limits = np.iinfo(self.dtype) if self.dtype.kind in "iu" else None
        least, most = (limits.min, limits.max) if limits else (-np.inf, np.inf)
        return np.full_like(like, {"sum": 0, "prod": 1, "min": most, "max": least}[self.reduction])


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _rows_and_tail(part: Array, length: int) -> tuple[Array, Array]:
    whole = len(part) - len(part) % length
    return part[:whole].reshape(-1, length), part[whole:]


def _repeat_into(part: Array, pattern: Array) -> None:
    rows, tail = _rows_and_tail(part, len(pattern))
    rows[:] = pattern
    tail[:] = pattern[: len(tail)]


def _repeats(part: Array, pattern: Array) -> bool:
    rows, tail = _rows_and_tail(part, len(pattern))
    blocks = (rows[start : start + ROWS_PER_BLOCK] for start in range(0, len(rows), ROWS_PER_BLOCK))
    return np.array_equal(tail, pattern[: len(tail)]) and all((block == pattern).all() for block in blocks)
