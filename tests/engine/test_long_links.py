"""Calls over long links, and over links with several connections. Most tests only state that the links are long."""

import contextlib
import hashlib
import itertools
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import hcomm
from benchmarks import delay_line
from bootstrap.test_cluster_info import start, table_text
from harness import TOKEN, Checker, Setup, assert_same, hear, reduced, setups, tell, values, wait_until
from harness.cluster import Job
from harness.faults import LARGE, assert_others_lose, await_random_moment, work_until_stopped
from harness.relay import Relay, start_behind

KIB = 1024
LONG = {"round_trip": 0.1}


def start_on(cluster, servers, function, setup, **fields):
    table = hcomm.RankTable.parse(table_text(cluster.free_address(), servers))
    return start(cluster, function, [table] * setup.size, setup, **fields)


def check_every_call(comm):
    """Ranks differ in whether their arrays are staged, and so in where they pause between segments."""
    layout = "column" if comm.rank == 1 else "plain"
    for count in (3, 100_003):
        Checker(comm, layout=layout, shared=comm.rank % 2 == 0).check(count)
    return comm.describe()


@pytest.mark.parametrize(
    "servers, setup",
    [
        ([[0], [1]], Setup(2, "tcp", "mixed")),
        ([[0], [1], [2], [3]], Setup(4, "mixed", "mixed")),
        ([[0, 2, 3], [1, 4]], Setup(5)),
    ],
    ids=["1+1", "1+1+1+1", "3+2"],
)
def test_every_call_works_over_long_links(cluster, servers, setup):
    for description in start_on(cluster, servers, check_every_call, setup, buffer_size=1 << 20, **LONG).results():
        assert description.items() >= {**LONG, "has_long_links": True, "segment_bytes": 256 * KIB}.items()


@setups(Setup(3, "tcp", "mixed"))
def test_every_call_works_over_several_connections(cluster, setup):
    rank_config = {0: {"connections": 3}, 1: {"connections": 2}}
    descriptions = cluster.run(check_every_call, setup, config={"buffer_size": 1 << 20}, rank_config=rank_config)
    assert [(each["connections"], each["has_long_links"]) for each in descriptions] == [(3, False)] * 3


def digest_reductions(comm):
    """Of values whose sum depends on its order. Some overflow in an average, and some are zeros of either sign."""
    digests, algorithms, dice = {}, set(), np.random.default_rng(comm.rank)
    for count, dtype in [(60, np.float16), (24_000, np.float32), (420_000, np.float32)]:
        x = (dice.standard_normal(count) * 10.0 ** dice.integers(-3, 3, count)).astype(dtype)
        x[::100_000], x[1::7], x[2::7] = np.finfo(dtype).max, 0.0 * (-1) ** comm.rank, np.finfo(dtype).tiny * 1.1
        for name, op in itertools.product(("all_reduce", "reduce_scatter", "reduce"), ("sum", "prod", "max", "avg")):
            result = getattr(comm, name)(x.copy(), op=op)
            digests[count, name, op] = result is not None and hashlib.sha256(result).hexdigest()
            algorithms.add(comm.explain(name, x.nbytes, dtype).algorithm)
    return digests, algorithms


def compare_long_with_short(comm):
    seen = set()
    for strict in (False, True):
        outcomes = []
        for round_trip in (0, 0.1):
            config = hcomm.Config(strict=strict, round_trip=round_trip)
            with comm.create_sub_comm(range(comm.size), config=config) as sub:
                assert sub.describe()["has_long_links"] == bool(round_trip)
                outcomes.append(digest_reductions(sub))
        assert outcomes[0][0] == outcomes[1][0]
        seen |= outcomes[1][1]
    return seen


@pytest.mark.parametrize(
    "servers, expected",
    [
        ([[0], [1]], {"one_shot", "two_shot"}),
        ([[0], [1], [2], [3], [4]], {"one_shot", "direct_ring", "direct_nhr"}),
        ([[0, 1], [2, 3]], {"two_level_ring", "two_level_nhr"}),
    ],
    ids=["1+1", "1+1+1+1+1", "2+2"],
)
def test_results_have_the_same_bits_whether_links_are_long_or_short(cluster, servers, expected):
    setup = Setup(sum(map(len, servers)), "tcp")
    for seen in start_on(cluster, servers, compare_long_with_short, setup, buffer_size=2 << 20).results():
        assert seen >= expected


