"""Each reduction on each dtype, and the promises about bits."""

import hashlib

import numpy as np
import pytest

import hcomm
from harness import Checker, Setup, assert_same, covering_setups, each_path, raises, reduced, setups, values
from harness.arrays import strictly_reduced
from harness.checker import REDUCING
from harness.dtypes import COMPLEXES, FLOATS, INTEGERS

SMALLEST_BUFFER = {"buffer_size": 64 << 10}
REDUCTIONS = ("sum", "prod", "min", "max", "avg", "band", "bor", "bxor")
SUPPORTED = {
    **dict.fromkeys(INTEGERS, ("sum", "prod", "min", "max", "band", "bor", "bxor")),
    **dict.fromkeys(FLOATS, ("sum", "prod", "min", "max", "avg")),
    **dict.fromkeys(COMPLEXES, ("sum", "avg")),
    np.dtype(bool): ("min", "max", "band", "bor", "bxor"),
}
ALL_REDUCE_ALGORITHMS = (
    "auto",
    "one_shot",
    "flat",
    "two_shot",
    "ring",
    "recursive_doubling",
    "halving_doubling",
    "nhr",
)


def rounding(seed, count, dtype):
    """Values whose sum and product depend on the order."""
    generator = np.random.default_rng(seed)
    return (generator.uniform(-2, 2, count) * generator.choice([0.3, 1, 3], count)).astype(dtype)


def assert_same_but_for_nan_payloads(actual, expected):
    assert_same(np.isnan(actual), np.isnan(expected))
    assert_same(actual[~np.isnan(actual)], expected[~np.isnan(expected)])


