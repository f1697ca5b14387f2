"""One-sided access, tiling contexts, workspaces, and the examples that use them."""

import contextlib
import os
import signal
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import hcomm
from harness import Setup, assert_same, each_hosting, each_path, hear, in_threads, raises, reduced, setups, tell, values
from hcomm._communicator import state_of
from hcomm._one_sided import access as accesses
from hcomm._one_sided.windows import window_state

COUNT = 300_000


def windows_of(comm, array, **options):
    return comm.one_sided.exchange(comm.one_sided.register(array, **options))


def access_a_sleeping_rank(comm, shared):
    service, array = comm.one_sided, comm.empty((3, COUNT), np.float32) if shared else np.empty((3, COUNT), np.float32)
    array[...] = values(comm.rank, array.shape)
    windows = windows_of(comm, array)
    assert [(each.rank, each.shape, each.dtype) for each in windows] == [
        (rank, (3, COUNT), "float32") for rank in range(3)
    ]
    if comm.rank == 0:
        hear()  # Its own code does nothing while the others work.
        assert sorted(service.wait(7) for _ in range(2)) == [1, 2]
        assert_same(array[1:], np.stack([values(10 + rank, COUNT) for rank in (1, 2)]))
        return None
    first_row = values(0, array.shape)[0]
    for start, count in ((0, 0), (5, 1), (3, 16_384), (1, COUNT - 1)):
        assert_same(
            service.get(np.empty((count, 2), np.float32)[:, 0], windows[0], start), first_row[start : start + count]
        )
    row, offset = values(10 + comm.rank, COUNT), comm.rank * COUNT
    head, own = np.empty(9, np.float32), np.empty(4, np.float32)
    service.batch(
        [hcomm.Put(row[:100], windows[0], offset), hcomm.Get(head, windows[0]), hcomm.Get(own, windows[comm.rank])]
    )
    assert_same(head, first_row[:9])
    assert_same(own, array[0, :4])
    in_threads(lambda at: service.put(row[at : at + 100], windows[0], offset + at), [100, 200, 300])
    service.put(row[::-1].copy()[::-1][400:], windows[0], offset + 400, notify=7)
    tell()
    return window_state(windows[0]).data is not None


@pytest.mark.parametrize("shared", [False, True])
@each_path
def test_puts_and_gets_need_nothing_of_the_target(cluster, setup, shared):
    job = cluster.start(access_a_sleeping_rank, setup, shared)
    job.hear([1, 2])
    job.tell(ranks=[0])
    assert job.results()[1:] == [shared and setup.link == "shm"] * 2


def race_notifies(comm, shared):
    array = comm.empty(COUNT, np.int32) if shared else np.empty(COUNT, np.int32)
    window = windows_of(comm, array)[1]
    for turn in range(25):
        if comm.rank == 0:
            comm.one_sided.put(np.full(COUNT, turn, np.int32), window, notify=1)
            comm.one_sided.wait(2, 1)
        else:
            comm.one_sided.wait(1, 0)
            assert (array[::-1] == turn).all()
            comm.one_sided.notify(0, 2)


@pytest.mark.parametrize("shared", [False, True])
@setups(Setup(2), Setup(2, "tcp", "unix"))
def test_a_notify_is_seen_only_after_the_data(cluster, setup, shared):
    cluster.run(race_notifies, setup, shared)


def be_refused(comm, shared):
    service, make = comm.one_sided, comm.empty if shared else np.empty
    arrays = [make(COUNT, np.float64) for _ in range(3)]
    for array in arrays:
        array[:] = 5
    usual, fixed, gone = (windows_of(comm, array, read_only=array is arrays[1]) for array in arrays)
    service.deregister(gone[comm.rank])
    service.deregister(gone[comm.rank])
    comm.barrier()
    for rank in range(comm.size):
        for call, error, words in [
            (
                lambda r: service.put(np.ones(2), usual[r], COUNT - 1, notify=3),
                hcomm.InvalidArgumentError,
                "out of bounds",
            ),
            (lambda r: service.get(np.ones(COUNT + 1), usual[r]), hcomm.InvalidArgumentError, "out of bounds"),
            (lambda r: service.put(np.ones(1), usual[r], -1), hcomm.InvalidArgumentError, "offset=-1"),
            (lambda r: service.put(np.ones(COUNT), fixed[r]), hcomm.InvalidArgumentError, "read-only"),
            (lambda r: service.put(np.ones(1, int), usual[r]), hcomm.InvalidArgumentError, "int64"),
            (lambda r: service.get(np.ones(1), gone[r]), hcomm.NotFoundError, "deregistered"),
            (lambda r: service.put(np.ones(1), r), hcomm.InvalidArgumentError, "not a window"),
        ]:
            with raises(error, words):
                call(rank)
        with raises(hcomm.NotFoundError):
            service.batch([hcomm.Put(np.ones(1), gone[rank]), hcomm.Get(got := np.zeros(COUNT), fixed[rank])])
        assert (got == 5).all()
    with raises(hcomm.InvalidArgumentError, "contiguous"):
        service.register(np.ones(8)[::2])
    with raises(hcomm.CommTimeoutError, "notify 3"):
        service.wait(3, timeout=0.1)
    comm.barrier()
    assert all((array == 5).all() for array in arrays)


