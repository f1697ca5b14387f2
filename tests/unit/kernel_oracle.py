"""Inputs for the reduction kernels, and the bits that NumPy says they must give."""

import ml_dtypes
import numpy as np

from harness.dtypes import BFLOAT16

INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
HALVES = [np.dtype(np.float16), BFLOAT16]
FLOATS = [*HALVES, np.dtype(np.float32), np.dtype(np.float64)]
COMPLEXES = [np.dtype(np.complex64), np.dtype(np.complex128)]
# Every dtype with each of its reductions but "avg", which applies to FLOATS and COMPLEXES.
REDUCTIONS = [
    *((dtype, op) for dtype in INTEGERS for op in ("sum", "prod", "min", "max", "band", "bor", "bxor")),
    *((dtype, op) for dtype in FLOATS for op in ("sum", "prod", "min", "max")),
    *((dtype, "sum") for dtype in COMPLEXES),
    *((np.dtype(bool), op) for op in ("min", "max", "band", "bor", "bxor")),
]
_UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def real_dtype(dtype):
    return np.empty(0, dtype).real.dtype


def parts(values):
    """A view in which each complex number is two reals."""
    return values.view(real_dtype(values.dtype))


def edge_values(dtype):
    """Zeros, subnormals, the ends of the range, infinities and NaNs, of both signs. Real for a complex dtype."""
    dtype = real_dtype(dtype)
    if dtype.kind == "b":
        return np.uint8([0, 0, 1, 2, 128, 255]).view(dtype)
    if dtype in INTEGERS:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([0, 1, 2, least, least + 1, most // 2, most // 2 + 1, most - 1, most], dtype)
    unsigned, sign = f"u{dtype.itemsize}", 1 << 8 * dtype.itemsize - 1
    normal = 1 << ml_dtypes.finfo(dtype).nmant
    one, infinity, nan = np.array([1, np.inf, np.nan], dtype).view(unsigned).tolist()
    bits = [0, 1, 3, normal - 1, normal, one - 1, one, one + 1, infinity - normal, infinity - 1, infinity]
    bits += [infinity + 1, nan, sign - 1]
    return np.array(bits + [sign | pattern for pattern in bits], unsigned).view(dtype)


def edge_pairs(dtype):
    """Two sources in which each edge value meets each. A complex dtype has each pair of them as its parts."""
    values = edge_values(dtype)
    if dtype in COMPLEXES:
        values = np.stack(np.meshgrid(values, values), axis=-1).ravel().view(dtype)
        return [np.tile(values, 3), np.concatenate([values, values[::-1], np.full_like(values, complex(-0.0, -0.0))])]
    return [np.repeat(values, len(values)), np.tile(values, len(values))]


def every_half(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(dtype)


def with_overflow(sources, position):
    """A copy in which the sum at one position overflows."""
    sources = sources.copy()
    sources[:, position] = 0.75 * float(ml_dtypes.finfo(sources.dtype).max)
    return sources


def ordinary_values(generator, dtype, shape):
    """Floating values whose sum and product depend on the order, and do not overflow."""
    *rows, count = shape
    reals = generator.uniform(-2, 2, (*rows, count * (2 if dtype in COMPLEXES else 1)))
    return reals.astype(real_dtype(dtype)).view(dtype)


def random_sources(generator, dtype, op, source_count, count):
    """One row for each source. Odd values are rare enough that many sources do not make every result the same."""
    shape = (source_count, count * dtype.itemsize)
    any_bits = generator.integers(0, 256, shape, np.uint8)
    if dtype in FLOATS + COMPLEXES:
        sources = ordinary_values(generator, dtype, (source_count, count))
    elif op in ("band", "bor") or dtype.kind == "b":
        sources = np.full(shape, 255 if op in ("band", "min") else 0, np.uint8).view(dtype)
    else:
        sources = any_bits.view(dtype) | dtype.type(op == "prod")  # Even factors would soon make a product zero.
    reals = parts(sources)
    for odd_values in (any_bits.view(reals.dtype), generator.choice(edge_values(dtype), reals.shape)):
        np.copyto(reals, odd_values, where=generator.random(reals.shape) < 0.3 / source_count)
    return sources


def with_canonical_nans(values):
    values = values.copy()
    if values.dtype in FLOATS + COMPLEXES:
        parts(values)[np.isnan(parts(values))] = np.nan
    return values


def _combine(op, left, right):
    result = _UFUNCS[op](left, right)
    if op in ("min", "max") and left.dtype in FLOATS[2:]:
        # Which of two zeros NumPy gives depends on the CPU. The kernels give everywhere what it gives on x86-64.
        np.copyto(result, right, where=left == right)
    return result


@np.errstate(all="ignore")
def reduced(sources, op):
    """In the strict order of docs/explanation/algorithms.md."""
    values = list(sources)
    while len(values) > 1:
        kept = 1 << (len(values) - 1).bit_length() - 1
        for index in range(kept, len(values)):
            values[index - kept] = _combine(op, values[index - kept], values[index])
        del values[kept:]
    return with_canonical_nans(values[0])


@np.errstate(all="ignore")
def divided(sums, divisor):
    # A half-precision dtype cannot hold every divisor exactly.
    quotients = np.divide(sums, divisor, dtype=np.float32 if sums.dtype in HALVES else None)
    return with_canonical_nans(quotients.astype(sums.dtype))


def overflow_scale(dtype, rank_count):
    precision_bits = ml_dtypes.finfo(dtype).nmant + 1
    return 2.0 ** -((rank_count - 1).bit_length() + (rank_count > 2**precision_bits))


@np.errstate(all="ignore")
def scaled(values, rank_count):
    reals = parts(values)
    return (reals.astype(np.float64) * overflow_scale(reals.dtype, rank_count)).astype(reals.dtype).view(values.dtype)


@np.errstate(all="ignore")
def averaged(sources, is_scaled, rank_count, is_last):
    """What one step of an average writes, and whether that is scaled."""
    dtype = sources[0].dtype
    all_scaled = [x if flag else scaled(x, rank_count) for x, flag in zip(sources, is_scaled, strict=True)]
    plain_sums, scaled_sums = parts(reduced(sources, "sum")), parts(reduced(all_scaled, "sum"))
    needs_scaling = ~np.isfinite(plain_sums) | any(is_scaled)
    sums = np.where(needs_scaling, scaled_sums, plain_sums)
    if is_last:
        averages = parts(divided(sums.view(dtype), rank_count))
        of_scaled = parts(divided(sums.view(dtype), rank_count * overflow_scale(sums.dtype, rank_count)))
        np.copyto(averages, of_scaled, where=needs_scaling)
        largest = np.copysign(ml_dtypes.finfo(sums.dtype).max, averages)
        np.copyto(averages, largest, where=np.isinf(averages) & np.isfinite(sums))
        return averages.view(dtype), False
    if any(is_scaled) or (needs_scaling & np.isfinite(scaled_sums)).any():
        return np.where(needs_scaling, scaled_sums, scaled(plain_sums, rank_count)).view(dtype), True
    return sums.view(dtype), False