def resident_bytes(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * KIB


def memory_added_by_large_calls(comm):
    """The array has 64 MiB."""
    x = np.full(16 << 20, comm.rank + 1, np.float32)
    for _ in range(4):  # Every connection is then made.
        comm.all_reduce(x[:1000].copy())
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from the present size.
    before_bytes = resident_bytes("VmRSS")
    comm.all_reduce(x, op="max")
    comm.broadcast(x)
    comm.all_reduce(x)
    added_bytes = resident_bytes("VmHWM") - before_bytes
    assert x.min() == x.max() == comm.size**2
    return added_bytes


@pytest.mark.parametrize("size", [2, 4])
def test_the_memory_that_calls_add_is_bounded_by_the_buffer_size(cluster, size):
    servers, buffer_bytes = [[rank] for rank in range(size)], 32 << 20
    job = start_on(cluster, servers, memory_added_by_large_calls, Setup(size, "tcp"), buffer_size=buffer_bytes, **LONG)
    assert max(job.results()) <= buffer_bytes


def call_before_rank_1(comm, count):
    xs = [values(rank, count) for rank in range(2)]
    for _ in range(4):  # Every connection is then made.
        comm.barrier()
    tell()
    hear()
    assert_same(comm.all_reduce(xs[comm.rank].copy()), reduced(xs))


def test_a_whole_batch_leaves_before_any_answer(cluster):
    """Half of the call's 8 rounds is rank 1's to add up. Over a short link, only one frame of that would leave."""
    with contextlib.closing(Relay()) as relay:
        job = start_behind(relay, cluster, call_before_rank_1, Setup(2, "tcp"), 2 << 20, connections=4, **LONG)
        job.hear()
        before_bytes = relay.carried_bytes
        job.tell(ranks=[0])
        wait_until(lambda: relay.carried_bytes - before_bytes >= 4 << 20)
        job.tell(ranks=[1])
        job.results()


@setups(Setup(3, "mixed"))
def test_a_rank_that_is_killed_in_a_batch_is_named(cluster, setup):
    job = cluster.start(work_until_stopped, setup, "all_reduce", LARGE, config={"buffer_size": 1 << 20, **LONG})
    await_random_moment(job)
    job.workers[2].signal(signal.SIGKILL)
    assert_others_lose(job, 2, "killed")


def send_and_leave(comm):
    x = values(0, 5000)
    if comm.rank == 0:
        return comm.send(x, 1)
    comm.recv(out := np.empty_like(x), 0)
    assert_same(out, x)
    with pytest.raises(hcomm.PeerLostError, match="has left"):
        comm.recv(out, 0)
    return None


def test_a_rank_that_leaves_at_once_ends_every_connection_in_good_order(cluster):
    cluster.run(send_and_leave, Setup(2, "tcp"), config={"connections": 16})


def send_before_receiving(comm):
    xs = [values(tag, 64 * KIB, np.uint8) for tag in range(48)]
    for x in xs:
        comm.send(x, 1 - comm.rank)
    for x in xs:
        comm.recv(out := np.empty_like(x), 1 - comm.rank)
        assert_same(out, x)


def test_small_sends_have_more_credit_over_a_long_link(cluster):
    cluster.run(send_before_receiving, Setup(2, "tcp"), config=LONG)


def test_a_daemons_flags_apply_unless_its_client_says_otherwise(cluster):
    daemon = cluster.daemon(
        "--listen", "127.0.0.1:0", "--connections", 2, "--round-trip", 1, env={"HCOMM_TOKEN": TOKEN}
    )
    client = {"daemon": daemon.address("remote"), "token": TOKEN, "round_trip": 0.25}
    for description in cluster.run(describe_after_a_call, Setup(2, "tcp"), rank_config={1: client}):
        assert (description["connections"], description["round_trip"]) == (2, 0.25)


def describe_after_a_call(comm):
    assert comm.all_reduce(1) == comm.size
    return comm.describe()


def join_and_regroup(rank, root):
    """Ranks 0 and 1 share a host, and rank 2 is far away."""
    lengths = []
    with hcomm.init(hcomm.Config(token=TOKEN), rank=rank, size=3, root=root) as comm:
        lengths.append(describe_after_a_call(comm)["has_long_links"])
        if rank < 2:
            with comm.create_sub_comm([0, 1]) as sub:
                lengths.append(describe_after_a_call(sub)["has_long_links"])
            with comm.shrink(exclude=[2]) as near:
                lengths.append(describe_after_a_call(near)["has_long_links"])
                tell(near.root_info)
                with near.grow(1) as grown:
                    lengths.append(describe_after_a_call(grown)["has_long_links"])
    return lengths


def join_late(root_info):
    with hcomm.join(root_info) as comm:
        return describe_after_a_call(comm)["round_trip"]


@pytest.mark.skipif(
    os.geteuid() or not (shutil.which("ip") and os.path.exists("/dev/net/tun")), reason="needs root, iproute2 and TUN"
)
def test_the_round_trip_is_measured_for_each_membership(cluster):
    with delay_line.distant_hosts(2, round_trip_s=0.01) as line:
        near, far = line.hosts
        job = Job([cluster.worker(prefix=host.prefix) for host in (near, near, far)])
        for rank, worker in enumerate(job.workers):
            worker.start(join_and_regroup, rank, f"{near.address}:7000")
        root_info = job.hear([0, 1])[0]
        assert job.results([2]) == [[True]]
        job.workers[2].start(join_late, root_info)
        *lengths, round_trip_s = job.results()
        assert lengths == [[True, False, False, True]] * 2
        assert round_trip_s >= 0.01
