"""Connections between living ranks are reset, or the network is out for a while. No call may see it."""

import contextlib
import itertools
import logging
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import hcomm
from harness import TOKEN, Checker, Setup, assert_same, hear, raises, reduced, setups, tell, values, wait_until
from harness.cluster import Job
from harness.faults import LARGE, SMALL, assert_all, assert_others_lose, await_random_moment, work_until_stopped
from harness.relay import HOST, Relay, start_behind
from hcomm._communicator import state_of
from hcomm_service.bootstrap.rendezvous import Rendezvous
from hcomm_service.health.diagnosis import INSPECT_METHOD, Diagnosis
from hcomm_service.links.chunks import ReceiveWindow
from hcomm_service.membership.grpc_links import StreamKeeper
from hcomm_service.net.dialing import Callee

RESET_COUNT, RESETS_PER_STEP = 12, 3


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
    # No call needs a control connection, so the calls may end before one has been replaced.
    wait_until(lambda: comm.all_reduce(comm.describe()["retries"].get("control", 0)))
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


def broadcast_and_lose_acknowledgements(comm, dialler):
    """Rank 1 consumes a whole window, and its stream carries no acknowledgement of that. Only `dialler` dials again."""
    is_due, was_full = ReceiveWindow.is_acknowledgement_due.fget, threading.Event()

    def is_due_on_a_later_stream(window):
        if window._unacknowledged_bytes < window._window_bytes:
            return was_full.is_set() and is_due(window)
        was_full.set()
        return False

    comm.barrier()
    x = values(comm.rank, 8_000_000)
    with contextlib.ExitStack() as held:
        if comm.rank != dialler:
            held.enter_context(mock.patch.object(StreamKeeper, "_redial_if_needed"))
        if comm.rank:
            lost = property(is_due_on_a_later_stream)
            held.enter_context(mock.patch.object(ReceiveWindow, "is_acknowledgement_due", lost))
        work = comm.stream().broadcast(x, root=0)
        if comm.rank:
            wait_until(was_full.is_set)
            tell()
        assert_same(work.wait(), values(0, len(x)))


@pytest.mark.parametrize("dialler", [0, 1], ids=["the sender dials", "the receiver dials"])
def test_a_new_stream_frees_a_window_whose_acknowledgements_were_lost(cluster, relay, dialler):
    job = start_behind(relay, cluster, broadcast_and_lose_acknowledgements, Setup(2, "grpc"), dialler)
    job.hear([1])
    reset(relay)
    job.results()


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


def change_members_again_and_again(comm, newcomer_config, directory):
    def begin(step):
        (directory / step).mkdir(exist_ok=True)

    def settle(step):
        """The relay acknowledges data and then drops it, which a tcp link cannot mend once its sender has left."""
        (directory / step / str(comm.rank)).touch()
        wait_until(lambda: newcomer_config["link"] != "tcp" or len(list((directory / step).iterdir())) == 3)

    begin("split")
    with comm.split(comm.rank % 2) as half:
        assert half.all_reduce(comm.rank) == [2, 1, 2][comm.rank]
        settle("split")
    begin("resume")
    comm.resume()
    begin("dial")
    assert comm.all_reduce(comm.rank) == 3
    settle("dial")
    begin("shrink")
    comm = comm.shrink()
    assert comm.size == 3
    begin("exclude")
    if comm.rank < 2:
        comm = comm.shrink(exclude=[2])
        begin("grow")
        comm = comm.grow(1)
    else:
        root_info = comm.root_info
        comm.destroy()
        comm = hcomm.join(root_info, hcomm.Config(**newcomer_config))
    begin("work")
    with comm:
        total = comm.all_reduce(values(comm.rank, 5000))
        settle("work")
        begin("leave")
        return comm.rank, comm.size, total


@setups(Setup(3, "tcp"), Setup(3, "grpc"))
def test_resets_are_unseen_while_ranks_join_regroup_and_leave(cluster, relay, setup, tmp_path):
    listen, data = cluster.free_address(), cluster.free_address()
    ports = [int(address.rpartition(":")[2]) for address in (listen, data)]
    for port in ports:
        relay.forward(port)
    newcomer_config = {"listen": listen, "data_port": ports[1], "advertise": HOST, "link": setup.link}
    stopped, dice = threading.Event(), random.Random(2)
    (steps := tmp_path / "steps").mkdir()

    def keep_resetting():
        """Steps set the pace, and not the clock: a rank whose every new connection is closed counts as dead."""
        step, left_count = None, 0
        while not stopped.wait(dice.uniform(0.005, 0.06)):
            if step != (step := len(list(steps.iterdir()))):
                left_count = RESETS_PER_STEP
            if left_count and relay.open_connections():
                left_count -= 1
                reset(relay)

    with ThreadPoolExecutor(1) as pool:
        resetting = pool.submit(keep_resetting)
        try:
            job = start_behind(relay, cluster, change_members_again_and_again, setup, newcomer_config, steps)
            results = job.results()
        finally:
            stopped.set()
        resetting.result()
    for rank, result in enumerate(results):
        assert result[:2] == (rank, 3)
        assert_same(result[2], reduced([values(each, 5000) for each in range(3)]))


