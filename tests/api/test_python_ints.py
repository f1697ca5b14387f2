"""A scan of Python ints gives the exact result, or an error."""

import itertools
import operator

import numpy as np

import hcomm
from harness import Setup, raises, setups

FUNCTIONS = {"sum": operator.add, "prod": operator.mul, "min": min, "max": max, "bxor": operator.xor}


def hard_values(size):
    for edge in (2**62, 2**63, 3**500):
        for value in (edge - 1, edge, -edge, -edge - 1):
            yield [value if rank == 0 else rank + 1 for rank in range(size)]
            yield [(-1) ** rank * value + rank for rank in range(size)]
            yield [value] * size


def scan_exactly(comm):
    for xs, (op, function) in itertools.product(hard_values(comm.size), FUNCTIONS.items()):
        result = comm.scan(xs[comm.rank], op=op)
        assert (type(result), result) == (int, list(itertools.accumulate(xs, function))[comm.rank]), (op, xs)
    assert comm.stream().scan(2**63, exclusive=True).wait() == 2**63 * comm.rank


@setups(Setup(1), Setup(4, "tcp"), Setup(3, hosting="unix"))
def test_python_ints_of_any_size_are_scanned_exactly(cluster, setup):
    cluster.run(scan_exactly, setup)


def mix_kinds(comm):
    kind = np.int64 if comm.rank == 1 else int
    result = comm.scan(kind(2**62))
    assert (type(result), result) == (kind, [2**62, -(2**63), 3 * 2**62][comm.rank])
    assert comm.all_reduce(np.array([comm.rank]) if comm.rank else 2**62) == 2**62 + 3

    out = np.zeros(1, np.int64)
    with raises(hcomm.InvalidArgumentError, "cannot hold"):
        comm.scan(2**63, out=out)
    assert comm.scan(5, out=out) is out and out.tolist() == [5 * comm.rank + 5]

    with raises(hcomm.MismatchError, "int"):
        comm.scan(1, op="prod" if comm.rank else "sum")


def test_ranks_may_mix_python_ints_with_int64_which_wraps(cluster):
    cluster.run(mix_kinds, Setup(3))
