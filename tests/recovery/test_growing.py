"""grow and join."""

import contextlib
import dataclasses
import functools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import hcomm
from harness import DEADLINE_S, Checker, Setup, each_path, hear, in_threads, raises, setups, tell, wait_until
from harness.faults import SMALL, assert_all, others
from hcomm._communicator import state_of


def work_together(comm):
    Checker(comm).check(1000)
    with comm.split(comm.rank % 2) as half:
        Checker(half).check(SMALL)
    assert comm.rank_table.size == comm.size
    return comm.rank, comm.name, comm.previous_ranks, [bool(each) for each in comm.previous_completed]


def come_in(root_info, config, function=work_together):
    with hcomm.join(root_info, config) as comm:
        return function(comm)


def waiting_at(comm):
    return len(state_of(comm).session.standing().newcomers)


def admit_two(comm):
    assert comm.previous_ranks == comm.previous_completed == [None] * comm.size
    assert comm.grow() is comm
    tell(str(comm.root_info))
    wait_until(lambda: waiting_at(comm) == 2)
    Checker(comm).check(SMALL)
    first = comm.grow(1)
    assert (first.size, comm.status) == (comm.size + 1, "closed")
    return admit_the_rest(first)


def admit_the_rest(comm):
    return work_together(comm.grow() if comm.size == 4 else comm)


@each_path
def test_newcomers_wait_until_they_are_admitted_and_come_last(cluster, setup):
    job = cluster.start(admit_two, setup, config={"name": "job"})
    (root_info,) = set(job.hear())
    configs = cluster.configs(setup._replace(size=2))
    newcomers = cluster.start_each(come_in, [(root_info, config, admit_the_rest) for config in configs])
    expected = "job", [0, 1, 2, 3, None], [True] * 4 + [False]
    assert job.results() + sorted(newcomers.results()) == [(rank, *expected) for rank in range(5)]


def wait_in_vain(comm):
    with raises(hcomm.CommTimeoutError, "grow(1)", "0 waiting", "goes on"):
        comm.grow(1, timeout=0.2 + comm.rank)
    for count in (0, -1, 1.5, 5000):
        with raises(hcomm.InvalidArgumentError, "count"):
            comm.grow(count)
    Checker(comm).check(SMALL)
    tell(comm.root_info)
    hear()


@setups(Setup(2), Setup(2, hosting="remote"))
def test_waiting_in_vain_harms_nobody_and_every_error_says_why(cluster, setup):
    job = cluster.start(wait_in_vain, setup)
    root_info, config = job.hear()[0], cluster.configs(setup)[0]

    def refusal(text=root_info, **fields):
        return cluster.start_each(come_in, [(text, dataclasses.replace(config, **fields))]).outcomes()

    assert_all(refusal(connect_timeout=0.3), hcomm.CommTimeoutError, "nobody admitted", "call grow", ranks=[])
    assert_all(refusal(strict=True), hcomm.MismatchError, "strict=False", ranks=[])
    assert_all(refusal(name="other"), hcomm.MismatchError, "name=", ranks=[])
    assert_all(refusal(str(root_info)[:-3]), hcomm.InvalidArgumentError, "damaged", ranks=[])
    assert_all(refusal(cluster.free_address()), hcomm.InvalidArgumentError, "running communicator", ranks=[])
    misused = cluster.start_each(hcomm.comm_init_root_info, [(2, root_info, 1, config)]).outcomes()
    assert_all(misused, hcomm.InvalidArgumentError, "hcomm.join", ranks=[])
    job.tell()
    job.results()
    assert_all(refusal(), hcomm.ConnectError, "no member answers", ranks=[])


def test_a_newcomer_that_members_cannot_reach_is_told_so(cluster):
    job = cluster.start(wait_in_vain, Setup(1))
    newcomer = cluster.start_each(come_in, [(job.hear()[0], hcomm.Config(advertise=cluster.free_address()))])
    assert_all(newcomer.outcomes(), hcomm.ConnectError, "cannot reach this process", "advertise", ranks=[])
    job.tell()
    job.results()


def grow_after_a_loss(comm):
    tell(comm.root_info)
    with raises(hcomm.PeerLostError):
        hear()
        comm.barrier()
    return work_together(comm.shrink().grow(1))[2]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_root_info_works_while_any_member_that_it_lists_lives(cluster, fault):
    job = cluster.start(grow_after_a_loss, Setup(3), config={"liveness_timeout": 1.5})
    root_info = job.hear()[0]
    job.workers[0].signal(fault)
    job.tell(ranks=[1, 2])
    newcomer = cluster.start_each(come_in, [(root_info, None)])
    assert job.results([1, 2]) == [[0, 1, None]] * 2
    assert newcomer.results()[0][0] == 2