def test_a_client_outlasts_an_outage_of_its_daemon_but_not_a_reset(cluster, relay):
    """That connection is not between ranks. The daemon takes the end of it for the client's death."""
    daemon = cluster.daemon("--listen", listen := cluster.free_address(), env={"HCOMM_TOKEN": TOKEN})
    relay.forward(port := int(listen.rpartition(":")[2]))
    config = {0: {"daemon": daemon.address("remote"), "token": TOKEN}, 1: {"daemon": f"{HOST}:{port}", "token": TOKEN}}
    job = cluster.start(work_until_stopped, Setup(2), rank_config=config)
    job.hear()
    relay.stall(lambda ports: True)
    time.sleep(0.5)
    carried_bytes = relay.carried_bytes
    relay.heal()
    wait_until(lambda: relay.carried_bytes > carried_bytes + 10_000)
    reset(relay)
    assert type(*job.outcomes([1])) is hcomm.DaemonLostError
    assert_others_lose(job, 1, "its client")


def time_out_with_a_reset(comm):
    """Rank 2 is late, and rank 0's first question to rank 1 is cut off."""
    if comm.rank == 2:
        return hear()
    call, resets = Callee.call, [comm.describe()["ranks"][1]["port"]] * (comm.rank == 0)

    def call_or_reset(callee, method, *args):
        if method == INSPECT_METHOD and surveys.called and callee.address.port in resets:
            resets.clear()
            raise ConnectionResetError
        return call(callee, method, *args)

    with (
        mock.patch.object(Callee, "call", call_or_reset),
        mock.patch.object(Diagnosis, "_survey", autospec=True, side_effect=Diagnosis._survey) as surveys,
        raises(hcomm.CommTimeoutError, ranks=[2]),
    ):
        comm.barrier(timeout=60 if comm.rank else 0.3)
    return resets


def test_a_reset_during_a_diagnosis_gets_nobody_blamed(cluster):
    job = cluster.start(time_out_with_a_reset, Setup(3))
    assert job.results([0, 1]) == [[], []]
    job.tell(ranks=[2])
    job.results([2])


def leave_slowly(comm):
    """Rank 0 ends its link, but nobody hears that it has left until both ranks have looked at the connection."""
    comm.all_reduce(1)
    member = state_of(comm).session._member
    (link,) = member.engine.lane("default").group.links.values()
    wait_until(link.finish if comm.rank == 0 else lambda: link.is_closed)
    time.sleep(1.2)
    tell()
    hear()
    return comm.describe()["retries"]


def test_a_link_that_ends_in_good_order_is_not_dialled_again(cluster):
    job = cluster.start(leave_slowly, Setup(2, "tcp"))
    job.hear()
    job.tell()
    assert job.results() == [{}, {}]


def join_and_add(config, rank, root_info):
    with hcomm.comm_init_root_info(2, root_info, rank, config) as comm:
        return comm.all_reduce(rank + 1)


def host_and_join_when_told(config):
    admit = Rendezvous.admit

    def admit_and_tell(rendezvous, request):
        admit(rendezvous, request)
        tell()

    with mock.patch.object(Rendezvous, "admit", admit_and_tell):
        tell(root_info := hcomm.get_root_info(config))
        hear()
    return join_and_add(config, 0, root_info)


def start_joining(cluster, relay, **fields):
    """Returns once rank 1 has been admitted. Rank 0 joins when told."""
    job, configs = Job([cluster.worker() for _ in range(2)]), []
    for address in (cluster.free_address(), cluster.free_address()):
        relay.forward(int(address.rpartition(":")[2]))
        configs.append(hcomm.Config(listen=address, advertise=HOST, **fields))
    job.workers[0].start(host_and_join_when_told, configs[0])
    job.workers[1].start(join_and_add, configs[1], 1, job.hear([0])[0])
    job.hear([0])
    return job


def test_a_rendezvous_outlasts_a_reset_that_an_outage_follows(cluster, relay):
    job = start_joining(cluster, relay)
    relay.cut_and_stall()
    time.sleep(1.5)  # Longer than a rank that can be reached has to dial again.
    relay.heal()
    job.tell(ranks=[0])
    assert job.results() == [3, 3]


def test_a_rank_that_is_killed_while_joining_gets_no_time_for_an_outage(cluster, relay):
    job = start_joining(cluster, relay, liveness_timeout=3600)
    job.workers[1].signal(signal.SIGKILL)
    wait_until(lambda: not relay.open_connections())
    job.tell(ranks=[0])
    assert_all(job.outcomes([0]), hcomm.PeerLostError, "went away while joining", ranks=[1])
