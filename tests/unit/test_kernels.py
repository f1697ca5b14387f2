"""The compiled reduction kernels on each instruction set that this CPU has, against NumPy."""

import contextlib
import functools
import math
import random
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from hcomm._ops.integers import exact_value, widen
from hcomm_proto.dtypes import reducible_dtype
from hcomm_proto.errors import InvalidArgumentError, NotSupportedError
from hcomm_proto.ops import REDUCTIONS as ALL_OPS
from hcomm_service.engine.kernel import Kernel, instruction_sets
from unit.kernel_oracle import (
    COMPLEXES,
    FLOATS,
    HALVES,
    INTEGERS,
    REDUCTIONS,
    averaged,
    divided,
    edge_pairs,
    edge_values,
    every_half,
    ordinary_values,
    parts,
    random_sources,
    reduced,
    scaled,
    with_overflow,
)

GUARD, GUARD_BYTES = 0xA5, 64
each_averaged_dtype = pytest.mark.parametrize("dtype", FLOATS + COMPLEXES, ids=str)
each_reduction = pytest.mark.parametrize(("dtype", "op"), REDUCTIONS, ids=str)


@pytest.fixture
def generator():
    return np.random.default_rng(1)


def assert_same_bits(actual, expected, context=""):
    assert actual.dtype == expected.dtype
    if actual.tobytes() != expected.tobytes():
        ours, theirs = (parts(values).view(f"u{parts(values).itemsize}") for values in (actual, expected))
        wrong = np.flatnonzero(ours != theirs)
        pytest.fail(f"{context}: {len(wrong)} differ. At {wrong[0]}, {ours[wrong[0]]:#x} is not {theirs[wrong[0]]:#x}")


class GuardedCopy:
    """A copy of an array's bytes, at a given distance past a 64-byte boundary, with guard bytes on both sides."""

    def __init__(self, values, misalignment_bytes):
        self._memory = np.full(values.nbytes + 2 * GUARD_BYTES + 64, GUARD, np.uint8)
        self._start = GUARD_BYTES + (misalignment_bytes - self._memory.ctypes.data) % 64
        self.bytes = self._memory[self._start : self._start + values.nbytes]
        self.bytes[:] = values.view(np.uint8)

    def assert_holds(self, expected, context):
        assert_same_bits(self.bytes.copy().view(expected.dtype), expected, context)
        guards = self._memory[: self._start].tobytes() + self._memory[self._start + expected.nbytes :].tobytes()
        assert guards == bytes([GUARD]) * len(guards), context


def check(sources, op, expected, call, *, aliased=None, second=None, misalignment_bytes=0):
    """Makes `call` on each instruction set, and returns what each call returned.

    `aliased` is the index of the source that is also the target. `second` is None, "cached" or "streamed".
    """
    returned = []
    for instruction_set in instruction_sets():
        context = f"{instruction_set}, {len(sources)} sources of {len(expected)}, {aliased=}, {second=}"
        copies = [GuardedCopy(source, misalignment_bytes * (index + 2)) for index, source in enumerate(sources)]
        unwritten = ~expected.view(np.uint8)
        target = GuardedCopy(unwritten, misalignment_bytes) if aliased is None else copies[aliased]
        second_target = GuardedCopy(unwritten, 0)
        options = {"second_target": second_target.bytes if second else None, "streams_second": second == "streamed"}
        kernel = Kernel(expected.dtype.name, op, instruction_set)
        returned.append(call(kernel, target.bytes, [copy.bytes for copy in copies], **options))
        target.assert_holds(expected, context)
        if second:
            second_target.assert_holds(expected, context)
        for copy, source in zip(copies, sources, strict=True):
            if copy is not target:
                copy.assert_holds(source, context)
    return returned


def check_reduce(sources, op, expected=None, **layout):
    check(sources, op, reduced(sources, op) if expected is None else expected, Kernel.reduce_buffers, **layout)


