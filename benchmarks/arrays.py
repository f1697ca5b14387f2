"""The arrays that a rank's timed calls work on, and the check of every bit of their results."""

import functools
import math
from typing import Any

import numpy as np

from benchmarks.contenders import Cell
from benchmarks.libraries import Library, Names
from hcomm.cli.workload import SEND_RECV, Workload
from hcomm_proto.dtypes import find_dtype

_SUMS_PER_ARRAY_MAX = 200


def make_workload(library: Library, cell: Cell) -> Workload:
    op, dtype = SEND_RECV if cell.op in ("halo", "exchange") else cell.op, find_dtype(cell.dtype)
    in_place = op == "all_reduce"
    return Workload(op, cell.nbytes, dtype, library.rank, library.size, in_place=in_place, allocate=library.empty)


def for_cell(library: Library, cell: Cell) -> "Arrays":
    return {"all_reduce": SummedArrays, "halo": HaloArrays}.get(cell.op, Arrays)(library, cell)


class Arrays:
    """An input and an output, which every call of a turn uses."""

    def __init__(self, library: Library, cell: Cell) -> None:
        self._library, self._work = library, make_workload(library, cell)
        x, out = (library.wrap(array) if array.size else None for array in (self._work.input, self._work.output))
        # What a library's statement may use.
        self.names: Names = {
            "x": out if cell.op == "broadcast" and library.rank else x,
            "out": out,
            "left": (library.rank - 1) % library.size,
            "right": (library.rank + 1) % library.size,
        }

    def fill(self, seed: int, calls: int) -> list[Any]:
        """Start from new values, and give the `x` of each call to make. That may be a few more than `calls`."""
        self._work.fill(seed)
        return [self.names["x"]] * calls

    def is_correct(self) -> bool:
        return self._work.is_correct()


class HaloArrays(Arrays):
    """The message to the left is a second workload, on a ring that is numbered backwards."""

    def __init__(self, library: Library, cell: Cell) -> None:
        super().__init__(library, cell)
        rank = -library.rank % library.size
        self._leftward = Workload(
            SEND_RECV, cell.nbytes, find_dtype(cell.dtype), rank, library.size, allocate=library.empty
        )
        self.names["x_leftward"] = library.wrap(self._leftward.input)
        self.names["out_leftward"] = library.wrap(self._leftward.output)

    def fill(self, seed: int, calls: int) -> list[Any]:
        self._leftward.fill(2 * seed + 1)
        return super().fill(2 * seed, calls)

    def is_correct(self) -> bool:
        return super().is_correct() and self._leftward.is_correct()


class SummedArrays(Arrays):
    """An all-reduce in place feeds on its own result, so the last result shows a fault in any call.

    The sums grow until they would be rounded. Before that the calls move on to a copy of the first array, so that a
    turn of any length needs no pause for refilling.
    """

    def __init__(self, library: Library, cell: Cell) -> None:
        super().__init__(library, cell)
        self._room = self._copies = np.empty((0, self._work.input.size), self._work.dtype)

    def fill(self, seed: int, calls: int) -> list[Any]:
        work = self._work
        work.fill(seed)
        total = work.expected[0].astype(np.float64)
        array_count = math.ceil(calls / _exact_sums(int(np.abs(total).max()), work.size, work.dtype))
        calls_per_array = math.ceil(calls / array_count)
        work.expected = [(total * float(work.size ** (calls_per_array - 1))).astype(work.dtype)]
        if len(self._room) < array_count - 1:
            self._room = self._library.empty(array_count * work.input.size, work.dtype).reshape(array_count, -1)
        self._copies = self._room[: array_count - 1]
        self._copies[:] = work.input
        return [x for x in map(self._library.wrap, [work.input, *self._copies]) for _ in range(calls_per_array)]

    def is_correct(self) -> bool:
        bits = f"u{self._work.dtype.itemsize}"
        return super().is_correct() and bool((self._copies.view(bits) == self._work.input.view(bits)).all())


@functools.cache
def _exact_sums(largest_total: int, size: int, dtype: np.dtype) -> int:
    """How many all-reduces in a row stay exact, if the first gives whole numbers of up to `largest_total`."""
    # Every partial sum of the next call is one of these multiples of an element.
    partial_sums = np.outer(np.arange(largest_total + 1), np.arange(1, size + 1))
    calls, scale = 1, 1
    with np.errstate(over="ignore", invalid="ignore"):
        while calls < _SUMS_PER_ARRAY_MAX and _is_exact(partial_sums, scale, dtype):
            calls, scale = calls + 1, scale * size
    return calls


def _is_exact(whole_numbers: np.ndarray, scale: int, dtype: np.dtype) -> bool:
    odd_factor = scale // (scale & -scale)
    fits_float64 = int(whole_numbers.max()) * odd_factor < 2**53 and scale < 2**500
    scaled = whole_numbers * float(scale)
    return fits_float64 and np.array_equal(scaled.astype(dtype), scaled)
