"""Outputs whose elements overlap each other get the right result, or a refusal if they cannot hold it."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import hcomm
from harness import Setup, assert_same, raises, reduced, setups, values
from hcomm._ops.outputs import is_buffered, listed_outputs
from hcomm_proto.dtypes import BYTE, find_dtype

both_hostings = setups(Setup(3), Setup(3, hosting="unix"), Setup(3, "tcp", "mixed"))
SMALL_SEGMENTS = {"buffer_size": 64 << 10}
LENGTH = 600

# Each takes LENGTH elements. All but the last are longer than a segment.
VIEWS = {
    "expanded": lambda base: as_strided(base, (30, LENGTH), (0, base.itemsize)),
    "expanded inside": lambda base: as_strided(base, (LENGTH, 30), (base.itemsize, 0)),
    "sliding": lambda base: sliding_window_view(base, 31, writeable=True),
    "sliding backwards": lambda base: sliding_window_view(base, 31, writeable=True)[::-1, ::-2],
    "small": lambda base: as_strided(base, (3, 2), (0, base.itemsize)),
}


def refused():
    return raises(hcomm.InvalidArgumentError, "overlap each other", "different values", "memory of its own")


def calls_into(comm, caller, make_input, out):
    """Each way for `caller` to fill `out`, and what NumPy says that rank 0 gets. All inputs have the shape of `out`."""
    size, rank = comm.size, comm.rank
    inputs = [make_input(each) for each in range(size)]
    own, total, rows = inputs[rank], reduced(inputs), [len(out)] * size
    blocks = np.concatenate([own] * size)

    def shares(source):
        return np.split(source, size)

    def broadcast():
        return caller.broadcast(own if rank == 1 else out, root=1)

    from_each = np.concatenate([shares(inputs[1])[rank]] * size)
    block_rows = [len(out) // size] * size
    yield lambda: caller.all_reduce(own, out=out), total
    yield lambda: caller.reduce(own, out=out), total
    yield broadcast, inputs[1]
    yield lambda: caller.all_gather(shares(inputs[1])[rank], out=out), inputs[1]
    yield lambda: caller.gather(shares(inputs[1])[rank], out=out), inputs[1]
    yield lambda: caller.scatter(blocks, out=out), inputs[0]
    yield lambda: caller.scatter(blocks, root=1, out=out), inputs[1]
    yield lambda: caller.reduce_scatter(blocks, out=out), total
    yield lambda: caller.reduce_scatter_v(blocks, rows, out=out), total
    yield lambda: caller.all_to_all(from_each, out=out), inputs[1]
    for target in (out, shares(out)):
        yield lambda t=target: caller.all_gather_v(shares(inputs[1])[rank], counts=block_rows, out=t), inputs[1]
        yield lambda t=target: caller.all_to_all_v(shares(from_each), recv_counts=block_rows, out=t), inputs[1]


class Planned:
    """Runs each call as a plan. A barrier follows it, which the other ranks must reach even after a refusal."""

    def __init__(self, comm):
        self._comm = comm

    def __getattr__(self, name):
        def record_and_run(*args, **keywords):
            with self._comm.plan("overlap") as plan:
                getattr(plan, name)(*args, **keywords)
                plan.barrier()
                plan.run()

        return record_and_run


def fill_outputs(comm, is_planned):
    """Only rank 0 has an output that overlaps, so the ranks must not need to agree on it."""
    caller = Planned(comm) if is_planned else comm
    for view in VIEWS.values():
        base = values(9, LENGTH).copy()
        out = view(base) if comm.rank == 0 else view(base).copy()
        for call, expected in calls_into(comm, caller, lambda rank, v=view: v(values(rank, LENGTH)).copy(), out):
            base[...] = values(9, LENGTH)
            call()
            if comm.rank == 0:
                assert_same(out, expected)
        base[...] = values(9, LENGTH)
        for call, _ in calls_into(comm, caller, lambda rank, shape=out.shape: values(rank, shape), out):
            if comm.rank:
                call()
                continue
            with refused():
                call()
            assert_same(base, values(9, LENGTH))
    return comm.all_reduce(comm.rank)


@both_hostings
@pytest.mark.parametrize("is_planned", [False, True], ids=["called", "planned"])
def test_every_collective_stores_equal_values_and_refuses_different_ones(cluster, setup, is_planned):
    assert cluster.run(fill_outputs, setup, is_planned, config=SMALL_SEGMENTS) == [3] * 3


def reduce_in_place(comm):
    stream = comm.stream("side")
    for view in VIEWS.values():
        total = view(reduced([values(rank, LENGTH) for rank in range(comm.size)]))
        for call in (
            comm.all_reduce,
            lambda x: comm.all_reduce(x, out=x),
            lambda x: stream.all_reduce(x).wait(),
            lambda x: comm.all_reduce(x if comm.rank else x.copy(), out=x),
        ):
            call(x := view(values(comm.rank, LENGTH).copy()))
            assert_same(x, total)
        x = view(base := np.empty(LENGTH, np.float32))
        with comm.plan("twice") as plan:
            plan.all_reduce(x)
            plan.all_reduce(np.ones(3, np.float32))
            gathered = plan.all_gather(x)
            for _ in range(2):
                base[...] = values(comm.rank, LENGTH)
                plan.run()
                assert_same(gathered, np.stack([total] * comm.size))


@both_hostings
def test_a_reduction_in_place_counts_each_value_once(cluster, setup):
    cluster.run(reduce_in_place, setup, config=SMALL_SEGMENTS)


def reduce_on_helper_streams(comm):
    row = values(comm.rank, 1000).copy()
    with comm.plan("large", streams=[comm.stream("helper")]) as plan:
        plan.all_reduce(as_strided(row, (2201, 1000), (0, 4)))
        plan.run()
    assert_same(row, reduced([values(rank, 1000) for rank in range(comm.size)]))


def test_a_plan_may_slice_an_expanded_view_among_helper_streams(cluster):
    cluster.run(reduce_on_helper_streams, Setup(2))


def reduce_values_that_round(comm):
    rows = []
    for dtype, tolerance in (
        (np.float32, 1e-5),
        (np.complex128, 1e-13),
        (np.float16, 0.02),
        (find_dtype("bfloat16"), 0.1),
    ):
        inputs = [np.random.default_rng(rank).normal(size=LENGTH).astype(dtype) for rank in range(comm.size)]
        inputs[0][:2] = np.nan, np.inf
        comm.all_reduce(VIEWS["expanded"](row := inputs[comm.rank].copy()))
        exact = sum(each.astype(complex) for each in inputs)
        np.testing.assert_allclose(row.astype(complex), exact, rtol=0, atol=tolerance)
        rows.append(row.tobytes())
    return rows


def test_sums_that_differ_only_by_their_order_are_not_refused(cluster):
    first, *others = cluster.run(reduce_values_that_round, Setup(3), config={"algorithm": "ring"})
    assert others == [first] * 2


def receive_and_get(comm):
    peer, one_sided = 1 - comm.rank, comm.one_sided
    for view in VIEWS.values():
        shape = view(np.empty(LENGTH)).shape
        fitting = [view(values(rank, LENGTH)).copy() for rank in range(2)]
        windows = one_sided.exchange(one_sided.register(np.stack([fitting[comm.rank], values(comm.rank, shape)])))

        def by_recv(x, out, offset):
            sending = comm.stream("side").send(x, peer)
            try:
                comm.recv(out, peer)
            finally:
                sending.wait()

        for fill in (
            by_recv,
            lambda x, out, offset: comm.batch_send_recv([hcomm.Send(x, peer), hcomm.Recv(out, peer)]),
            lambda x, out, offset, window=windows[peer]: one_sided.get(out, window, offset),
        ):
            out = view(np.zeros(LENGTH, np.float32))
            fill(fitting[comm.rank], out, 0)
            assert_same(out, fitting[peer])
            with refused():
                fill(values(comm.rank, shape), out, out.size)
            assert_same(out, fitting[peer])
        with raises(hcomm.InvalidArgumentError, "C-contiguous"):
            one_sided.register(out)
    comm.barrier()


@setups(Setup(2), Setup(2, hosting="unix"))
def test_receives_and_gets_store_equal_values_and_refuse_different_ones(cluster, setup):
    cluster.run(receive_and_get, setup)


def gather_into_a_list_that_overlaps(comm):
    """Each rank's last element is the next rank's first."""
    line, expected = np.zeros(4 * comm.size + 1, np.float32), values(0, 4 * comm.size + 1)
    out = [line[4 * rank : 4 * rank + 5] for rank in range(comm.size)]
    comm.all_gather_v(expected[4 * comm.rank : 4 * comm.rank + 5], out=out)
    assert_same(line, expected)
    with refused():
        comm.all_to_all_v([np.arange(5, dtype=np.float32) + comm.rank] * comm.size, out=out)
    assert_same(line, expected)


@both_hostings
def test_contiguous_arrays_in_a_list_may_overlap_each_other(cluster, setup):
    cluster.run(gather_into_a_list_that_overlaps, setup)


@pytest.mark.parametrize("count", [3, 40])
def test_only_outputs_that_may_overlap_are_buffered(count):
    block = np.empty((count, 6, 8))
    for apart in (list(block), list(block[::-1, ::-2, 1::3]), [each.T for each in block], list(block[:, None, :0])):
        assert not is_buffered(listed_outputs(apart, BYTE))
    assert not is_buffered(listed_outputs(list(block.T[:3]), BYTE))
    assert is_buffered(listed_outputs([*block, block[1, 5, 7:]], BYTE))
    assert is_buffered(listed_outputs([*block[1:], as_strided(block[0], (4,), (4,))], BYTE))