def check_average(sources, rank_count, *, is_last, is_scaled=None, **layout):
    """Returns the result, and whether it is scaled."""
    is_scaled = is_scaled or [False] * len(sources)
    expected, is_target_scaled = averaged(sources, is_scaled, rank_count, is_last)
    call = functools.partial(Kernel.average_buffers, is_scaled=is_scaled, rank_count=rank_count, is_last=is_last)
    assert set(check(sources, "avg", expected, call, **layout)) == {is_target_scaled}
    return expected, is_target_scaled


def random_layout(generator, source_count):
    return {
        "aliased": int(generator.integers(source_count)) if generator.random() < 0.5 else None,
        "second": (None, "cached", "streamed")[generator.integers(3)],
        "misalignment_bytes": int(generator.integers(64)),
    }


def test_the_fastest_instruction_set_that_linux_reports_is_chosen():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"}, "avx2": {"avx2", "f16c"}, "neon": {"asimd"}}
    expected = [*(name for name in needs if needs[name] <= flags), "portable"]
    assert instruction_sets() == expected
    assert Kernel("float32", "sum").instruction_set == expected[0]


def test_these_tests_cover_every_reduction_that_hcomm_accepts():
    accepted = set()
    for dtype in {*np.sctypeDict.values(), ml_dtypes.bfloat16}:
        for op in ALL_OPS:
            with contextlib.suppress(NotSupportedError):
                accepted.add((reducible_dtype(np.dtype(dtype).name, op), op))
    assert accepted == {*REDUCTIONS, *((dtype, "avg") for dtype in FLOATS + COMPLEXES)}


@each_reduction
def test_every_pair_of_edge_values(dtype, op):
    check_reduce(edge_pairs(dtype), op)


