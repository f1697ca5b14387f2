"""The collectives that send Python objects."""

import asyncio
import tracemalloc

import numpy as np
import pytest

import hcomm
from harness import Setup, assert_same, each_path, values, wait_until
from hcomm import InvalidArgumentError, MismatchError

PAIR = Setup(2, "shm", "embedded")


def parcel(sender, receiver):
    """Small and large arrays, of which each pair of ranks has another number."""
    seed = 10 * sender + receiver
    frozen = values(seed, 9000, np.int64)
    frozen.flags.writeable = False
    arrays = [values(seed, 40_001, np.uint8).copy(), np.asfortranarray(values(seed, (100, 91))), frozen]
    return {"route": (sender, receiver), "arrays": [np.arange(3), *arrays[: (sender + 2 * receiver + 3) % 4]]}


def assert_parcels(found, routes):
    for each, route in zip(found, routes, strict=True):
        assert each["route"] == route
        for array, expected in zip(each["arrays"], parcel(*route)["arrays"], strict=True):
            assert_same(array, expected)
            assert array.flags.aligned
            assert (array.flags.writeable, array.strides) == (expected.flags.writeable, expected.strides)


def exchange_parcels(comm):
    rank, ranks, root, stream = comm.rank, range(comm.size), comm.size - 1, comm.stream("side")
    for call in (
        lambda name, *args, **keywords: getattr(comm, name)(*args, **keywords),
        lambda name, *args, **keywords: getattr(stream, name)(*args, **keywords).wait(),
    ):
        sent = [parcel(rank, each) for each in ranks]
        assert_parcels(call("all_to_all_object", sent), [(each, rank) for each in ranks])
        assert_parcels([call("scatter_object", sent if rank == root else None, root=root)], [(root, rank)])
        assert_parcels([call("broadcast_object", sent[0], root=root)], [(root, 0)])
        gathered = call("gather_object", sent[0], root=root)
        assert (gathered is None) == (rank != root)
        for found in filter(None, [gathered, call("all_gather_object", sent[0])]):
            assert_parcels(found, [(each, 0) for each in ranks])
            assert not any(map(np.shares_memory, found[rank]["arrays"], sent[0]["arrays"]))


@each_path
def test_objects_arrive_with_their_arrays_as_they_were(cluster, setup):
    cluster.run(exchange_parcels, setup, config={"buffer_size": 256 << 10})


def change_after_queueing(comm):
    stream, x = comm.stream("side"), np.full(20_000, comm.rank)
    if comm.rank:
        comm.barrier()  # So rank 0's calls cannot run until it has changed its array.
    works = [
        stream.barrier(),
        stream.broadcast_object(x),
        stream.scatter_object([x, x]),
        stream.all_gather_object(x),
        stream.gather_object(x, root=1),
        stream.all_to_all_object([x, x]),
    ]
    x[:] = -1
    if not comm.rank:
        comm.barrier()
    results = [work.wait() for work in works]
    return comm.rank and [np.unique(each).tolist() for each in results[1:]]


def test_a_queued_call_sends_the_object_as_it_was(cluster):
    assert cluster.run(change_after_queueing, PAIR)[1] == [[0], [0], [0, 1], [0, 1], [0, 1]]


def measure_memory(comm):
    weights = {"layer": values(0, 32 << 20, np.uint8).copy()}
    comm.broadcast_object(weights)  # The first call makes the staging buffer.
    tracemalloc.start()
    try:
        found = comm.broadcast_object(weights)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(found["layer"], weights["layer"])
    return round(peak_bytes / weights["layer"].nbytes)


def test_a_large_array_is_copied_neither_into_the_pickle_nor_out_of_it(cluster):
    assert cluster.run(measure_memory, PAIR) == [0, 1]


class Unloadable:
    def __reduce__(self):
        return __import__, ("a_module_that_is_not_there",)


def fail_to_unpickle(comm):
    bad = Unloadable()
    for call, kind in [
        (lambda: comm.all_gather_object(bad if comm.rank else 0), ModuleNotFoundError),
        (lambda: comm.all_to_all_object([bad if comm.rank else 0] * 2), InvalidArgumentError),
        (lambda: comm.scatter_object([bad, bad], root=1), InvalidArgumentError),
    ]:
        with pytest.raises(kind, match="from rank 1 cannot be unpickled"):
            call()
    if comm.rank:
        assert comm.broadcast_object(bad, root=1) is bad
    else:
        with pytest.raises(ModuleNotFoundError, match="from rank 1 cannot be unpickled"):
            comm.broadcast_object(None, root=1)
    return comm.gather_object(comm.rank)


def test_an_object_that_cannot_be_unpickled_leaves_the_communicator_working(cluster):
    assert cluster.run(fail_to_unpickle, PAIR) == [[0, 1], None]


def fail_to_pickle(comm):
    if comm.rank:
        with pytest.raises(MismatchError, match="cannot be pickled"):
            comm.scatter_object(None)
        return
    with pytest.raises(InvalidArgumentError, match=r"objs\[1\], a function, cannot be pickled"):
        comm.scatter_object([0, lambda: 0])
    wait_until(lambda: comm.status != "ready")  # The other rank finds out with no further call from this one.


def test_other_ranks_hear_of_an_object_that_cannot_be_pickled(cluster):
    cluster.run(fail_to_pickle, PAIR)


def test_objects_uneven_parts_and_scans_can_be_awaited():
    async def run_rank(comm):
        async with comm:
            rank = comm.rank
            own = await comm.scatter_v([np.arange(1), np.arange(2)])
            gathered = await comm.gather_v(own, root=1)
            return [
                await comm.scan(len(own)),
                gathered and [each.tolist() for each in gathered],
                await comm.gather_object(await comm.scatter_object("ab")),
                await comm.all_to_all_object([rank, -rank]),
            ]

    async def run_both():
        async with asyncio.timeout(60):
            return await asyncio.gather(*map(run_rank, await hcomm.aio.comm_init_all(2)))

    assert asyncio.run(run_both()) == [[1, None, ["a", "b"], [0, 1]], [3, [[0], [0, 1]], None, [0, -1]]]
