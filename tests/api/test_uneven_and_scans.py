"""What `Checker` does not cover of `scan`, `gather_v` and `scatter_v`: scalars, dtypes, repeats, plans and errors."""

import sys

import ml_dtypes
import numpy as np
import pytest

import hcomm
from harness import Setup, assert_same, each_hosting, values
from hcomm import InvalidArgumentError, MismatchError, NotSupportedError


def scan_scalars(comm):
    with pytest.raises(NotSupportedError, match="avg"):
        comm.scan(1.0, op="avg")
    assert comm.scan(1 << 62) == (comm.rank + 1) << 62
    assert comm.scan(1 << 70, exclusive=True) == comm.rank << 70
    number = comm.rank + 2
    return [
        comm.scan(number),
        comm.scan(number, exclusive=True),
        comm.scan(float(number), op="max", exclusive=True),
        comm.scan(np.int8(number), op="min", exclusive=True),
        comm.stream("side").scan(number, op="prod", exclusive=True).wait(),
    ]


def test_a_scan_of_a_scalar_gives_a_scalar(cluster):
    results = cluster.run(scan_scalars, Setup(3, "shm", "embedded"))
    assert results == [[2, 0, -np.inf, 127, 1], [5, 2, 2, 2, 2], [9, 5, 3, 2, 6]]
    assert {tuple(map(type, each)) for each in results} == {(int, int, float, np.int8, int)}


def scan_inexact_floats(comm):
    for count in (5, 3000, 300_000):
        xs = np.random.default_rng(count).standard_normal((comm.size, count)).astype(np.float32)
        sums = np.cumsum([np.zeros_like(xs[0]), *xs], axis=0)
        for exclusive in (False, True) * 2:  # The second time, each takes a shortcut.
            assert_same(comm.scan(xs[comm.rank].copy(), exclusive=exclusive), sums[comm.rank + (not exclusive)])


@pytest.mark.parametrize("config", [{"algorithm": "mesh"}, {"algorithm": "flat"}, {"strict": True}], ids=str)
def test_a_scan_has_the_bits_of_cumsum(cluster, config):
    cluster.run(scan_inexact_floats, Setup(5, "shm", "embedded"), config=config)


def scatter_every_kind(comm):
    long_record = np.dtype([(f"field_{index}", "i2", (2,)) for index in range(12)])
    padded = np.dtype([("flag", "u1"), ("größe", "f8")], align=True)
    for dtype in (ml_dtypes.bfloat16, ">i4", "S3", "datetime64[ms]", padded, long_record):
        for row in ((), (2, 3), (0,)):
            parts = [values(rank, (2 * rank, *row), dtype) for rank in range(comm.size)]
            for _ in range(3):
                found = comm.scatter_v(parts if comm.rank == 1 else None, root=1)
                assert (found.dtype, found.shape) == (parts[0].dtype, parts[comm.rank].shape)
                assert np.array_equal(found.reshape(-1).view(np.uint8), parts[comm.rank].reshape(-1).view(np.uint8))


def test_other_ranks_learn_the_shape_and_dtype_of_their_part(cluster):
    cluster.run(scatter_every_kind, Setup(3, "shm", "embedded"))


def repeat_with_other_arrays(comm):
    """Only rank 1's part changes its length, so the other ranks' arguments look the same each time."""
    rank, kept = comm.rank, []
    for turn, rows in enumerate([2, 2, 2, 2, 5, 2, 5, 5, 0, 0, 0, 2]):
        parts = [values(10 * turn + each, (rows if each == 1 else 2, 3)) for each in range(comm.size)]
        if turn < 3:
            parts = [parts[0]] * comm.size
        whole = np.concatenate(parts)
        own, listed, packed = np.empty_like(parts[rank]), list(map(np.empty_like, parts)), np.empty(whole.size, "f4")
        kept.append((comm.scatter_v(None if rank else parts), parts[rank]))
        assert comm.scatter_v(None if rank else parts, out=own) is own
        kept.append((own, parts[rank]))
        for out in (None, listed, packed):
            found = comm.gather_v(parts[rank], out=out)
            assert found is None if rank else (found is listed) == (out is listed)
            kept += [] if rank else zip(found, parts, strict=True)
        kept += [] if rank else [(packed, whole.ravel())]
        # The root's input lies where the last rank's part is about to go.
        overlapped = whole.copy()
        overlapped[-2:] = parts[0]
        comm.gather_v(parts[rank] if rank else overlapped[-2:], out=overlapped)
        kept += [] if rank else [(overlapped, whole)]
    for found, expected in kept:
        assert_same(found, expected)


@each_hosting
def test_a_repeated_call_follows_its_arguments_and_the_other_ranks(cluster, setup):
    cluster.run(repeat_with_other_arrays, setup)


