"""Every operation against NumPy, over links, hostings, numbers of ranks, sizes and algorithms."""

import numpy as np
import pytest

import hcomm
from harness import Checker, Setup, assert_same, covering_setups, each_hosting, every_setup, setups, values
from harness.checker import MOVING, OPERATIONS

KIB, MIB = 1 << 10, 1 << 20
SMALLEST_BUFFER = {"buffer_size": 64 * KIB}
WHOLE_VECTOR = ("all_reduce", "reduce", "broadcast")
SCANS = ("scan", "exclusive_scan")
PART_FOR_EACH_RANK = ("reduce_scatter", "all_gather", "gather", "scatter", "all_to_all")

# The forms that docs/explanation/algorithms.md lists.
FORMS = {
    "one_shot": ["all_reduce"],
    "flat": ["all_reduce", *SCANS],
    "two_shot": ["all_reduce"],
    "recursive_doubling": ["all_reduce"],
    "mesh": ["reduce_scatter", "all_gather", "broadcast", "reduce", "gather", "scatter", "all_to_all", *SCANS],
    "ring": ["all_reduce", "reduce_scatter", "all_gather"],
    "halving_doubling": ["all_reduce", "reduce_scatter", "all_gather"],
    "nhr": ["all_reduce", "reduce_scatter", "all_gather"],
    "tree": ["broadcast", "reduce", "gather", "scatter"],
    "pipeline": ["broadcast", "reduce", *SCANS],
    "pairwise": ["all_to_all"],
}


