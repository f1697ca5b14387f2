"""What operations return, in the hands of asyncio's own functions."""

import asyncio
import gc
import logging
from contextlib import suppress

import numpy as np
import pytest

import hcomm
from harness import DEADLINE_S, Setup, raises, setups, wait_until

each_pair = setups(*(Setup(2, hosting=hosting) for hosting in ("embedded", "unix", "remote")))


async def use_as_tasks(comm):
    def sums(*numbers):
        return [comm.stream("other").all_reduce(number + comm.rank) for number in numbers]

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(work) for work in (*sums(1), comm.all_reduce(2))]
    assert [task.result() for task in tasks] == [3, 4]
    assert await asyncio.gather(*sums(1, 2)) == [3, 5]
    assert sorted([await each for each in asyncio.as_completed(sums(3, 4))]) == [7, 9]
    assert await asyncio.wait_for(*sums(5), 30) == 11

    late, (soon,) = comm.recv_object(comm.rank), sums(6)
    runners = [asyncio.create_task(late), asyncio.create_task(late)]
    done, pending = await asyncio.wait({late, soon}, return_when=asyncio.FIRST_COMPLETED)
    assert (done, pending, soon.result()) == ({soon}, {late}, 13)
    assert await asyncio.wait(pending, timeout=0.01) == (set(), {late})
    await comm.send_object("late", comm.rank)
    assert await asyncio.wait(pending) == ({late}, set())
    assert [got.value for got in await asyncio.gather(*runners, late)] == ["late"] * 3
    assert isinstance(late, hcomm.Work) and late.wait().value == "late"
    with pytest.raises(TypeError, match="ensure_future takes it"):
        await asyncio.create_task(soon)
    assert await asyncio.ensure_future(soon) == 13

    with raises(hcomm.CommTimeoutError):
        await asyncio.create_task(comm.recv_object(timeout=0.01))
    assert await asyncio.create_task(comm.stream().barrier()) is None
    async with await asyncio.create_task(comm.split(comm.rank)) as alone:
        assert alone.size == 1


def test_a_work_is_a_coroutine_or_a_task_as_needed(cluster):
    cluster.run(use_as_tasks, Setup(2))


async def by_wait_for(work, wait_s):
    return await asyncio.wait_for(work, wait_s)


async def by_timeout(work, wait_s):
    async with asyncio.timeout(wait_s):
        return await work


async def poll_for_objects(comm):
    if comm.rank:
        for number in range(60):
            await comm.recv_object(0)
            await comm.send_object((number, np.ones(number % 2 * 100_000)), 0)
        return
    for give_up in (by_wait_for, by_timeout):
        for wait_s in (0, 0.01):
            with raises(TimeoutError):
                await give_up(work := comm.recv_object(), wait_s)
            assert work.cancelled()
    for number in range(60):
        await comm.send_object(None, 1)
        got = None
        while not got:
            with suppress(TimeoutError):
                got = await (by_wait_for, by_timeout)[number // 30](comm.recv_object(), number % 3 * 1e-4)
        assert got.value[0] == number


@each_pair
def test_cancelled_awaits_lose_no_object(cluster, setup):
    cluster.run(poll_for_objects, setup)


async def cancel_too_late(comm, also_times_out):
    got, work, limit = [], comm.recv_object(), asyncio.timeout(None)

    async def serve():
        async with limit:
            got.append((await work).value)
        await asyncio.Event().wait()

    task = asyncio.create_task(serve())
    await asyncio.sleep(0)
    comm.send_object("kept", 0).wait()
    work.wait()  # It holds the event loop, so the task has not seen the result.
    if also_times_out:
        limit.reschedule(0)
    task.cancel()
    await asyncio.wait([task], timeout=DEADLINE_S)
    assert (got, task.cancelled(), task.cancelling()) == (["kept"], True, 1)


@pytest.mark.parametrize("also_times_out", [False, True])
def test_a_task_that_is_cancelled_too_late_gets_the_object_and_then_ends(cluster, also_times_out):
    cluster.run(cancel_too_late, Setup(1), also_times_out)


async def abandon_a_receive(comm, give_up):
    warnings, out, handler = [], np.zeros(1), logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("hcomm").addHandler(handler)
    gc.disable()  # The warning must not have to wait for a collection.
    try:
        with suppress(TimeoutError):
            await give_up(kept := comm.recv(out, tag=1), 0.01)
        await comm.send(np.ones(1), 0, tag=1)
        assert await kept == 0 and out == 1
        del kept
        with suppress(TimeoutError):
            await give_up(comm.recv(out, tag=2), 0.01)
        await comm.send(np.full(1, 2.0), 0, tag=2)
        await asyncio.to_thread(wait_until, lambda: warnings)
    finally:
        gc.enable()
        logging.getLogger("hcomm").removeHandler(handler)
    (warning,) = warnings
    assert out == 2 and all(word in warning for word in ("tag=2", "cancel", "timeout="))


@pytest.mark.parametrize("give_up", [by_wait_for, by_timeout])
def test_a_message_that_nobody_will_look_at_is_logged(cluster, give_up):
    cluster.run(abandon_a_receive, Setup(1), give_up)