def list_python_calls(comm):
    x, packed, called = np.ones(comm.rank + 1), np.ones(3), []
    parts = None if comm.rank else [np.ones(1), np.ones(2)]
    for turn in range(3):
        called.clear()
        sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
        try:
            comm.scan(packed, exclusive=True)
            comm.gather_v(x)
            comm.gather_v(x, out=packed)
            comm.scatter_v(parts)
            comm.scatter_v(parts, out=x)
        finally:
            sys.setprofile(None)
        assert turn or "scatter_v" in called
    return called


def test_a_repeated_call_runs_no_python(cluster):
    assert cluster.run(list_python_calls, Setup(2, "shm", "embedded")) == [[], []]


def replay(comm):
    rank, root = comm.rank, comm.size - 1
    parts = [np.empty((each, 2), np.float32) for each in range(comm.size)]
    own, gathered = np.empty_like(parts[rank]), list(map(np.empty_like, parts))
    counts, before = np.empty(3, np.int64), np.empty(3, np.int64)
    with comm.plan("uneven") as plan:
        with pytest.raises(InvalidArgumentError, match="needs `out`"):
            plan.gather_v(own, root=root) if rank == root else plan.scatter_v(None, root=root)
        plan.scatter_v(parts if rank == root else None, root=root, out=own)
        plan.gather_v(own, root=root, out=gathered)
        plan.scan(counts, op="prod", exclusive=True, out=before)
        plan.scan(counts)
        for step in range(3):
            for each, part in enumerate(parts):
                part[:] = values(10 * step + each, part.shape)
            all_counts = np.arange(3 * comm.size).reshape(-1, 3) + step
            counts[:], before[:] = all_counts[rank], -1
            plan.run()
            assert_same(own, parts[rank])
            assert_same(before, all_counts[:rank].prod(axis=0))
            assert_same(counts, all_counts[: rank + 1].sum(axis=0))
            if rank == root:
                assert_same(np.concatenate(gathered), np.concatenate(parts))


@each_hosting
def test_a_plan_replays_them(cluster, setup):
    cluster.run(replay, setup)


def give_bad_arguments(comm):
    x = np.zeros(2)
    for call, complaint in [
        (lambda: comm.gather_v(1.0), "first axis"),
        (lambda: comm.gather_v(x, root=2), "root=2"),
        (lambda: comm.gather_v(x, root=comm.rank, out=[x]), "one entry for each"),
        (lambda: comm.scatter_v(None, root=comm.rank), "one entry for each"),
        (lambda: comm.scatter_v([x, np.zeros((2, 2))], root=comm.rank), "only in their first axis"),
        (lambda: comm.scatter_v([x, x], out=b"read only"), "read-only"),
        (lambda: comm.scan(x, out=np.zeros(3)), "out has 3"),
    ]:
        with pytest.raises(InvalidArgumentError, match=complaint):
            call()
    with pytest.raises(NotSupportedError, match="scatter_object"):
        comm.scatter_v([np.rec.fromarrays([x])] * 2, root=comm.rank)
    return comm.scan(1)


def test_a_refused_call_keeps_its_place(cluster):
    assert cluster.run(give_bad_arguments, Setup(2, "shm", "embedded")) == [1, 2]


DISAGREEMENTS = {
    "two roots that gather": lambda comm: comm.gather_v(np.zeros(2), root=comm.rank),
    "no root that gathers": lambda comm: comm.gather_v(np.zeros(2), root=1 - comm.rank),
    "two roots that scatter": lambda comm: comm.scatter_v([np.zeros(2)] * 2, root=comm.rank),
    "rows": lambda comm: comm.gather_v(np.zeros((2, 1 + comm.rank))),
    "dtypes": lambda comm: comm.gather_v(np.zeros(2, ["f4", "i4"][comm.rank])),
    "kinds of scan": lambda comm: comm.scan(np.zeros(2), exclusive=comm.rank == 1),
}


def disagree(comm, what):
    with pytest.raises(MismatchError, match="different calls"):
        DISAGREEMENTS[what](comm)


@pytest.mark.parametrize("what", DISAGREEMENTS)
def test_ranks_that_disagree_all_fail(cluster, what):
    cluster.run(disagree, Setup(2, "shm", "embedded"), what)


def receive_into_too_little(comm):
    with pytest.raises(hcomm.HcommError) as caught:
        comm.scatter_v([np.ones(3)] * 2, out=np.zeros(3 - comm.rank))
    if comm.rank:
        assert "out has 2 elements" in str(caught.value)
        with pytest.raises(MismatchError):
            comm.barrier()
    return type(caught.value)


def test_an_out_that_proves_too_small_fails_the_root_too(cluster):
    assert cluster.run(receive_into_too_little, Setup(2, "shm", "embedded")) == [MismatchError, InvalidArgumentError]