@pytest.mark.parametrize("shared", [False, True])
@setups(Setup(2), Setup(3, "mixed", "mixed"))
def test_a_refusal_harms_neither_side(cluster, setup, shared):
    cluster.run(be_refused, setup, shared)


def use_a_rank_that_goes(comm, how):
    window = windows_of(comm, comm.empty(COUNT))[1]
    if comm.rank == 1:
        tell()
        return hear()
    with raises(hcomm.PeerLostError, "rank 1", ranks=[1]):
        comm.one_sided.put(np.ones(COUNT), window)
        tell()
        while True:
            try:
                comm.one_sided.put(np.ones(COUNT), window)
            except hcomm.NotFoundError:  # It deregisters as it leaves.
                assert how == "leaves"
                time.sleep(0.01)
    with raises(hcomm.PeerLostError, ranks=[1]):
        comm.one_sided.wait(0, 1)
    return None


@pytest.mark.parametrize("how", ["dies", "leaves"])
@setups(Setup(2), Setup(2, "tcp", "unix"))
def test_a_target_that_has_gone_is_named(cluster, setup, how):
    job = cluster.start(use_a_rank_that_goes, setup, how)
    job.hear()
    if how == "dies":
        job.workers[1].signal(signal.SIGKILL)
    else:
        job.tell(ranks=[1])
        job.results([1])
    job.results([0])


def access_beside_a_wait(comm):
    array, stream, source = np.zeros(3), comm.stream(), comm.stream("source")
    window = windows_of(comm, array)[1 - comm.rank]
    source.recv(np.zeros(1), comm.rank)
    waiting = stream.wait(source.record(), timeout=0.2)
    for value in (1.0, 2.0):  # While the stream waits, and when it has done so in vain.
        comm.one_sided.put(np.full(3, value), window, notify=0)
        comm.one_sided.wait(0)
        with raises(hcomm.CommTimeoutError):
            waiting.wait()
    with raises(hcomm.CommTimeoutError):
        stream.synchronize()
    comm.send(np.zeros(1), comm.rank)
    assert (array == 2).all() and comm.all_reduce(1) == 2


def test_accesses_take_no_notice_of_a_streams_waits(cluster):
    cluster.run(access_beside_a_wait, Setup(2))


def put_a_long_batch(comm):
    array, sent = np.zeros(1500), values(1, 1500, np.float64)
    window = windows_of(comm, array)[0]
    if comm.rank == 1:
        state_of(comm).session.mailbox().pending_max = 1000
        comm.one_sided.batch([hcomm.Put(sent[at : at + 1], window, at) for at in range(len(sent))], timeout=10)
    comm.barrier()
    assert_same(array, sent if comm.rank == 0 else np.zeros(len(sent)))


def test_a_batch_may_be_longer_than_the_limit_on_transfers(cluster):
    cluster.run(put_a_long_batch, Setup(2))


def interrupt_a_copy(comm, how):
    windows = windows_of(comm, comm.empty(3))
    if comm.rank == 1:
        with raises(hcomm.PeerLostError, ranks=[0]):
            comm.one_sided.wait(0, timeout=5)
        comm.one_sided.deregister(windows[1])
        return

    def handle_signal(_):
        if how == "raises":
            raise KeyboardInterrupt
        if how == "forks":
            if not (child := os.fork()):
                signal.alarm(3)
                comm.one_sided.deregister(windows[0])
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        comm.destroy()

    outcome = pytest.raises(KeyboardInterrupt) if how == "raises" else contextlib.nullcontext()
    with mock.patch.object(accesses, "_copy", handle_signal), outcome:
        comm.one_sided.put(np.ones(3), windows[how == "raises"])
    with raises(hcomm.ClosedError, "aborted"):
        comm.barrier(timeout=1)


@pytest.mark.parametrize("how", ["raises", "destroys", "forks"])
def test_a_signal_in_the_middle_of_a_copy_leaves_nobody_waiting(cluster, how):
    cluster.run(interrupt_a_copy, Setup(2), how, fresh=True)


