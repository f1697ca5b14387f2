"""An average whose result fits its dtype is right even where the sum would overflow."""

import functools
import itertools
import json

import ml_dtypes
import numpy as np
import pytest

import hcomm
from harness import TOKEN, Setup, assert_same, reduced, setups, values
from harness.arrays import strictly_reduced
from harness.dtypes import COMPLEXES, FLOATS
from hcomm_proto.ops import Op
from hcomm_service.algorithms.compose import BUILDERS, STRICT_ALGORITHMS

OPS = (Op.ALL_REDUCE, Op.REDUCE, Op.REDUCE_SCATTER)
ALGORITHMS = sorted({algorithm for op in OPS for algorithm in BUILDERS[op]})
# These sum every rank's value in one pass, so no partial sum is ever scaled.
MESH_FORMS = ("one_shot", "flat", "two_shot", "mesh")


@functools.cache
def overflowing(size, count, dtype, *, is_exact):
    """Each rank's input, and the average. Some elements' sums overflow, and most do not.

    Large values are small integers times a power of two, so their sums are exact in any order. With `is_exact` so are
    the others. Without it, those are any tiny numbers, which would lose bits if they were scaled down.
    """
    real = np.dtype(f"f{dtype.itemsize // 2}") if dtype in COMPLEXES else dtype
    count *= dtype.itemsize // real.itemsize
    generator, limits = np.random.default_rng(count), ml_dtypes.finfo(real)
    if is_exact:
        xs = [values(rank, count, real).copy() for rank in range(size)]
    else:
        xs = list(generator.integers(1, 4 << limits.nmant, (size, count), f"u{real.itemsize}").view(real))

    # The first third has none, so that some frames of a call are scaled and some are not.
    places = np.arange(count // 3, count, 5)
    multiples = generator.integers(16, 32, (size, len(places))) * generator.choice([-1, 1], len(places))
    # In some, only certain ranks are large. In others the signs differ, so only a partial sum overflows.
    multiples[:, 1::3] *= generator.choice([0, 1], multiples[:, 1::3].shape)
    multiples[:, 2::3] *= generator.choice([-1, 1], multiples[:, 2::3].shape)
    unit = 2.0 ** (limits.maxexp - 5)
    for x, row in zip(xs, multiples, strict=True):
        x[places] = row
    expected = strictly_reduced([x.view(dtype) for x in xs], "avg").view(real)
    for array in (*xs, expected):
        array[places] = array[places].astype(np.float64) * unit
    assert np.isfinite(expected).all() and not np.isfinite(reduced(xs)).all()
    return [x.view(dtype) for x in xs], expected.view(dtype)


def check_averages(comm, ops, *, is_exact):
    rank, size = comm.rank, comm.size
    for turn, (dtype, block_bytes) in enumerate(itertools.product([*FLOATS, *COMPLEXES], (48, 20_000))):
        xs, expected = overflowing(size, size * (block_bytes // dtype.itemsize), dtype, is_exact=is_exact)
        x = (comm.empty if turn % 4 == 1 else np.empty)(len(expected), dtype)
        for op in ops:
            x[:] = xs[rank]
            if op is Op.ALL_REDUCE:
                assert_same(comm.all_reduce(x, op="avg", out=np.empty_like(x)), expected)
                assert_same(comm.all_reduce(x, op="avg"), expected)
            elif op is Op.REDUCE_SCATTER:
                assert_same(comm.reduce_scatter(x, op="avg"), np.split(expected, size)[rank])
            else:
                comm.reduce(x, op="avg", root=turn % size)
                assert_same(x, expected if rank == turn % size else xs[rank])


def with_each_algorithm(comm, algorithms, *, strict, is_exact):
    for algorithm in algorithms:
        ops = [op for op in OPS if algorithm in BUILDERS[op]]
        config = hcomm.Config(algorithm=algorithm, strict=strict, buffer_size=1 << 20)
        with comm.create_sub_comm(range(comm.size), config=config) as sub:
            assert {sub.explain(op, 4096).algorithm for op in ops} == {algorithm}
            check_averages(sub, ops, is_exact=is_exact)


def average_every_way(table, rank, config):
    with hcomm.comm_init_cluster_info(table, rank, config) as comm:
        with_each_algorithm(comm, ALGORITHMS, strict=False, is_exact=True)
        # With `strict`, any other algorithm gives way to one of these.
        with_each_algorithm(comm, sorted(STRICT_ALGORITHMS), strict=True, is_exact=True)


@pytest.mark.parametrize(
    ("servers", "setup"),
    [([[0], [1]], Setup(2, "shm")), ([[0, 2, 3], [1, 4]], Setup(5, "shm", "mixed"))],
    ids=["2", "3+2"],
)
def test_avg_does_not_overflow_in_any_algorithm(cluster, servers, setup):
    host, port = cluster.free_address().split(":")
    listed = [
        {
            "server_id": f"server-{number}",
            "host_ip": host,
            "device": [{"rank_id": rank, "device_id": rank, "device_ip": host, "host_port": port} for rank in ranks],
        }
        for number, ranks in enumerate(servers)
    ]
    table = hcomm.RankTable.parse(json.dumps({"version": "1.0", "status": "completed", "server_list": listed}))
    configs = cluster.configs(setup, token=TOKEN)
    cluster.start_each(average_every_way, [(table, rank, config) for rank, config in enumerate(configs)]).results()


def average_tiny_neighbours(comm, algorithms, strict):
    with_each_algorithm(comm, algorithms, strict=strict, is_exact=False)


@pytest.mark.parametrize("strict", [False, True])
@setups(Setup(3, "shm"), Setup(4, "tcp"))
def test_under_the_mesh_forms_an_overflow_costs_its_neighbours_no_bits(cluster, setup, strict):
    cluster.run(average_tiny_neighbours, setup, MESH_FORMS, strict)


def test_with_strict_an_overflow_costs_its_neighbours_no_bits_in_any_algorithm(cluster):
    cluster.run(average_tiny_neighbours, Setup(3), ["recursive_doubling", "halving_doubling"], True)
