"""Streams, Work, threads and hcomm.aio."""

import asyncio
import gc

import numpy as np
import pytest

import hcomm
import hcomm.aio
from harness import (
    Checker,
    Setup,
    assert_same,
    covering_setups,
    each_hosting,
    each_path,
    in_threads,
    raises,
    reduced,
    setups,
    values,
)


def data(comm, turn, count=1000):
    """This rank's array, and the sum of all ranks'."""
    xs = [values(100 * turn + rank, count) for rank in range(comm.size)]
    return xs[comm.rank], reduced(xs)


def let_go(comm, *ranks):
    for rank in ranks:
        comm.send(np.ones(1), rank, tag=99)


def hold_until_let_go(comm):
    comm.recv(np.zeros(1), tag=99)


def use_threads_and_drop_work(comm):
    def on_its_own_stream(index):
        checker = Checker(comm, via=comm.stream(f"thread {index}") if index else None, seed=index)
        for count in (5, 20_000):
            checker.check(count, np.int32, ["all_reduce", "broadcast", "all_gather_v", "send_recv"])

    in_threads(on_its_own_stream, range(3))

    x, total = data(comm, 0, 100_000)
    comm.stream().all_reduce(x)
    comm.stream().all_reduce(np.ones(100_000))  # Nothing but hcomm holds this array.
    gc.collect()
    comm.barrier()
    assert_same(x, total)


@covering_setups
def test_threads_use_their_own_streams_and_dropped_work_still_runs(cluster, setup):
    cluster.run(use_threads_and_drop_work, setup)


def call_everything_on_a_stream(comm):
    stream = comm.stream("side")
    Checker(comm, via=stream).check((5, 3))
    Checker(comm, via=stream, layout="column", out_layout="reversed").check(3000)
    works = [stream.all_reduce(comm.rank), stream.barrier(), stream.all_gather_object(comm.rank)]
    works.append(stream.broadcast_object([comm.rank], root=2))
    assert all(isinstance(work, hcomm.Work) for work in works)
    assert [work.wait() for work in reversed(works)] == [[2], [0, 1, 2], None, 3]


@each_hosting
def test_work_gives_what_the_blocking_call_returns(cluster, setup):
    cluster.run(call_everything_on_a_stream, setup, config={"buffer_size": 64 << 10})


def queue_dependent_calls(comm):
    x = np.full(5000, comm.rank + 1, np.int64)
    stream = comm.stream("default")
    for _ in range(20):
        stream.all_reduce(x)
    gathered = stream.all_gather_v(x)
    comm.all_reduce(x)
    assert gathered.done()
    assert [set(part) for part in gathered.wait()] == [{6 * 3**19}] * 3
    assert set(x) == {6 * 3**20}

    works = [comm.stream("side").all_reduce(x, op="max") for _ in range(10)]
    comm.stream("side").synchronize()
    assert all(work.done() for work in works)


@each_path
def test_a_stream_keeps_order_and_blocking_calls_join_the_default_one(cluster, setup):
    cluster.run(queue_dependent_calls, setup)


def take_streams_in_different_orders(comm):
    names = ["a", "b", "c"]
    if comm.rank == 0:
        works = [comm.stream(name).all_reduce(ord(name)) for name in names]
        return [work.wait() for work in works]
    return [comm.stream(name).all_reduce(ord(name)).wait() for name in reversed(names)][::-1]


@each_path
def test_streams_match_by_name_and_do_not_wait_for_each_other(cluster, setup):
    assert cluster.run(take_streams_in_different_orders, setup) == [[3 * 97, 3 * 98, 3 * 99]] * 3


def outwait_work(comm):
    x, total = data(comm, 0)
    if comm.rank:
        hold_until_let_go(comm)
    work = comm.stream().all_reduce(x)
    if comm.rank == 0:
        with raises(hcomm.CommTimeoutError):
            work.wait(timeout=0.05)
        assert not work.done()
        let_go(comm, 1, 2)
    assert work.wait() is work.wait() is x
    assert (work.done(), work.exception()) == (True, None)
    assert_same(x, total)


@each_hosting
def test_an_expired_wait_only_stops_the_waiting(cluster, setup):
    cluster.run(outwait_work, setup)


def share_one_stream(comm):
    return in_threads(lambda _: [comm.all_reduce(np.ones(3000)).sum() for _ in range(25)], range(4))


@each_path
def test_threads_may_share_a_stream(cluster, setup):
    assert cluster.run(share_one_stream, setup) == [[[9000] * 25] * 4] * 3


def fail_on_a_stream(comm):
    stream = comm.stream("side")
    with raises(hcomm.InvalidArgumentError, "median"):
        stream.all_reduce(np.ones(3), op="median")
    assert stream.all_reduce(1).wait() == 3
    works = [stream.all_reduce(np.ones(3 + comm.rank)), stream.barrier()]
    for work in works:
        with raises(hcomm.MismatchError):
            work.wait()
        assert work.done()
        assert type(work.exception()) is hcomm.MismatchError
    with raises(hcomm.MismatchError):
        stream.synchronize()


