"""Reductions of Python ints give the exact result, or an error."""

import enum
import itertools
import math
import operator

import numpy as np
import pytest

import hcomm
from harness import Setup, each_hosting, raises, setups

FUNCTIONS = {"sum": operator.add, "prod": operator.mul}


def hard_values(size, op):
    """Lists of each rank's value, whose results lie round the bounds of int64 and well beyond them."""
    for edge in (2**62, 2**63, 2**64, 2**120):
        for value in (edge - 1, edge, -edge, -edge - 1):
            yield [value if rank == size - 1 else rank + 1 for rank in range(size)]
            if op == "sum":
                yield [(-1) ** rank * value + rank for rank in range(size)]
    yield [(-1) ** rank * (2 ** (125 // size) - rank) for rank in range(size)]


def reduce_exactly(comm):
    root = comm.size - 1
    for op, function in FUNCTIONS.items():
        for xs in hard_values(comm.size, op):
            prefixes, x = list(itertools.accumulate(xs, function, initial=int(op == "prod"))), xs[comm.rank]
            result = comm.all_reduce(x, op=op)
            assert (type(result), result) == (int, prefixes[-1]), (op, xs)
            assert comm.reduce(x, op=op, root=root) == (prefixes[-1] if comm.rank == root else None), (op, xs)
            assert comm.scan(x, op=op) == prefixes[comm.rank + 1], (op, xs)
            assert comm.scan(x, op=op, exclusive=True) == prefixes[comm.rank], (op, xs)
    assert comm.stream().all_reduce(2**63 + comm.rank).wait() == sum(2**63 + rank for rank in range(comm.size))


@setups(Setup(1), Setup(2), Setup(5, "tcp"), Setup(2, "grpc", hosting="remote"), Setup(3, hosting="unix"))
def test_python_ints_beyond_int64_are_reduced_exactly(cluster, setup):
    cluster.run(reduce_exactly, setup)


def overflow(comm):
    for xs, op in [
        ([2**126] * 3, "sum"),
        ([-(2**126)] * 3, "sum"),
        ([2**50] * 3, "prod"),
        ([2**64, 2**64, 1], "prod"),
        ([1, 3**500, 1], "sum"),
        ([2**128, 1, -(2**128) + 2**100], "sum"),
    ]:
        with raises(hcomm.InvalidArgumentError, "128 bits", "all_gather_object"):
            comm.all_reduce(xs[comm.rank], op=op)
    assert comm.all_reduce([3**500, 2**100, 0][comm.rank], op="prod") == 0

    out = np.zeros(1, np.int64)
    assert comm.all_reduce(2**61 + comm.rank, out=out) is out
    with raises(hcomm.InvalidArgumentError, "cannot hold"):
        comm.all_reduce(2**62, out=out)
    assert out.tolist() == [3 * 2**61 + 3]

    with raises(hcomm.NotSupportedError, "64 bits", "all_gather_object"):
        comm.all_reduce(2**64, op="max")
    assert comm.all_reduce(2**63 + comm.rank, op="max") == 2**63 + 2


@each_hosting
def test_a_result_that_does_not_fit_is_refused_on_every_rank_and_the_communicator_goes_on(cluster, setup):
    cluster.run(overflow, setup)


def mix_kinds(comm):
    """Rank 0 passes a Python int, rank 1 an int64, and rank 2 an array of one."""
    kind = [int, np.int64, lambda value: np.array([value])][comm.rank]
    for xs, op in [([5, -7, 1], "sum"), ([2**62] * 3, "sum"), ([-(2**22) - 1] * 3, "prod"), ([3**500, 2, 3], "prod")]:
        exact = {"sum": sum, "prod": math.prod}[op](xs)
        if comm.rank == 0 and exact > 2**127:
            with raises(hcomm.InvalidArgumentError, "128 bits"):
                comm.all_reduce(xs[0], op=op)
            continue
        result, wrapped = comm.all_reduce(kind(xs[comm.rank]), op=op), (exact + 2**63) % 2**64 - 2**63
        assert (type(result), result) == (type(kind(0)), wrapped if comm.rank else exact)
    assert comm.scan(kind(2**62)) == [2**62, -(2**63), -(2**62)][comm.rank]

    with raises(hcomm.MismatchError, "all_reduce(int64, count=1, op=sum)", "op=prod"):
        comm.all_reduce(1, op="prod" if comm.rank else "sum")


@each_hosting
def test_ranks_may_mix_python_ints_with_int64_which_wraps(cluster, setup):
    cluster.run(mix_kinds, setup)


def reduce_single_elements(comm):
    size, is_root = comm.size, comm.rank == 0
    assert comm.all_reduce(enum.IntEnum("Large", {"VALUE": 2**62}).VALUE) == size * 2**62

    memory = np.full(24, 7, np.uint8)
    unaligned = memory[3:11].view(np.int64)
    unaligned[:] = -2
    assert comm.all_reduce(unaligned).tolist() == [-2 * size]
    assert set(memory[:3]) == set(memory[11:]) == {7}

    row = comm.empty(7, np.int64)
    with comm.plan("single elements") as plan:
        plan.all_reduce(row[1:2], op="prod")
        plan.scan(row[3:4], op="prod", exclusive=True)
        plan.reduce(row[5:6])
        row[:] = 5
        plan.run()
    assert row.tolist() == [5, 5**size, 5, 5**comm.rank, 5, 5 * size if is_root else 5, 5]


@each_hosting
def test_one_int64_is_reduced_without_touching_the_bytes_beside_it(cluster, setup):
    cluster.run(reduce_single_elements, setup)


def add_to_an_int64(comm):
    assert comm.all_reduce(2**62 + comm.rank if comm.rank else np.int64(-3)) == (2**64 + 7 if comm.rank else 7)
    assert comm.scan(2**62, exclusive=True) == 2**62 * comm.rank
    assert comm.reduce(2**62, root=3) == (5 * 2**62 if comm.rank == 3 else None)


@pytest.mark.parametrize("algorithm", ["flat", "two_shot", "ring", "halving_doubling", "nhr", "tree", "pipeline"])
def test_each_algorithm_keeps_an_int_exact(cluster, algorithm):
    cluster.run(add_to_an_int64, Setup(5), config={"algorithm": algorithm})
