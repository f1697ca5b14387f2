"""Reductions of Python ints give the exact result, or an error."""

import functools
import operator

import numpy as np

import hcomm
from harness import Setup, each_hosting, raises, setups

FUNCTIONS = {"sum": operator.add, "prod": operator.mul, "min": min, "max": max}
BITWISE = {"band": operator.and_, "bor": operator.or_, "bxor": operator.xor}


def hard_values(size):
    """Lists of each rank's value, round the bounds at which the way to reduce them changes."""
    for edge in (2**61 // size**2, 2**62 // size, 2**63, 3**500):
        for value in (edge - 1, edge, edge + 1, -edge, -edge - 1):
            yield [value] * size
            yield [value if rank == size - 1 else rank + 1 for rank in range(size)]
            yield [(-1) ** rank * value + rank for rank in range(size)]


def reduce_exactly(comm):
    for xs in hard_values(comm.size):
        for op, function in FUNCTIONS.items():
            result = comm.all_reduce(xs[comm.rank], op=op)
            assert (type(result), result) == (int, functools.reduce(function, xs)), (op, xs)
        for op in ("sum", "prod"):
            expected = functools.reduce(FUNCTIONS[op], xs) if comm.rank == comm.size - 1 else None
            assert comm.reduce(xs[comm.rank], op=op, root=comm.size - 1) == expected, (op, xs)
    for xs in ([5 * rank - 3 for rank in range(comm.size)], [-(3 ** (50 + rank)) for rank in range(comm.size)]):
        for op, function in BITWISE.items():
            assert comm.all_reduce(xs[comm.rank], op=op) == functools.reduce(function, xs)
    assert comm.all_reduce(comm.rank << 10**7) >> 10**7 == sum(range(comm.size))
    assert comm.stream().all_reduce(2**63 + comm.rank).wait() == sum(2**63 + rank for rank in range(comm.size))


@setups(Setup(1), Setup(2), Setup(4, "tcp"), Setup(3, hosting="unix"))
def test_python_ints_of_any_size_are_reduced_exactly(cluster, setup):
    cluster.run(reduce_exactly, setup)


def mix_kinds(comm):
    kind = np.int64 if comm.rank else int
    for value, op, exact in [(5, "sum", 15), (2**62, "sum", 3 * 2**62), (2**22, "prod", 2**66), (-4, "min", -4)]:
        wrapped = getattr(np, op)(np.full(3, value))
        result = comm.all_reduce(kind(value), op=op)
        assert (type(result), result) == (kind, wrapped if comm.rank else exact)
        assert comm.reduce(kind(value), op=op) == (None if comm.rank else exact)
    assert comm.all_reduce(np.array([comm.rank]) if comm.rank else 10) == 13


@each_hosting
def test_ranks_may_mix_python_ints_with_int64_which_wraps(cluster, setup):
    cluster.run(mix_kinds, setup)


def overflow_an_output(comm):
    out = np.zeros(1, np.int64)
    assert comm.all_reduce(2**61 + comm.rank, out=out) is out
    with raises(hcomm.InvalidArgumentError, "cannot hold"):
        comm.all_reduce(2**62, out=out)
    assert out.tolist() == [3 * 2**61 + 3]
    assert comm.all_reduce(1) == 3


def test_a_result_that_out_cannot_hold_is_refused_on_every_rank(cluster):
    cluster.run(overflow_an_output, Setup(3))


def differ(comm, calls):
    name, x, options = calls[comm.rank]
    with raises(hcomm.MismatchError, "int"):
        getattr(comm, name)(x, **options)


def test_different_calls_on_ints_do_not_match(cluster):
    for calls in (
        [("reduce", 1, {"root": 0}), ("reduce", 1, {"root": 1})],
        [("reduce", 1, {"op": "sum"}), ("reduce", 1, {"op": "prod"})],
        [("reduce", 1, {"op": "prod"}), ("all_reduce", 1, {"op": "prod"})],
        [("all_reduce", 1, {"op": "bxor"}), ("all_reduce", 2**64, {"op": "bxor"})],
    ):
        cluster.run(differ, Setup(2), calls)
