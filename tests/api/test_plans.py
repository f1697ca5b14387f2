"""Plans, and the order of streams."""

import gc
import signal
import threading
import time
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import hcomm
from harness import Setup, assert_same, each_hosting, each_path, hear, raises, reduced, setups, tell, values, wait_until
from hcomm._plans import handoffs

MIXED = Setup(5, "mixed", "mixed")


def started(comm):
    return comm.describe()["streams"]["default"]["started"]


def replay_every_collective(comm):
    rank, size = comm.rank, comm.size
    counts = [each % 3 for each in range(size)]

    def make(shape, dtype=np.float32):
        """Ranks differ in how their arrays lie."""
        shape = np.atleast_1d(shape).tolist()
        kinds = (np.zeros(shape, dtype), comm.empty(shape, dtype), np.zeros((*shape, 2), dtype)[..., 0])
        return kinds[rank % 3]

    inputs = {
        "small": make(7),
        "next": make((3, 5)),
        "empty": make(0),
        "int": make(9, np.int16),
        "large": make(2 * comm.describe()["segment_bytes"] // 4 + 1),
        "blocks": make((size, 3)),
        "rows": make((counts[rank], 2)),
        "packed": make((sum(counts), 2)),
        "told": make(5, "U3"),
    }

    def calls(on, x):
        return [
            on.all_reduce(x["small"]),
            on.all_reduce(x["next"], out=make((3, 5))),
            on.all_reduce(x["empty"]),
            on.all_reduce(x["small"]),  # Needs the first one's result.
            on.all_reduce(x["int"], op="max"),
            gathered := on.all_gather(x["small"]),
            on.reduce_scatter(gathered),
            on.all_reduce(x["large"]),
            on.broadcast(x["told"], root=1),
            on.reduce(x["next"], root=size - 1),
            on.gather(x["int"], root=1),
            on.scatter(x["blocks"] if rank == 0 else None, out=make(3)),
            on.barrier(),
            on.all_to_all(x["blocks"]),
            on.reduce_scatter_v(x["packed"], counts),
            *on.all_gather_v(x["rows"], counts=counts),
            *on.all_to_all_v([x["rows"]] * size, recv_counts=counts),
        ]

    with comm.plan("all") as plan:
        results = calls(plan, inputs)
        for step in range(3):
            for index, array in enumerate(inputs.values()):
                array[...] = np.random.default_rng([step, rank, index]).integers(0, 99, array.shape)
            expected = calls(comm, {name: array.copy() for name, array in inputs.items()})
            assert (plan.run(comm.stream("side")).wait() if step == 1 else plan.run()) is None
            for result, due in zip(results, expected, strict=True):
                assert result is due is None or assert_same(result, due) is None


@pytest.mark.parametrize("buffer_size", [None, 64 << 10])
@setups(Setup(3), Setup(3, "grpc", "unix"), Setup(3, "tcp", "remote"), MIXED)
def test_a_plan_gives_what_the_single_calls_give(cluster, setup, buffer_size):
    cluster.run(replay_every_collective, setup, config={"buffer_size": buffer_size})


def fuse_and_hand_off(comm):
    arrays = [values(100 * comm.rank + index, 256) for index in range(100)]
    explained = [comm.explain("all_reduce", 1024)] * 100 + [comm.explain("all_gather", 40)]
    scratch = comm.empty(sum(each.scratch_bytes for each in explained), np.uint8)
    plan = comm.plan("fused", scratch=scratch)
    for array in arrays:
        plan.all_reduce(array)
    gathered = plan.all_gather(values(comm.rank, 10))
    with mock.patch.object(handoffs._Batch, "run", autospec=True, side_effect=handoffs._Batch.run) as hand_off:
        plan.run()
    assert (started(comm), hand_off.call_count, bool(scratch.any())) == (2, 1, True)
    hand_off.reset_mock()  # It holds on to the arrays.
    for index, array in enumerate(arrays):
        assert_same(array, reduced([values(100 * rank + index, 256) for rank in range(comm.size)]))
    assert_same(gathered, np.stack([values(rank, 10) for rank in range(comm.size)]))

    held = weakref.ref(arrays[0])
    del arrays
    plan.close()
    plan.close()
    gc.collect()
    assert held() is None
    with raises(hcomm.ClosedError, "'fused'"):
        plan.run()
    comm.plan("fused").run()  # The tag is free, and an empty plan is a barrier.


@each_hosting
def test_small_all_reduces_are_fused_and_handed_off_once(cluster, setup):
    cluster.run(fuse_and_hand_off, setup)


def slice_over_helpers(comm):
    count = 3_200_003
    x = np.zeros((count, 1 + comm.rank), np.float32)[:, 0]
    x[:] = values(comm.rank, count)
    helpers = [comm.stream(f"helper {index}") for index in range(comm.explain("all_reduce", x.nbytes).helper_streams)]
    plan = comm.plan("sliced", streams=helpers)
    plan.all_reduce(x)
    with raises(hcomm.InvalidArgumentError, "helper"):
        plan.run(helpers[0])
    plan.run()
    assert_same(x, reduced([values(rank, count) for rank in range(comm.size)]))
    assert {name: each["finished"] for name, each in comm.describe()["streams"].items()} == {
        "default": 1,
        "helper 0": 2,
        "helper 1": 1,
    }
    work = plan.run(comm.stream())
    comm.destroy()
    work.wait()


@setups(Setup(2), Setup(2, "tcp", "unix"))
def test_helper_streams_each_take_a_slice(cluster, setup):
    cluster.run(slice_over_helpers, setup)


def record_differently(comm):
    plan, first = comm.plan("step"), np.ones(100_000)
    plan.all_reduce(first)
    plan.all_reduce(np.ones(3))
    plan.all_reduce(np.ones(2 if comm.rank == 1 else 3))
    plan.all_reduce(np.ones(3 if comm.rank == 1 else 2))  # Fused, the sizes add up alike.
    with raises(hcomm.MismatchError, "plan step", ranks=[1]):
        plan.run()


@each_path
def test_ranks_that_recorded_different_plans_are_told_so(cluster, setup):
    cluster.run(record_differently, setup)


def miscount(comm, sent, expected):
    plan, rows = comm.plan("step"), sent if comm.rank == 0 else 1
    plan.all_to_all_v([np.ones(1), np.ones(rows)], recv_counts=[expected if comm.rank == 1 else 1, 1])
    with raises(hcomm.MismatchError):
        plan.run()
        comm.barrier()


@pytest.mark.parametrize(("sent", "expected"), [(0, 2), (2, 0), (1 << 16, 1 << 17)])
def test_counts_that_disagree_in_a_plan_are_a_mismatch(cluster, sent, expected):
    cluster.run(miscount, Setup(2), sent, expected, config={"timeout": 5})


def misuse_plans(comm):
    plan, x = comm.plan("p", scratch=comm.empty(64, np.uint8)), np.ones(4 * comm.size)
    for call, words in [
        (lambda: comm.plan("p"), "already"),
        (lambda: comm.plan(""), "tag"),
        (lambda: comm.plan("q", streams=["side"]), "not a stream"),
        (lambda: comm.plan("q", scratch=np.zeros(64)[::2]), "contiguous"),
        (lambda: plan.all_reduce(1.0), "scalars"),
        (lambda: plan.all_reduce(x, timeout=1), "timeout"),
        (lambda: plan.all_gather_v(x), "counts"),
        (lambda: plan.all_to_all(x, out=x), "apart"),
        (lambda: plan.all_reduce(x, out=np.ones(1)), "out"),
    ]:
        with raises(hcomm.InvalidArgumentError, words):
            call()
    plan.all_reduce(x)
    plan.all_reduce(x.copy())
    with raises(hcomm.InvalidArgumentError, "bytes of scratch"):
        plan.run()
    (other := comm.plan("other")).all_reduce(x)
    other.run()
    assert (x == comm.size).all()
    with raises(hcomm.InvalidArgumentError, "has run"):
        other.barrier()


@each_hosting
def test_misuse_is_refused_and_breaks_nothing(cluster, setup):
    cluster.run(misuse_plans, setup)


def share_between_plans(comm, shared):
    streams, scratch = [comm.stream("first"), comm.stream("second")], comm.empty(1024, np.uint8)
    arrays = [values(10 * index + comm.rank, (2, 8 if shared == "scratch" else 2 << 20)) for index in range(2)]
    expected = [reduced([values(10 * index + rank, arrays[0].shape) for rank in range(2)]) for index in range(2)]
    plans = [
        comm.plan(f"p{index}", **({"scratch": scratch} if shared == "scratch" else {"streams": [streams[1 - index]]}))
        for index in range(2)
    ]
    for plan, array in zip(plans, arrays, strict=True):
        for row in array:
            plan.all_reduce(row)
    if shared == "scratch":
        with raises(hcomm.InvalidArgumentError, "overlaps the scratch"):
            plans[0].all_reduce(scratch[-8:])
    # Rank 0 starts the second plan while its first waits for rank 1, which refuses a call to stay in step.
    if comm.rank == 0:
        streams[1].wait(gate_after_recv(comm))
        second, first = plans[1].run(streams[1]), plans[0].run(streams[0])
        wait_until(lambda: comm.describe()["streams"].get("first", {}).get("started"))
        comm.send(np.zeros(1), comm.rank)
        with raises(hcomm.InvalidArgumentError, "plan 'p1'", shared, "plan 'p0'"):
            second.wait(20)
        comm.barrier()
    else:
        with raises(hcomm.InvalidArgumentError):
            streams[1].barrier(timeout=-1)
        comm.barrier()
        first = plans[0].run(streams[0])
    first.wait()
    plans[1].run()
    for array, due in zip(arrays, expected, strict=True):
        assert_same(array, due)


def gate_after_recv(comm):
    """An event that happens when this rank sends itself one number."""
    (source := comm.stream("source")).recv(np.zeros(1), comm.rank)
    return source.record()


@pytest.mark.parametrize("shared", ["scratch", "helper stream"])
@setups(Setup(2), Setup(2, hosting="unix"))
def test_plans_that_share_something_run_only_in_turn(cluster, setup, shared):
    cluster.run(share_between_plans, setup, shared)


def interrupt_a_plan(comm, where):
    def interrupt(*_):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        raise ZeroDivisionError

    helper, x = comm.stream("helper"), np.ones(2 << 20, np.float32)
    plan = comm.plan("p", streams=[helper])
    plan.all_reduce(np.ones(3))
    plan.all_reduce(x)
    if comm.rank == 1:
        helper.wait(gate_after_recv(comm))  # Its slice never starts.
        with raises(hcomm.PeerLostError, "ZeroDivisionError", ranks=[0]):
            plan.run()
        return
    lane = comm._queue._lane
    if where == "between calls":
        lane.run_steps = lambda *args, run=lane.run_steps: interrupt(run(*args))
    else:
        signal.signal(signal.SIGALRM, interrupt)
        lane.run = lambda call, *args, run=lane.run: (run(call, *args), call.count > 3 and signal.alarm(1))
    with pytest.raises(ZeroDivisionError):
        plan.run()
    assert all(future.done() for future in helper._queue._queued.copy())
    with raises(hcomm.ClosedError, "ZeroDivisionError"):
        comm.barrier(timeout=1)


@pytest.mark.parametrize("where", ["between calls", "waiting for a helper"])
def test_an_interrupted_plan_leaves_nothing_running_or_waiting(cluster, where):
    cluster.run(interrupt_a_plan, Setup(2), where, fresh=True)


def order_streams(comm):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    with comm.split(0) as other:
        first, second, x, seen = comm.stream("first"), other.stream("second"), np.zeros(50_000), np.zeros(50_000)
        first.recv(x, before)
        second.wait(event := first.record())
        total = second.all_reduce(x, out=np.empty_like(x))
        second.send(x, after, tag=1)
        comm.barrier()
        assert not event.done() and not total.done()
        comm.barrier()
        comm.send(np.full(len(x), comm.rank + 1.0), after)
        other.recv(seen, before, tag=1)
        assert (total.wait() == comm.size * (comm.size + 1) / 2).all() and event.wait() is None
        assert (seen == (before - 1) % comm.size + 1).all()


@each_hosting
def test_an_event_orders_work_across_streams_and_communicators(cluster, setup):
    cluster.run(order_streams, setup)


def wait_in_vain(comm):
    source, waiter, x = comm.stream("source"), comm.stream(), np.ones(3)
    never = source.recv(np.zeros(1), comm.rank, timeout=1.5)
    event = source.record()
    for timeout, words in ((0.05, "for an event"), (None, "no matching send")):
        for call in (waiter.wait(event, timeout=timeout).wait, waiter.all_reduce(x).wait, comm.barrier):
            with raises(hcomm.CommTimeoutError, words):
                call()
        for call in (lambda: comm.send(x, comm.rank), waiter.record().wait, waiter.synchronize):
            with raises(hcomm.CommTimeoutError, words):
                call()
    assert never.done() and (x == 1).all() and comm.all_reduce(1) == comm.size

    with hcomm.comm_init_all(1)[0] as alone:
        source.recv(x, comm.rank, tag=1)
        blocked = alone.stream().wait(source.record())
        alone.abort()
        with raises(hcomm.ClosedError):
            blocked.wait()
    comm.send(x, comm.rank, tag=1)


@setups(Setup(2), Setup(2, hosting="unix"))
def test_an_error_or_a_timeout_reaches_whatever_waits(cluster, setup):
    cluster.run(wait_in_vain, setup)


def send_past_a_collective(comm):
    stream, x = comm.stream("side"), np.full(3, comm.rank + 1.0)
    if comm.rank == 0:
        stream.wait(gate_after_recv(comm))
        stream.barrier()
        stream.send(x, 1)
        comm.send(np.zeros(1), comm.rank)
    else:
        comm.recv(x, 0, timeout=5)
        stream.barrier()
    stream.synchronize()
    assert (x == 1).all()


def test_a_held_send_waits_for_the_event_and_not_for_later_collectives(cluster):
    cluster.run(send_past_a_collective, Setup(2))


def hold_too_many(comm):
    (stream := comm.stream()).wait(gate_after_recv(comm))
    for _ in range(100):
        stream.send(b"", 0)
    with (
        mock.patch("hcomm._streams.queue.PENDING_TRANSFERS_MAX", 100),
        raises(hcomm.InvalidArgumentError, "100 sends and"),
    ):
        stream.send(b"", 0)
    comm.abort()


def test_sends_held_behind_an_event_are_bounded(cluster):
    cluster.run(hold_too_many, Setup(1), fresh=True)


def record_after_synchronize(comm):
    stream, may_go_on = comm.stream("side"), threading.Event()
    failing = stream.wait(gate_after_recv(comm), timeout=0.2)
    failing._future.add_done_callback(lambda _: may_go_on.wait(5))  # As if its thread had lost the core here.
    with raises(hcomm.CommTimeoutError):
        stream.synchronize()
    event = stream.record()
    may_go_on.set()
    comm.send(np.zeros(1), 0)
    assert event.wait() is None


def test_an_event_does_not_carry_an_error_from_before_synchronize(cluster):
    cluster.run(record_after_synchronize, Setup(1))


def mapped_files(pids):
    """The shared memory that any of those processes has mapped, by inode."""
    lines = (line for pid in pids for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
    return {int(line.split()[4]) for line in lines if "memfd:hcomm" in line}


def run_plans_and_close_them(comm):
    comm.all_reduce(np.ones(100_000))  # Links and staging memory are made on first use, and stay.
    tell()
    hear()
    plans = [comm.plan(f"plan {number}") for number in range(5)]
    for plan in plans:
        plan.all_reduce(np.ones(8000))
        plan.all_gather(comm.empty(100_000, np.uint8))
        plan.run()
    tell()
    hear()
    for plan in plans:
        plan.close()
    tell()
    while hear():
        comm.barrier()


@setups(Setup(2, "shm"), Setup(2, "shm", "unix"))
def test_closed_plans_leave_no_mapping_in_any_rank_or_daemon(cluster, setup):
    job = cluster.start(run_plans_and_close_them, setup)
    pids = [process.pid for process in (*job.workers, *job.daemons.values())]
    job.hear()
    before = mapped_files(pids)
    job.tell()
    job.hear()
    assert len(mapped_files(pids) - before) >= 10
    job.tell()
    job.hear()

    def is_all_unmapped():
        for rank in (0, 1, 1, 0):  # A rank unmaps what a peer has freed when it has to wait for that peer.
            job.tell(True, [rank])
            time.sleep(0.15)
        return mapped_files(pids) <= before

    wait_until(is_all_unmapped)
    job.tell(False)
    job.results()