def chunk_bytes(size, buffer_size):
    return min(512 * KIB, 1 << (buffer_size // 8 // size).bit_length() - 1)


def either_side(*boundaries_bytes):
    """Numbers of four-byte elements."""
    return sorted({boundary // 4 + step for boundary in boundaries_bytes for step in (-1, 0, 1)})


def call_everything(comm):
    checker = Checker(comm)
    checker.check(0)
    checker.check(max(comm.size - 1, 1), np.int64, WHOLE_VECTOR)
    checker.check((3, 2))
    Checker(comm, out_layout="plain", seed=1).check(2 * chunk_bytes(comm.size, 64 * KIB) // 4 + 5, np.int32)
    comm.barrier()
    assert comm.all_gather_object({"rank": comm.rank}) == [{"rank": rank} for rank in range(comm.size)]
    assert comm.broadcast_object(f"from {comm.rank}", root=comm.size - 1) == f"from {comm.size - 1}"
    return comm.rank, comm.size, comm.describe()["links"]


@every_setup
def test_every_operation_is_right_over_the_link_asked_for(cluster, setup):
    for rank, (own_rank, size, links) in enumerate(cluster.run(call_everything, setup, config=SMALLEST_BUFFER)):
        assert (own_rank, size) == (rank, setup.size)
        assert links == {peer: setup.link_between(rank, peer) for peer in range(setup.size) if peer != rank}


def cross_small_boundaries(comm):
    chunk, segment = chunk_bytes(comm.size, 64 * KIB), 8 * KIB
    checker = Checker(comm)
    for count in either_side(chunk, chunk * comm.size, 2 * chunk * comm.size, segment, 2 * segment):
        checker.check(count, np.int32, WHOLE_VECTOR)
    for count in either_side(chunk, 2 * chunk):
        checker.check(count, np.int32, PART_FOR_EACH_RANK)
    checker.check(chunk // 4, np.int32, ("reduce_scatter_v", "all_gather_v", "all_to_all_v"))
    for count in either_side(64 * KIB, 128 * KIB):
        checker.check(count, np.int32, ["send_recv"])


@covering_setups
def test_sizes_either_side_of_each_boundary_of_the_smallest_buffer(cluster, setup):
    cluster.run(cross_small_boundaries, setup, config=SMALLEST_BUFFER)


def cross_large_boundaries(comm):
    chunk = chunk_bytes(comm.size, 32 * MIB)
    checker = Checker(comm)
    for count in either_side(64 * KIB, 128 * KIB, chunk, chunk * comm.size, 4 * MIB):
        checker.check(count, np.int32, ["all_reduce"])
    for count in either_side(4 * MIB):
        checker.check(count, np.int32, ["broadcast", "reduce"][count % 2 :][:1])
    checker.check(chunk // 4 + 1, np.int32, PART_FOR_EACH_RANK)
    checker.check(MIB + 1, np.int32, ["send_recv"])


@covering_setups
def test_sizes_either_side_of_each_boundary_of_the_default_buffer(cluster, setup):
    cluster.run(cross_large_boundaries, setup)


def use_the_algorithm(comm, algorithm):
    names = FORMS[algorithm]
    for name in names:
        assert comm.explain(name, 4096, "float32").algorithm == algorithm, name
    operations = [operation for operation in OPERATIONS if operation.removesuffix("_v") in names]
    in_place, apart = Checker(comm), Checker(comm, out_layout="plain", seed=1)
    for count in (0, 1, comm.size + 1, 2 * KIB + 3):
        in_place.check(count, np.int32, operations)
    apart.check(KIB + 1, np.float32, operations)
    # An operation that lacks the form chooses for itself.
    in_place.check(5, np.int32, [name for name in ("all_reduce", "all_gather") if name not in names])


@pytest.mark.parametrize("algorithm", FORMS)
@setups(Setup(2, "tcp"), Setup(3, "shm"), Setup(5, "mixed", "mixed"), Setup(8, "shm"))
def test_each_algorithm_can_be_asked_for(cluster, setup, algorithm):
    cluster.run(use_the_algorithm, setup, algorithm, config={"algorithm": algorithm, **SMALLEST_BUFFER})


def move_odd_dtypes(comm):
    record = np.dtype([("id", "i4"), ("at", "f8")])
    checker = Checker(comm)
    for dtype in ("bool", "uint8", "float16", "complex128", ">i4", ">f8", "S5", "datetime64[ns]", "V3", record):
        checker.check(1100, dtype, MOVING)
    names = comm.all_gather(np.array([f"ränk{comm.rank}"]))
    assert names.tolist() == [[f"ränk{rank}"] for rank in range(comm.size)]


@each_hosting
def test_every_fixed_size_dtype_moves(cluster, setup):
    cluster.run(move_odd_dtypes, setup, config=SMALLEST_BUFFER)


def use_shapes(comm):
    rank, size = comm.rank, comm.size
    for shape in [(2, 3, 4), (0, 3), (3, 0), (1, 1)]:
        Checker(comm).check(shape)

    xs = [values(seed, (size * 2, 3)) for seed in range(size)]
    for call, expected in [
        (comm.all_reduce, sum(xs)),
        (comm.all_gather, np.stack(xs)),
        (comm.reduce_scatter, sum(xs)[2 * rank : 2 * rank + 2]),
        (comm.all_to_all, np.concatenate([x[2 * rank : 2 * rank + 2] for x in xs])),
    ]:
        out = np.zeros(expected.size, np.float32)
        assert call(xs[rank], out=out) is out
        assert_same(out, expected.ravel())

    out = np.zeros(3, np.int64)
    assert comm.scatter(np.arange(3 * size).reshape(size, 3) if rank == 0 else None, out=out) is out
    assert out.tolist() == [3 * rank, 3 * rank + 1, 3 * rank + 2]

    no_axes = np.array(rank + 1.0)
    assert_same(comm.all_gather(no_axes), np.arange(1.0, size + 1))
    assert comm.all_reduce(no_axes) is no_axes
    assert no_axes == size * (size + 1) / 2


@each_hosting
def test_results_have_the_documented_shapes_and_out_may_have_any(cluster, setup):
    cluster.run(use_shapes, setup)


def alias_input_and_output(comm):
    rank, size = comm.rank, comm.size
    for count in (5, 5000):
        xs = [values(seed + count, (size, count), np.int32) for seed in range(size)]
        total = np.sum(xs, axis=0, dtype=np.int32)
        x = xs[rank].copy()
        assert_same(comm.all_reduce(x, out=x), total)
        x = xs[rank].copy()
        assert_same(comm.all_gather(x[rank], out=x), np.stack([xs[peer][peer] for peer in range(size)]))
        x = xs[rank].copy()
        assert_same(comm.reduce_scatter(x, out=x[rank]), total[rank])
        x = xs[rank].copy()
        assert_same(comm.all_to_all(x, out=x), np.stack([sent[rank] for sent in xs]))
        x = xs[rank].ravel().copy()
        assert_same(comm.all_reduce(x[:-1], out=x[1:]), total.ravel()[:-1])


@each_hosting
def test_out_may_overlap_the_input(cluster, setup):
    cluster.run(alias_input_and_output, setup, config=SMALLEST_BUFFER)


def reduce_scalars(comm):
    rank = comm.rank
    results = [
        comm.all_reduce(rank + 1),
        comm.all_reduce(rank + 0.5, op="max"),
        comm.all_reduce(rank == 1, op="bor"),
        comm.all_reduce(complex(rank, 1)),
        comm.all_reduce(np.float32(rank), op="avg"),
        comm.all_reduce(np.uint8(100)),
        comm.broadcast(rank * 1.5, root=2),
        comm.reduce(rank + 2, root=1, op="prod"),
    ]
    return [(type(result), result) for result in results]


@each_hosting
def test_a_scalar_gives_a_scalar_of_its_type(cluster, setup):
    shared = [(int, 6), (float, 2.5), (bool, True), (complex, 3 + 3j), (np.float32, 1), (np.uint8, 44), (float, 3.0)]
    nothing = (type(None), None)
    assert cluster.run(reduce_scalars, setup) == [[*shared, nothing], [*shared, (int, 24)], [*shared, nothing]]


def exchange_objects(comm):
    def of(rank):
        return [None, {"text": "é" * 70_000, "set": {1, 2}}, hcomm.Config(link="tcp")][rank]

    assert comm.all_gather_object(of(comm.rank), label="objects") == [of(rank) for rank in range(comm.size)]
    for root in range(comm.size):
        assert comm.broadcast_object(of(root) if comm.rank == root else "ignored", root=root) == of(root)


@each_hosting
def test_objects_of_any_size_travel(cluster, setup):
    cluster.run(exchange_objects, setup, config=SMALLEST_BUFFER)


def wait_at_a_barrier(comm, directory):
    for turn in range(20):
        (directory / f"{turn}-{comm.rank}").touch()
        comm.barrier(label=f"turn {turn}", timeout=float("inf") if turn % 2 else 30)
        assert len(list(directory.glob(f"{turn}-*"))) == comm.size


@setups(Setup(5, "mixed", "mixed"), Setup(8))
def test_no_rank_leaves_a_barrier_before_all_have_come(cluster, setup, tmp_path):
    cluster.run(wait_at_a_barrier, setup, tmp_path)
