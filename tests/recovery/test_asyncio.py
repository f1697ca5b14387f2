"""hcomm.aio: the ways to join a job that has begun, and an event loop that outlasts a frozen daemon."""

import asyncio
import signal

import numpy as np

import hcomm
from harness import TOKEN, Setup, hear, raises, setups, tell
from harness.faults import assert_all


async def hear_on_the_loop():
    return await asyncio.to_thread(hear)


async def add_up(comm):
    ahead, behind, got = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, np.zeros(1, int)
    await asyncio.gather(comm.send(np.array([comm.rank]), ahead), comm.recv(got, behind))
    assert (got[0], comm.status, type(comm)) == (behind, "ready", hcomm.aio.Communicator)
    return comm.rank, await comm.all_reduce(comm.rank + 1)


async def admit_one(comm):
    tell(comm.root_info)
    grown = await comm.grow(1)
    assert (comm.status, grown.previous_ranks) == ("closed", [0, None])
    return await add_up(grown)


async def come_in(root_info, config):
    async with hcomm.aio.join(root_info, config) as comm:
        result = await add_up(comm)
    assert comm.status == "closed"
    return result


@setups(Setup(1), Setup(1, hosting="unix"))
def test_join(cluster, setup):
    job = cluster.start(admit_one, setup)
    newcomer = cluster.start_each(come_in, [(*job.hear(), *cluster.configs(setup))])
    assert job.results() + newcomer.results() == [(0, 3), (1, 3)]


async def fail_between_calls(comm):
    await add_up(comm)
    if comm.rank == 1:
        raise RuntimeError("out of data")
    await hear_on_the_loop()
    return await add_up(comm)


async def take_over(config):
    with raises(hcomm.NotFoundError, "'other'"):
        await hcomm.aio.attach("other", config)
    async with hcomm.aio.attach("job", config, rank=1) as comm:
        assert comm.describe()["streams"]["default"]["finished"] == 1
        return await add_up(comm)


@setups(Setup(2, hosting="unix"), Setup(2, hosting="remote"))
def test_attach(cluster, setup):
    job = cluster.start(fail_between_calls, setup, config={"name": "job", "reattach_timeout": 30})
    assert_all(job.outcomes([1]), RuntimeError, "out of data", ranks=None)
    job.tell(ranks=[0])
    config = hcomm.Config(daemon=job.daemons[1].address(setup.hosting), token=TOKEN)
    assert [cluster.call(take_over, config), *job.results([0])] == [(1, 3), (0, 3)]


async def save(comm):
    async with comm.create_sub_comm([1, 0], name="pair"):
        await comm.barrier()
        snapshot = await comm.fetch_snapshot(7)
        assert snapshot == comm.snapshot(7)
    return snapshot


async def restore(snapshot, config, root):
    with raises(hcomm.InvalidArgumentError, "damaged"):
        await hcomm.aio.recover(snapshot[:-1], config, root=root)
    comm, step = await hcomm.aio.recover(snapshot, config, root=root)
    async with comm, comm.create_sub_comm([1, 0], name="pair") as pair:
        assert comm.previous_completed == [{"default": 1}] * 2
        return step, await add_up(comm), await add_up(pair)


@setups(Setup(2, hosting="mixed"))
def test_recover(cluster, setup):
    snapshots, root = cluster.run(save, setup), cluster.free_address()
    arguments = [(*each, root) for each in zip(snapshots, cluster.configs(setup, token=TOKEN), strict=True)]
    assert cluster.start_each(restore, arguments).results() == [(7, (0, 3), (1, 3)), (7, (1, 3), (0, 3))]


async def go_on_while_the_daemon_is_frozen(comm):
    """The test thaws the daemon only when told, so a call that held the event loop would never return."""
    tell()
    await hear_on_the_loop()
    assert (comm.status, comm.describe()["size"], comm.rank_table.size, comm.local_rank) == ("ready", 1, 1, 0)
    assert isinstance(comm.root_info, hcomm.RootInfo)
    got = np.zeros((40, 1), int)  # More messages than a ring has cells.
    fetches = comm.fetch_status(), comm.fetch_description(), comm.fetch_snapshot(1)
    calls = [comm.stream("side").all_reduce(5), *(comm.recv(row, 0) for row in got)]
    calls += [comm.send(np.array([number]), 0) for number in range(len(got))]
    await asyncio.sleep(0.1)
    assert not any(work.done() for work in fetches)
    tell()
    status, description, snapshot, total, *_ = await asyncio.gather(*fetches, *calls)
    assert (status, description["size"], type(snapshot), total) == ("ready", 1, bytes, 5)
    assert got.ravel().tolist() == list(range(len(got)))

    tell()
    await hear_on_the_loop()
    comm.suspend()
    assert comm.status == "suspended"
    tell()
    await comm.resume()
    assert await comm.all_reduce(5) == 5

    tell()
    await hear_on_the_loop()
    comm.abort("enough")
    assert comm.status == "closed"
    tell()


@setups(Setup(1, hosting="unix"), Setup(1, hosting="remote"))
def test_the_event_loop_runs_while_the_daemon_is_frozen(cluster, setup):
    job = cluster.start(go_on_while_the_daemon_is_frozen, setup, config={"liveness_timeout": 600})
    for _ in range(3):
        job.hear()
        job.daemons[0].signal(signal.SIGSTOP)
        job.tell()
        job.hear()
        job.daemons[0].signal(signal.SIGCONT)
    job.results()