@each_hosting
def test_bad_arguments_raise_at_once_and_failures_come_through_work(cluster, setup):
    cluster.run(fail_on_a_stream, setup)


def leave_with_work_queued(comm):
    pairs = [data(comm, turn, 30_000) for turn in range(6)]
    works = [comm.stream(f"stream {turn % 2}").all_reduce(x) for turn, (x, _) in enumerate(pairs)]
    comm.destroy()
    assert all(work.done() for work in works)
    for x, total in pairs:
        assert_same(x, total)


@each_path
def test_destroy_finishes_queued_work(cluster, setup):
    cluster.run(leave_with_work_queued, setup)


async def await_operations(comm):
    rank, size = comm.rank, comm.size
    x, total = data(comm, 0, 50_000)
    assert await comm.all_reduce(x) is x
    assert_same(x, total)

    # They are queued when called, so the order of awaiting does not matter.
    works = [comm.all_reduce(rank), comm.all_gather_object(rank), comm.barrier(), comm.stream("side").all_reduce(1)]
    for work in works[:: (-1) ** rank]:
        await work
    assert await asyncio.gather(*works) == [sum(range(size)), list(range(size)), None, size]

    out = np.zeros_like(x)
    exchange = comm.recv(out, (rank - 1) % size), comm.send(values(rank, 50_000), (rank + 1) % size)
    assert await asyncio.gather(*exchange) == [(rank - 1) % size, None]
    assert_same(out, values((rank - 1) % size, 50_000))

    with raises(hcomm.InvalidArgumentError, "root", size):
        comm.broadcast(x, root=size)

    half = await comm.split(rank % 2)
    assert await half.all_gather_object(rank) == list(range(rank % 2, size, 2))
    await half.destroy()
    backwards = await comm.create_sub_comm(list(range(size))[::-1])
    async with backwards:
        assert await backwards.broadcast_object(rank) == size - 1
    with raises(hcomm.ClosedError):
        await backwards.barrier()


@setups(Setup(1), Setup(2, "tcp"), Setup(3, "shm", "unix"), Setup(2, "grpc", "remote"), Setup(5, "mixed", "mixed"))
def test_aio_operations_are_awaited(cluster, setup):
    cluster.run(await_operations, setup)


async def cancel_an_await(comm):
    x, total = data(comm, 0)
    if comm.rank:
        await comm.recv(np.zeros(1), 0)
    work = comm.all_reduce(x)
    if comm.rank == 0:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(work, 0.05)
        assert not work.done()
        await asyncio.gather(comm.send(np.ones(1), 1), comm.send(np.ones(1), 2))
    assert await work is x
    assert_same(x, total)


@each_hosting
def test_cancelling_an_await_leaves_the_call_running(cluster, setup):
    cluster.run(cancel_an_await, setup)


async def run_all_ranks_on_one_loop(configs):
    root_info = await hcomm.aio.get_root_info(configs[0])

    async def as_rank(rank):
        comm = await hcomm.aio.comm_init_root_info(len(configs), root_info, rank, configs[rank])
        total = await comm.all_reduce(rank + 1)
        await comm.destroy()
        return total

    async with hcomm.aio.init(configs[0]) as alone:
        assert (alone.rank, alone.size, await alone.all_reduce(5)) == (0, 1, 5)
    return await asyncio.gather(*map(as_rank, range(len(configs))))


@each_hosting
def test_aio_never_blocks_its_loop(cluster, setup):
    assert cluster.call(run_all_ranks_on_one_loop, cluster.configs(setup)) == [6] * 3


async def raise_inside_async_with(comm):
    await comm.barrier()
    if comm.rank == 1:
        await comm.recv(np.zeros(1), 0)
        raise KeyError("no such batch")
    await comm.send(np.ones(1), 1)
    await comm.barrier()


@setups(Setup(2), Setup(2, hosting="unix"))
def test_an_exception_that_leaves_async_with_aborts(cluster, setup):
    lost, raised = cluster.start(raise_inside_async_with, setup).outcomes()
    assert (type(lost), lost.ranks, type(raised)) == (hcomm.PeerLostError, (1,), KeyError)
    assert "no such batch" in str(lost)


async def add_up_on_one_loop():
    comms = await hcomm.aio.comm_init_all(3)
    totals = await asyncio.gather(*(comm.all_reduce(comm.rank + 1) for comm in comms))
    await asyncio.gather(*(comm.destroy() for comm in comms))
    return totals


def test_all_ranks_can_share_one_event_loop(cluster):
    assert cluster.call(add_up_on_one_loop) == [6, 6, 6]
