"""Connections between living ranks are reset, or the network is out for a while. No call may see it."""

import contextlib
import itertools
import logging
import random
import signal
import time
from unittest import mock

import numpy as np
import pytest

import hcomm
from harness import Checker, Setup, assert_same, hear, reduced, setups, tell, values, wait_until
from harness.faults import LARGE, SMALL, assert_others_lose, await_random_moment, work_until_stopped
from harness.relay import Relay, start_behind

RESET_COUNT = 12


@pytest.fixture
def relay():
    with contextlib.closing(Relay()) as relay:
        yield relay


def reset(relay, is_affected=lambda ports: True):
    """Drops the connections that are open now, with what is in flight on them."""
    relay.cut(set(filter(is_affected, relay.open_connections())).__contains__)


def work_until_file_exists(comm, path):
    """Makes collectives and transfers of every size, blocking and on a stream. Returns the counts of retries."""
    ahead, behind, stream = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, comm.stream("side")
    cases = [[values(rank, count) for rank in range(comm.size)] for count in (SMALL, 5000, LARGE)]
    for step, xs in enumerate(itertools.cycle(cases)):
        work, out = stream.all_reduce(xs[comm.rank].copy()), np.empty_like(xs[0])
        comm.batch_send_recv([hcomm.Send(xs[comm.rank], ahead), hcomm.Recv(out, behind)])
        assert_same(out, xs[behind])
        assert_same(comm.broadcast(xs[comm.rank].copy(), root=step % comm.size), xs[step % comm.size])
        assert_same(work.wait(), reduced(xs))
        if step == 0:
            tell()
        if comm.all_reduce(int(path.exists()), op="max"):
            break
    return comm.describe()["retries"]


@setups(Setup(2, "tcp"), Setup(4, "tcp"), Setup(3, "tcp", "remote"), Setup(3, "grpc"))
def test_resets_in_the_middle_of_calls_are_unseen(cluster, relay, setup, tmp_path):
    reset_in_the_middle_of_calls(cluster, relay, setup, tmp_path)


@setups(Setup(3, "tcp"), Setup(2, "grpc"))
def test_resets_are_unseen_on_long_links_with_several_connections(cluster, relay, setup, tmp_path):
    reset_in_the_middle_of_calls(cluster, relay, setup, tmp_path, connections=3, round_trip=0.1)


def reset_in_the_middle_of_calls(cluster, relay, setup, tmp_path, **config):
    job = start_behind(relay, cluster, work_until_file_exists, setup, tmp_path / "stop", **config)
    dice = random.Random(1)
    job.hear()
    for turn in range(RESET_COUNT):
        time.sleep(dice.uniform(0, 0.15))
        reset(relay, lambda ports: turn % 4 == 0 or dice.random() < 0.5)  # noqa: B023
    (tmp_path / "stop").touch()
    retries = job.results()
    assert all(any(counts.get(kind) for counts in retries) for kind in (setup.link, "control")), retries


def check_around_a_reset(comm):
    Checker(comm).check(SMALL)
    with mock.patch.object(logging.getLogger("hcomm"), "log") as log:
        tell()
        wait_until(lambda: comm.describe()["retries"].keys() == {"control", comm.describe()["links"][1 - comm.rank]})
    Checker(comm).check(100_000)
    return [each.args[1] % each.args[2:] for each in log.call_args_list if each.args[0] == logging.WARNING]


@setups(Setup(2, "tcp"), Setup(2, "grpc"))
def test_a_reset_between_calls_is_mended_at_once_and_logged(cluster, relay, setup):
    job = start_behind(relay, cluster, check_around_a_reset, setup)
    job.hear()
    reset(relay)
    for rank, lines in enumerate(job.results()):
        for kind in ("control", setup.link):
            assert any(f"replaced its {kind} connection with rank {1 - rank}" in line for line in lines), lines


def send_and_go_elsewhere(comm):
    x, out = values(0, 5000), np.zeros(5000, np.float32)
    for _ in range(2):
        comm.recv(out, 0) if comm.rank else comm.send(x, 1)
        tell()
        hear()
        x = values(1, 5000)
    if comm.rank:
        assert_same(out, x)


@setups(Setup(2, "tcp"), Setup(2, "grpc"))
def test_what_was_lost_is_sent_again_while_its_sender_makes_no_call(cluster, relay, setup):
    job = start_behind(relay, cluster, send_and_go_elsewhere, setup)
    job.hear()
    relay.stall(lambda ports: True)
    job.tell()
    job.hear([0])
    reset(relay)
    job.hear([1])
    job.tell()
    job.results()


@setups(Setup(3, "tcp"), Setup(3, "grpc"))
def test_a_rank_that_is_killed_as_its_link_is_dialled_again_is_named(cluster, relay, setup):
    job = start_behind(relay, cluster, work_until_stopped, setup, "all_reduce", LARGE)
    await_random_moment(job)
    relay.cut(job.data_ports.intersection) if setup.link == "tcp" else reset(relay)
    job.workers[1].signal(signal.SIGKILL)
    assert_others_lose(job, 1, "killed")


def check_before_and_after(comm):
    Checker(comm).check(SMALL)
    tell()
    hear()
    Checker(comm).check(100_000)
    return comm.describe()["retries"]


def test_a_grpc_stream_that_stays_silent_is_replaced(cluster, relay):
    """After an outage, the old connections are silent for as long as TCP backs off, while new ones work."""
    job = start_behind(relay, cluster, check_before_and_after, Setup(2, "grpc"))
    job.hear()
    relay.stall(relay.open_connections().__contains__)
    job.tell()
    assert all(counts["grpc"] for counts in job.results())