def use_tilings(comm):
    rank, size, shape = comm.rank, comm.size, (2 * comm.size, 5)
    tiles = np.stack([values(each, (2, *shape)) for each in range(size)], axis=1)  # By tile, then by rank.
    own_rows = slice(2 * rank, 2 * rank + 2)
    results = {
        "all_reduce": lambda tile: reduced(tile, "max"),
        "reduce_scatter": lambda tile: reduced(tile, "max")[own_rows],
        "all_gather": lambda tile: tile,
        "all_to_all": lambda tile: tile[:, own_rows].reshape(shape),
    }
    for collective, result_of in results.items():
        fields = {"collective": collective, "reduction": "max", "tile_count": 2}
        context = hcomm.alloc_com_resource_by_tiling(comm, hcomm.Tiling(**fields, dtype="f4", tile_shape=shape))
        again = hcomm.Tiling(**fields, dtype=np.float32, tile_shape=list(shape))
        assert hcomm.alloc_com_resource_by_tiling(comm, again, comm.stream()) is context
        assert (context.rank, context.size, context.workspace.nbytes) == (rank, size, 16 << 20)
        after, before = (rank + 1) % size, (rank - 1) % size
        context.put(tiles[0, after], after, 0, notify=0)
        if context.windows_in[after] is None:
            context.put(tiles[1, after], after, 1)
        else:
            context.windows_in[after][1] = tiles[1, after]
        context.notify(after, 1)
        for tile in range(2):
            assert context.wait(tile) == before
            assert_same(context.run(tile).wait(), result_of(tiles[tile]))
        comm.barrier()
    assert_same(context.get(np.empty(shape, "f4"), after, 1), tiles[1][:, 2 * after : 2 * after + 2].reshape(shape))
    with raises(hcomm.InvalidArgumentError, "tile=2"):
        context.run(2)
    context.notify(rank, 4)
    with raises(hcomm.CommTimeoutError):
        comm.one_sided.wait(4, timeout=0.05)  # The context's numbers are its own.
    comm.barrier()
    return [window is not None for window in context.windows_out]


@each_path
def test_a_tiling_context_has_every_ranks_windows(cluster, setup):
    viewed = cluster.run(use_tilings, setup)
    assert viewed == [[rank == other or setup.link == "shm" for other in range(3)] for rank in range(3)]


def tile_differently(comm):
    fields = {"collective": "all_reduce", "dtype": "f4", "tile_shape": (4,), "tile_count": 2}
    for change, error in [
        ({"collective": "broadcast"}, hcomm.NotSupportedError),
        ({"reduction": "bor"}, hcomm.NotSupportedError),
        ({"collective": "all_gather", "reduction": ["sum"]}, hcomm.InvalidArgumentError),
        ({"tile_count": 0}, hcomm.InvalidArgumentError),
        ({"collective": "all_to_all"}, hcomm.InvalidArgumentError),
    ]:
        with raises(error):
            hcomm.alloc_com_resource_by_tiling(comm, hcomm.Tiling(**fields | change))
    with raises(hcomm.MismatchError, "3 x (4,)", ranks=[1]):
        hcomm.alloc_com_resource_by_tiling(comm, hcomm.Tiling(**fields | {"tile_count": 2 + (comm.rank == 1)}))


def test_bad_and_differing_tilings_are_refused(cluster):
    cluster.run(tile_differently, Setup(3))


def tile_from_threads(comm):
    tiling, contexts = hcomm.Tiling(collective="all_reduce", dtype="f4", tile_shape=(4,), tile_count=2), []
    time.sleep(0.3 * comm.rank)  # So that both threads of rank 0 are asking at once.
    in_threads(lambda _: contexts.append(hcomm.alloc_com_resource_by_tiling(comm, tiling)), range(2 - comm.rank))
    assert contexts[0] is contexts[-1] and comm.all_reduce(1) == 2


def test_threads_that_ask_at_once_get_one_context(cluster):
    cluster.run(tile_from_threads, Setup(2), config={"timeout": 5})


def use_workspaces(comm):
    memory, is_new = comm.workspace("state", 1000)
    assert (is_new, memory.nbytes, memory.any()) == (True, 1000, False)
    memory[:] = 9
    again, is_new = comm.workspace("state", 1000)
    assert not is_new and (again == 9).all() and comm.workspace("", 8)[1]
    with raises(hcomm.InvalidArgumentError, "'state' has 1000 bytes, not 1001"):
        comm.workspace("state", 1001)


@each_hosting
def test_a_workspace_is_found_again_by_its_tag(cluster, setup):
    cluster.run(use_workspaces, setup)


@pytest.mark.parametrize("hosting", [[], ["--daemons"]], ids=["embedded", "daemons"])
@pytest.mark.parametrize("name", ["planned_step", "parameter_server", "fused_matmul_all_reduce"])
def test_an_example_checks_its_own_result(cluster, name, hosting):
    process = cluster.python(
        "-m", "hcomm", "run", "-n", 3, *hosting, Path(__file__).parents[2] / "examples" / f"{name}.py"
    )
    assert (process.wait(), process.stdout.count("correct"), process.stderr) == (0, 3, "")


def deregister_under_fire(comm, shared):
    array = comm.empty(4 * COUNT, np.int64) if shared else np.empty(4 * COUNT, np.int64)
    for _ in range(10):
        window = windows_of(comm, array)[1]
        if comm.rank == 0:
            with raises(hcomm.NotFoundError):
                comm.one_sided.put(ones := np.ones(len(array), np.int64), window, notify=0)
                while True:
                    comm.one_sided.put(ones, window)
        else:
            comm.one_sided.wait(0)
            comm.one_sided.deregister(window)
            array[::-1] = 0
        comm.barrier()
        assert comm.rank == 0 or not array.any()


@pytest.mark.parametrize("shared", [False, True])
def test_nothing_writes_an_array_once_it_is_deregistered(cluster, shared):
    cluster.run(deregister_under_fire, Setup(2), shared)