def reduce_every_dtype(comm):
    checker = Checker(comm)
    for dtype, supported in SUPPORTED.items():
        for op in REDUCTIONS:
            if op in supported:
                checker.check(7, dtype, REDUCING, op)
                checker.check(70_000 // dtype.itemsize + 1, dtype, ["all_reduce"], op)
            else:
                with raises(hcomm.NotSupportedError, op, dtype):
                    comm.all_reduce(np.ones(3, dtype), op=op)


@setups(Setup(1), Setup(2, "shm"), Setup(3, "tcp"), Setup(2, "grpc"), Setup(3, "shm", "mixed"))
def test_each_reduction_matches_numpy_or_is_refused(cluster, setup):
    cluster.run(reduce_every_dtype, setup)


def reduce_every_half(comm):
    patterns = np.arange(1 << 16, dtype=np.uint16)
    for dtype in FLOATS[:2]:
        for partners in (np.random.default_rng(1).permutation(patterns), np.roll(patterns, 3)):
            xs = [patterns.view(dtype), partners.view(dtype)]
            for op in SUPPORTED[dtype]:
                result = comm.all_reduce(xs[comm.rank].copy(), op=op)
                expected = reduced(xs, op)
                if op in ("min", "max"):  # Either zero will do.
                    result[result == 0] = expected[expected == 0] = 0
                assert_same_but_for_nan_payloads(result, expected)


@setups(Setup(2), Setup(2, hosting="unix"))
def test_half_precision_is_right_for_every_bit_pattern_and_warns_of_nothing(cluster, setup):
    job = cluster.start(reduce_every_half, setup)
    job.results()
    assert "Warning" not in cluster.output()


def average(comm):
    for dtype in FLOATS:
        # Divided first, the least number would round to zero.
        least = np.ones(9000, f"u{dtype.itemsize}").view(dtype)
        assert_same(comm.all_reduce(least.copy(), op="avg"), least)
        assert_same(comm.reduce_scatter(least, op="avg"), least[: 9000 // comm.size])


@each_path
def test_avg_divides_once_at_the_end(cluster, setup):
    cluster.run(average, setup, config=SMALLEST_BUFFER)


def fold_strictly(comm, counts):
    rank, size = comm.rank, comm.size
    for turn, count in enumerate(counts):
        for dtype, op in zip(FLOATS, np.roll(["sum", "prod", "avg", "sum"], turn).tolist(), strict=True):
            xs = [rounding([seed, count], count * size, dtype) for seed in range(size)]
            expected = strictly_reduced(xs, op)
            if size > 2 and count > 100:
                assert expected.tobytes() != reduced(xs, op).tobytes()
            assert_same(comm.all_reduce(xs[rank].copy(), op=op), expected)
            assert_same(comm.reduce_scatter(xs[rank], op=op), np.split(expected, size)[rank])
            on_root = comm.reduce(xs[rank].copy(), op=op, root=turn % size)
            if rank == turn % size:
                assert_same(on_root, expected)


@covering_setups
def test_strict_folds_in_the_documented_order(cluster, setup):
    cluster.run(fold_strictly, setup, [1, 12_000], config={"strict": True, "buffer_size": 2 << 20})


@pytest.mark.parametrize("algorithm", [*ALL_REDUCE_ALGORITHMS, "tree", "pipeline"])
def test_strict_holds_whatever_the_algorithm_and_the_rounds(cluster, algorithm):
    cluster.run(fold_strictly, Setup(5), [3, 701], config={"strict": True, "algorithm": algorithm, **SMALLEST_BUFFER})


def test_the_oracle_folds_as_the_manual_says():
    x = [rounding(seed, 1000, np.float32) for seed in range(5)]
    assert_same(strictly_reduced(x[:3]), (x[0] + x[2]) + x[1])
    assert_same(strictly_reduced(x[:4]), (x[0] + x[2]) + (x[1] + x[3]))
    assert_same(strictly_reduced(x), ((x[0] + x[4]) + x[2]) + (x[1] + x[3]))


@pytest.mark.parametrize("oracle", [reduced, strictly_reduced])
def test_the_oracles_average_does_not_overflow(oracle):
    xs = [np.array([60_000, -60_000, 3, np.inf], np.float16), np.array([40_000, -60_000, 4, 1], np.float16)]
    assert_same(oracle(xs, "avg"), np.array([50_000, -60_000, 3.5, np.inf], np.float16))


def with_oddities(seed, count, dtype):
    """Among them zeros of both signs, infinities, and NaNs whose payloads and signs differ by rank."""
    x = rounding(seed, count, dtype)
    kinds = np.random.default_rng([seed, 1]).integers(0, 12, count)
    kinds[0] = 0
    for kind, oddity in enumerate([np.nan * (-1) ** seed, 0.0, -0.0, np.inf, -np.inf]):
        x[kinds == kind] = oddity
    x.view(f"u{x.itemsize}")[kinds == 0] |= seed + 1
    x[1::4] = (0.0, -0.0)[seed % 2]
    return x


def digest_results(comm, counts):
    digests = []
    for count in counts:
        for dtype in FLOATS:
            xs = [with_oddities(seed, count, dtype) for seed in range(comm.size)]
            for op in ("sum", "prod", "min", "max"):
                # NumPy's loops treat NaNs differently by stride and alignment, so those differ by rank.
                x = [np.empty(count, dtype), np.empty(2 * count, dtype)[::2], comm.empty(count + 1, dtype)[1:]]
                x = x[comm.rank % 3]
                x[:] = xs[comm.rank]
                comm.all_reduce(x, op=op)
                if op in ("min", "max"):
                    assert np.array_equal(x, reduced(xs, op), equal_nan=True)
                digests.append((count, dtype.name, op, hashlib.sha256(x.tobytes()).hexdigest()))
    return digests


@pytest.mark.parametrize("algorithm", ALL_REDUCE_ALGORITHMS)
@setups(Setup(2), Setup(5, "mixed"))
def test_all_ranks_get_the_same_bits_and_nan_wins(cluster, setup, algorithm):
    first, *others = cluster.run(digest_results, setup, [1, 1031], config={"algorithm": algorithm})
    assert others == [first] * len(others)


def test_every_run_gives_the_same_bits_however_it_is_hosted(cluster):
    runs = [
        cluster.run(digest_results, Setup(3, hosting=hosting), [37, 20_011], config={"buffer_size": 256 << 10})
        for hosting in ("embedded", "embedded", "unix", "mixed")
    ]
    assert runs == [[runs[0][0]] * 3] * 4


def reduce_swapped_bytes(comm):
    for dtype in (">f4", ">i8"):
        x = values(comm.rank, 5, np.int8).astype(dtype)
        with raises(hcomm.NotSupportedError, dtype):
            comm.all_reduce(x)
        assert_same(x, values(comm.rank, 5, np.int8).astype(dtype))
    return comm.all_reduce(1)


def test_a_reduction_in_the_other_byte_order_is_refused(cluster):
    assert cluster.run(reduce_swapped_bytes, Setup(3, hosting="mixed")) == [3] * 3
