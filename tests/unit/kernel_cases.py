"""The cases that native/check_kernels.c runs in an emulator, with NumPy's answers."""

import re
import struct

import numpy as np

from unit import kernel_oracle as oracle


def _encoded(sources, op, expected, is_scaled=(), rank_count=0, is_last=False, is_target_scaled=False):
    names = (expected.dtype.name.encode(), op.encode())
    header = struct.pack("<16s8s5I", *names, len(sources), len(expected), rank_count, is_last, is_target_scaled)
    flags = bytes(is_scaled or len(sources))
    return b"".join([header, flags, *(source.tobytes() for source in sources), expected.tobytes()])


def _reduction(sources, op):
    return _encoded(sources, op, oracle.reduced(sources, op))


def _average(sources, rank_count, is_last, is_scaled=None):
    is_scaled = is_scaled or [False] * len(sources)
    expected, is_target_scaled = oracle.averaged(sources, is_scaled, rank_count, is_last)
    return _encoded(sources, "avg", expected, is_scaled, rank_count, is_last, is_target_scaled)


def _shapes(generator, dtype):
    """Numbers of sources and of elements: tails alone, whole registers with tails, and more than one block."""
    yield from ((2, count) for count in range(5))
    for source_count in (1, 2, 3, 4):
        yield from ((source_count, size_bytes // dtype.itemsize) for size_bytes in (63, 256, 319))
    yield 6, 2200 // dtype.itemsize
    for source_count in generator.integers(5, 34, 3).tolist():
        yield source_count, generator.integers(200) // dtype.itemsize


def _cases(generator):
    for dtype, op in oracle.REDUCTIONS:
        yield _reduction(oracle.edge_pairs(dtype), op)
        for shape in _shapes(generator, dtype):
            yield _reduction(oracle.random_sources(generator, dtype, op, *shape), op)

    for dtype in oracle.HALVES:
        patterns = oracle.every_half(dtype)
        for op in ("sum", "prod", "min", "max"):
            yield _reduction([patterns, generator.permutation(patterns)], op)
        yield _reduction([patterns, np.roll(patterns, 3)], "sum")
        yield from (_average([patterns], rank_count, True) for rank_count in (3, 4))

    for dtype in oracle.FLOATS + oracle.COMPLEXES:
        for is_last in (False, True):
            yield _average(oracle.edge_pairs(dtype), 2, is_last)
            for source_count, count in _shapes(generator, dtype):
                ordinary = oracle.ordinary_values(generator, dtype, (source_count, count))
                odd = oracle.random_sources(generator, dtype, "avg", source_count, count)
                yield _average(ordinary, source_count, is_last)
                yield _average(odd, source_count + 1, is_last)
                yield _average(odd, source_count, is_last, [True] + [False] * (source_count - 1))
                if count:
                    yield _average(oracle.with_overflow(ordinary, generator.integers(count)), source_count, is_last)


def wrong_answers(run, folder):
    """Runs every case with `run`, a function of emulation.py. Returns the wrong answers of each instruction set."""
    cases = list(_cases(np.random.default_rng(1)))
    (folder / "cases.bin").write_bytes(b"".join(cases))
    output = run("check_kernels.c", folder)
    finished = re.findall(rf"(\w+) ran {len(cases)} cases", output)
    return {name: re.findall(rf"{name} is wrong: (.*)", output) for name in finished}
