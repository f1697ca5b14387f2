"""Test data, its layouts in memory, and what NumPy makes of it."""

import functools
import math

import numpy as np

_UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
_OFFSETS = 1_000_003
_MARGIN_BYTES = 64


@functools.cache
def _noise(length_bits):
    return np.frombuffer(np.random.default_rng(0).bytes(1 << length_bits), np.uint8)


def values(seed, shape, dtype=np.float32, op="sum"):
    """Data that differs by seed and by position. Up to 8 such arrays reduce to the same bits in any order."""
    dtype = np.dtype(dtype)
    count = int(np.prod(shape))
    start = seed * 7919 % _OFFSETS
    noise = _noise((_OFFSETS + count * dtype.itemsize).bit_length())[start:]
    is_float = dtype.name in ("float16", "bfloat16", "float32", "float64") and dtype.isnative
    if is_float and op == "prod":
        flat = np.array([1, -1, 2, -2, 0.5, -0.5, 1, 2], dtype)[noise[:count] & 7]
    elif is_float:
        flat = (noise[:count].view(np.int8) >> 3).astype(dtype)
    elif dtype in (np.complex64, np.complex128):
        flat = values(seed, 2 * count, f"f{dtype.itemsize // 2}").view(dtype)
    elif dtype == np.bool_:
        flat = noise[:count] > 127
    else:
        flat = (noise[: count * dtype.itemsize] | (op == "prod")).view(dtype)
    return flat.reshape(shape)


def reduced(arrays, op="sum"):
    with np.errstate(all="ignore"):
        return _averaged(arrays, reduced) if op == "avg" else functools.reduce(_UFUNCS[op], arrays)


def strictly_reduced(arrays, op="sum"):
    """In the order that docs/explanation/algorithms.md gives."""
    if op == "avg":
        return _averaged(arrays, strictly_reduced)
    left = list(arrays)
    while len(left) > 1:
        kept = 1 << (len(left) - 1).bit_length() - 1
        left = [functools.reduce(_UFUNCS[op], left[index::kept]) for index in range(kept)]
    return left[0]


@np.errstate(all="ignore")
def _averaged(arrays, add_up):
    """The sum, divided once. Where it overflows, the terms are first scaled down by a power of two."""
    total, scale = add_up(arrays), 0.5 ** (len(arrays) - 1).bit_length()
    scaled_total = add_up([(array * scale).astype(total.dtype) for array in arrays])
    averages = np.where(np.isfinite(total), total / len(arrays), scaled_total / (len(arrays) * scale))
    return averages.astype(total.dtype)


def assert_same(actual, expected):
    """The same shape, dtype and bits."""
    assert isinstance(actual, np.ndarray), f"{actual!r} is not an array"
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
        f"{actual.dtype}{actual.shape} should be {expected.dtype}{expected.shape}"
    )
    if not _have_same_bytes(actual, expected):
        ours, theirs = (np.frombuffer(array.tobytes(), f"V{array.itemsize}") for array in (actual, expected))
        wrong = np.flatnonzero(ours != theirs)
        raise AssertionError(
            f"{len(wrong)} of {actual.size} {actual.dtype} elements differ, from index {wrong[0]} to {wrong[-1]}: "
            f"{actual.flat[wrong[:5]]} should be {expected.flat[wrong[:5]]}"
        )


def _have_same_bytes(first, second):
    if first.nbytes < 1 << 16 or not (first.flags.c_contiguous and second.flags.c_contiguous):
        return first.tobytes() == second.tobytes()
    # Copying large arrays takes longer than comparing them.
    word = f"u{math.gcd(first.nbytes, 8)}"
    return np.array_equal(*(array.reshape(-1).view(np.uint8).view(word) for array in (first, second)))


# Each gives an array of `shape`, from a function that gives a contiguous array of any shape.
LAYOUTS = {
    "plain": lambda make, shape: make(shape),
    "column": lambda make, shape: make((*shape, 2))[..., 1],
    "transposed": lambda make, shape: make((*shape[::-1], 2))[..., 0].T,
    "fortran": lambda make, shape: make(shape[::-1]).T,
    "reversed": lambda make, shape: np.flip(make(shape)),
    "alternate_rows": lambda make, shape: make((2 * shape[0], *shape[1:]))[::2],
    "unaligned": lambda make, shape: make(shape, skipped_bytes=1),
}


class Framed:
    """An array in some layout, amid bytes that nothing may touch."""

    def __init__(self, content, layout="plain", allocate=np.empty):
        self._layout = LAYOUTS[layout]
        self._like = content
        spread = 1 if layout in ("plain", "fortran", "reversed", "unaligned") else 2
        self._memory = allocate(spread * content.nbytes + 2 * _MARGIN_BYTES, np.uint8)
        self._memory[:] = 0xA5
        self.array = self._view(self._memory)
        self.array[...] = content

    def assert_holds(self, expected):
        assert_same(self.array, expected.reshape(self.array.shape))
        if self._layout is LAYOUTS["plain"]:  # The same check, without two more copies of a large array.
            memory = np.concatenate([self._memory[:_MARGIN_BYTES], self._memory[-_MARGIN_BYTES:]])
        else:
            memory = self._memory.copy()
            self._view(memory)[...] = self._view(np.full_like(memory, 0xA5))
        assert (memory == 0xA5).all(), "the array's neighbours were overwritten"

    def _view(self, memory):
        def make(shape, skipped_bytes=0):
            return np.ndarray(shape, self._like.dtype, memory, _MARGIN_BYTES + skipped_bytes)

        return self._layout(make, self._like.shape)


def rows_of(shape):
    """The number of rows, and the shape of one."""
    rows, *row = (shape,) if isinstance(shape, int) else shape
    return rows, tuple(row)