@each_reduction
def test_1_to_33_sources(generator, dtype, op):
    for source_count in range(1, 34):
        count = generator.integers(1, (5000 if source_count % 4 == 1 else 300) // dtype.itemsize)
        sources = random_sources(generator, dtype, op, source_count, count)
        check_reduce(sources, op, **random_layout(generator, source_count))


@each_reduction
def test_every_short_length_at_any_alignment(generator, dtype, op):
    for count in range(130 // dtype.itemsize + 1):
        for source_count in (2, (1, 3, 4)[count % 3]):
            sources = random_sources(generator, dtype, op, source_count, count)
            check_reduce(sources, op, **random_layout(generator, source_count))


@pytest.mark.parametrize("source_count", [64, 65, 1025, 4096])
def test_very_many_sources(generator, source_count):
    sources = ordinary_values(generator, FLOATS[2], (source_count, 601))
    check_reduce(sources, "sum", aliased=source_count - 1, second="streamed")
    check_average(with_overflow(sources, 550), source_count, is_last=True)


def test_the_order_is_that_of_the_manual(generator):
    x = ordinary_values(generator, FLOATS[2], (5, 1000))
    check_reduce(x[:3], "sum", (x[0] + x[2]) + x[1])
    check_reduce(x[:4], "sum", (x[0] + x[2]) + (x[1] + x[3]))
    check_reduce(x, "sum", ((x[0] + x[4]) + x[2]) + (x[1] + x[3]))


@pytest.mark.parametrize("op", ["sum", "prod", "min", "max"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_half_precision_pattern(generator, dtype, op):
    patterns = every_half(dtype)
    check_reduce([patterns], op)
    partners = [np.full_like(patterns, edge) for edge in edge_values(dtype)]
    partners += [np.roll(patterns, shift) for shift in (1, 3, 1 << 10, 1 << 15, (1 << 15) + 1)]
    partners += [generator.permutation(patterns) for _ in range(4)]
    for partner in partners:
        check_reduce([patterns, partner], op)
    check_reduce([partners[-1], patterns, *partners[-3:-1]], op)


@pytest.mark.parametrize("op", ["min", "max"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_of_two_zeros_float16_gives_the_left_and_the_others_the_right(dtype, op):
    left, right = np.array([[0.0, -0.0] * 40, [-0.0, 0.0] * 40], dtype)
    check_reduce([left, right], op, left if dtype == np.float16 else right)


@pytest.mark.parametrize("rank_count", [1, 2, 3, 7, 8, 257, 2049, 4096])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_half_precision_sum_is_divided_as_numpy_does(dtype, rank_count):
    result, _ = check_average([every_half(dtype)], rank_count, is_last=True)
    assert_same_bits(result, divided(every_half(dtype), rank_count))


@each_averaged_dtype
def test_an_average_is_the_sum_divided_once(generator, dtype):
    for source_count in range(1, 34):
        sources = ordinary_values(generator, dtype, (source_count, generator.integers(1, 1500)))
        layout = random_layout(generator, source_count)
        result, _ = check_average(sources, source_count, is_last=True, **layout)
        assert_same_bits(result, divided(reduced(sources, "sum"), source_count))
        result, is_scaled = check_average(sources, 40, is_last=False, **layout)
        assert_same_bits(result, reduced(sources, "sum"))
        assert not is_scaled


@pytest.mark.parametrize("is_last", [False, True])
@each_averaged_dtype
def test_averages_of_odd_values_and_scaled_sources(generator, dtype, is_last):
    for rank_count in (2, 3):
        check_average(edge_pairs(dtype), rank_count, is_last=is_last)
    for turn in range(140):
        source_count = 2 if turn < 20 else turn % 33 + 1
        count = turn // 2 if turn < 70 else generator.integers(5000 // dtype.itemsize)
        sources = random_sources(generator, dtype, "avg", source_count, count)
        is_scaled = (generator.random(source_count) < 0.5).tolist() if turn % 2 else None
        layout = random_layout(generator, source_count)
        check_average(sources, source_count + turn % 3, is_last=is_last, is_scaled=is_scaled, **layout)


@pytest.mark.parametrize("source_count", [2, 3, 4, 9])
@each_averaged_dtype
def test_an_overflow_scales_the_whole_partial_sum_and_changes_no_other_average(generator, dtype, source_count):
    ordinary = ordinary_values(generator, dtype, (source_count, 2503))
    for position in (0, 37, 1024, 2400, 2502):
        sources, others = with_overflow(ordinary, position), np.arange(2503) != position
        for layout in ({"aliased": 0, "second": "streamed"}, {"aliased": 1, "second": "cached"}, {}):
            sums, is_scaled = check_average(sources, 9, is_last=False, **layout)
            assert is_scaled
            assert np.isfinite(sums[position])
            assert_same_bits(sums[others], scaled(reduced(ordinary, "sum"), 9)[others])

            averages, _ = check_average(sources, source_count, is_last=True, **layout)
            assert float(averages[position].real) == pytest.approx(float(sources[0, position].real), rel=0.02)
            assert_same_bits(averages[others], divided(reduced(ordinary, "sum"), source_count)[others])


@each_averaged_dtype
def test_infinities_and_nans_do_not_cause_scaling(generator, dtype):
    sources = ordinary_values(generator, dtype, (3, 3000))
    sources[0, 5], sources[1, 1500], sources[:2, 2999] = np.inf, np.nan, (np.inf, -np.inf)
    sums, is_scaled = check_average(sources, 3, is_last=False)
    assert not is_scaled
    assert_same_bits(sums, reduced(sources, "sum"))
    assert_same_bits(check_average(sources, 3, is_last=True)[0], divided(sums, 3))


@each_averaged_dtype
def test_the_average_of_the_largest_numbers_is_finite_however_it_is_summed(dtype):
    largest = ml_dtypes.finfo(dtype).max
    values = np.array([largest, -largest] * 2, largest.dtype).view(dtype)
    for instruction_set in instruction_sets():
        kernel = Kernel(dtype.name, "avg", instruction_set)
        # Each step adds that many ranks to a running sum. Some sizes make every step round up.
        for step, rank_count in [*((1, count) for count in range(2, 34)), (3, 511), (5, 1021), (4095, 4096)]:
            total, is_scaled = values.copy().view(np.uint8), False
            for summed_count in range(1 + step, rank_count + 1, step):
                sources, flags = [total, *[values.view(np.uint8)] * step], [is_scaled, *[False] * step]
                is_scaled = kernel.average_buffers(
                    total, sources, flags, rank_count, is_last=summed_count == rank_count
                )
            ratios = parts(total.view(dtype)).astype(np.float64) / parts(values).astype(np.float64)
            # A long running sum of bfloat16 stops growing, so only the order of magnitude is sure.
            assert ((ratios > 0.5) & (ratios <= 1)).all(), (step, rank_count, ratios)


def test_sources_that_change_meanwhile_cause_no_stray_write(generator):
    dtype, stop = HALVES[0], threading.Event()
    ordinary = ordinary_values(generator, dtype, (6, 100_001))
    sources = ordinary.copy()

    def scribble():
        while not stop.is_set():
            for values in (np.inf, ordinary, 60_000, ordinary):
                sources[:] = values

    scribbler = threading.Thread(target=scribble)
    scribbler.start()
    try:
        for turn in range(60):
            target, second = GuardedCopy(ordinary[0], 1), GuardedCopy(ordinary[0], 0)
            kernel = Kernel(dtype.name, "avg", instruction_sets()[turn % len(instruction_sets())])
            some = sources[: 2 + turn % 5]
            options = {"is_last": turn >= 30, "second_target": second.bytes, "streams_second": True}
            kernel.average_buffers(target.bytes, some, [False] * len(some), 6, **options)
            target.assert_holds(second.bytes, turn)
            second.assert_holds(target.bytes, turn)
    finally:
        stop.set()
        scribbler.join()


def test_a_kernel_that_does_not_exist_is_refused():
    with pytest.raises(NotSupportedError, match="does not apply"):
        Kernel(INTEGERS[0].name, "avg")
    with pytest.raises(InvalidArgumentError, match="not a reduction"):
        Kernel("float32", "mean")
    with pytest.raises(ValueError, match="cannot run the instruction set 'mmx'"):
        Kernel("float32", "sum", "mmx")


def test_buffers_that_do_not_fit_are_refused():
    kernel, x = Kernel("float32", "avg"), np.zeros(4, np.float32)
    for message, call in [
        ("1 to 4096 sources", lambda: kernel.reduce_buffers(x, [])),
        ("1 to 4096 sources", lambda: kernel.reduce_buffers(x, [x] * 4097)),
        ("the target's 16 bytes", lambda: kernel.reduce_buffers(x, [x[:3]])),
        ("contiguous", lambda: kernel.reduce_buffers(x, [x[::-1]])),
        ("writable", lambda: kernel.reduce_buffers(bytes(16), [x])),
        ("whole number", lambda: kernel.reduce_buffers(bytearray(3), [bytes(3)])),
        ("aligned", lambda: kernel.reduce_buffers(x, [x], second_target=GuardedCopy(x, 32).bytes)),
        ("one flag for each", lambda: kernel.average_buffers(x, [x, x], [False], 2, is_last=True)),
        ("at least", lambda: kernel.average_buffers(x, [x], [False], 0, is_last=True)),
        ("cannot average", lambda: Kernel("int32", "sum").average_buffers(x, [x], [False], 1, is_last=True)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(("op", "function"), [("sum", sum), ("prod", math.prod)])
def test_a_128_bit_result_is_exact_or_marked_and_its_low_half_is_always_right(op, function):
    generator, kernel, marked = random.Random(1), Kernel("int128", op), 0
    for _ in range(3000):
        count = generator.randint(1, 9)
        bits_max = 130 if op == "sum" else 250 // count
        values = [
            generator.choice((1, -1)) * generator.getrandbits(generator.randint(0, bits_max)) for _ in range(count)
        ]
        result, exact = widen(0), function(values)
        kernel.reduce_buffers(result, map(widen, values))
        assert int(result["int128_low"][0]) == exact % 2**64, values
        try:
            assert exact_value(result) == exact, values
        except InvalidArgumentError:
            assert function(map(abs, values)) >= 2**126, values
            marked += 1
    assert 100 < marked < 2000