def grow_when_told(comm):
    tell(comm.root_info)
    wait_until(lambda: waiting_at(comm))
    tell()
    hear()
    assert comm.grow() is comm
    Checker(comm).check(SMALL)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_newcomer_that_fails_while_it_waits_is_passed_over(cluster, fault):
    job = cluster.start(grow_when_told, Setup(2))
    newcomer = cluster.start_each(come_in, [(job.hear()[0], None)])
    job.hear()
    newcomer.workers[0].signal(fault)
    job.tell()
    job.results()


def die_on_admission(root_info):
    from hcomm_service.reconfiguration.participant import Participant

    Participant.install = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    hcomm.join(root_info)


def outlive_newcomers(comm, count):
    tell(comm.root_info)
    size, comm = comm.size, comm.grow(count)
    while True:
        with contextlib.suppress(hcomm.PeerLostError):
            comm.barrier()
            return comm.size == size and comm.all_reduce(comm.rank + 1)
        comm = comm.shrink()


@pytest.mark.parametrize("size, count", [(1, 1), (1, 2), (3, 1)])
def test_newcomers_that_die_as_they_are_admitted_do_not_take_the_job_down(cluster, size, count):
    job = cluster.start(outlive_newcomers, Setup(size), count)
    cluster.start_each(die_on_admission, [(job.hear()[0],)] * count, fresh=True)
    assert job.results() == [size * (size + 1) // 2] * size


def wait_for_a_newcomer(comm):
    comm.barrier()
    tell()
    comm.grow(1)


def test_a_member_that_dies_during_grow_is_named(cluster):
    job = cluster.start(wait_for_a_newcomer, Setup(3))
    job.hear()
    time.sleep(0.1)
    job.workers[1].signal(signal.SIGKILL)
    assert_all(job.outcomes(others(job, 1)), hcomm.PeerLostError, ranks=[1])


@pytest.mark.parametrize("options", [[], ["--daemons"]])
def test_the_elastic_example_ends_with_the_same_weights_everywhere(options):
    example = Path(__file__).parents[2] / "examples" / "elastic_training.py"
    command = [sys.executable, "-m", "hcomm", "run", "-n", "4", "--max-failures", "1", *options, example]
    run = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S)
    assert run.returncode == 0 and "rank 0 was killed" in run.stderr, run.stderr
    assert run.stdout.count("3 go on") == 3
    assert "4 ranks, error 1e-09, same weights everywhere: True" in run.stdout


def grow_among_threads():
    comms = hcomm.comm_init_all(3)
    tell(comms[0].root_info)
    wait_until(lambda: all(map(waiting_at, comms)))

    def go_on(comm):
        with comm:
            return work_together(comm.shrink(exclude=[0]).grow(1))[2]

    with comms[0]:
        return in_threads(go_on, comms[1:])


def test_a_newcomer_waits_at_every_member_of_a_shared_daemon(cluster):
    job = cluster.start_each(grow_among_threads, [()])
    newcomer = cluster.start_each(come_in, [(job.hear()[0], None)])
    assert job.results() == [[[0, 1, None]] * 2]
    assert newcomer.results()[0][0] == 2


def shrink_behind_a_firewall(comm, is_used):
    if is_used:
        comm.barrier()
        view = state_of(comm).session._member.liveness.view
        wait_until(lambda: view.is_confirmed)
    tell()
    hear()
    try:
        return comm.shrink().size
    except hcomm.PeerLostError as error:
        assert "no majority" in str(error)
        return None


def admit_three(config, is_used):
    with hcomm.comm_init_root_info(1, hcomm.get_root_info(config), 0, config) as comm:
        tell(comm.root_info)
        return shrink_behind_a_firewall(comm.grow(3), is_used)


@pytest.mark.parametrize("is_used, sizes", [(False, [1, None, None, None]), (True, [None, 3, 3, 3])])
def test_a_firewall_that_rejects_calls_cannot_let_both_sides_go_on(cluster, network, is_used, sizes):
    here, there = network.pair()
    member = cluster.start_each(admit_three, [(hcomm.Config(listen=here.address), is_used)], prefix=here.prefix)
    work = functools.partial(shrink_behind_a_firewall, is_used=is_used)
    newcomers = cluster.start_each(come_in, [(member.hear()[0], None, work)] * 3, prefix=there.prefix)
    member.hear()
    newcomers.hear()
    reject = "iif != lo tcp flags & rst == 0 reject with tcp reset"
    for node in (here, there):
        node.nft(f"table inet wall {{ chain input {{ type filter hook input priority 0; {reject}; }}; }}\n")
    member.tell()
    newcomers.tell()
    assert member.results() + newcomers.results() == sizes
