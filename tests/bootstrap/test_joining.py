"""The ways to make a communicator, and to leave one."""

import dataclasses
import pickle

import numpy as np
import pytest

import hcomm
from harness import (
    TOKEN,
    Checker,
    Setup,
    assert_same,
    covering_setups,
    each_hosting,
    each_path,
    hear,
    in_threads,
    raises,
    setups,
    tell,
    values,
)


def join_and_gather(size, root_info, rank, config):
    with hcomm.comm_init_root_info(size, root_info, rank, config) as comm:
        return comm.all_gather_object(rank)


def pass_root_info_around(configs):
    root_info = hcomm.get_root_info(configs[0])
    text = str(root_info)
    assert isinstance(root_info, hcomm.RootInfo)
    assert text.isprintable()
    assert " " not in text
    assert not any(text[start : start + 12] in repr(root_info) for start in range(len(text) - 12))
    forms = [root_info, pickle.loads(pickle.dumps(root_info)), f" {text}\r\n"]
    return in_threads(lambda rank: join_and_gather(3, forms[rank], rank, configs[rank]), range(3))


@each_hosting
def test_root_info_travels_as_an_object_or_as_a_line_of_text(cluster, setup):
    assert cluster.call(pass_root_info_around, cluster.configs(setup)) == [[0, 1, 2]] * 3


def host_a_rendezvous(config):
    tell(str(hcomm.get_root_info(config)))
    hear()


@each_hosting
def test_the_host_of_a_rendezvous_need_not_be_a_rank(cluster, setup):
    host_config, *configs = cluster.configs(setup)
    host = cluster.start_each(host_a_rendezvous, [[host_config]])
    (text,) = host.hear()
    assert (
        cluster.start_each(join_and_gather, [(2, text, rank, configs[rank]) for rank in (0, 1)]).results()
        == [[0, 1]] * 2
    )
    host.tell()
    host.results()


def join_again_and_again(address, rank, config):
    if rank == 0:
        hear()
    else:
        tell()
    return [join_and_gather(3, address, rank, config) for _ in range(5)]


@setups(Setup(3), Setup(3, hosting="unix"), Setup(3, hosting="mixed"))
def test_a_fixed_address_is_reusable_and_rank_0_may_come_last(cluster, setup):
    address = cluster.free_address()
    configs = cluster.configs(setup, token=TOKEN)
    job = cluster.start_each(join_again_and_again, [(address, rank, configs[rank]) for rank in range(3)])
    job.hear([1, 2])
    job.tell(ranks=[0])
    assert job.results() == [[[0, 1, 2]] * 5] * 3


def init_with(variables, **arguments):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, str(value))
        with hcomm.init(**arguments) as comm:
            return comm.rank, comm.size, comm.is_world, comm.all_reduce(comm.rank + 1)


def init_as(rank, address, how):
    if how == "variables":
        return init_with({"HCOMM_RANK": rank, "HCOMM_SIZE": 3, "HCOMM_ROOT": address})
    if how == "arguments":
        return init_with({"HCOMM_RANK": 7, "HCOMM_SIZE": 9, "HCOMM_ROOT": "nonsense"}, rank=rank, size=3, root=address)
    return init_with({"HCOMM_SIZE": " 3 ", "HCOMM_ROOT": address}, rank=rank)


def test_init_takes_arguments_before_variables(cluster):
    address = cluster.free_address()
    job = cluster.start_each(init_as, [(0, address, "variables"), (1, address, "arguments"), (2, address, "both")])
    assert job.results() == [(rank, 3, True, 6) for rank in range(3)]


def test_init_with_no_variables_makes_one_rank(cluster):
    assert cluster.call(init_with, {}) == (0, 1, True, 1)


def run_ranks_as_threads(size, config):
    comms = hcomm.comm_init_all(size, config)
    assert [(comm.rank, comm.size) for comm in comms] == [(rank, size) for rank in range(size)]
    in_threads(lambda comm: Checker(comm).check(3000), comms)
    # One thread can drive them all, and destroy them in turn.
    works = [comm.stream().all_reduce(comm.rank) for comm in comms]
    assert [work.wait() for work in works] == [sum(range(size))] * size
    for comm in comms:
        hcomm.comm_destroy(comm)


@setups(Setup(1), Setup(3), Setup(5, "tcp"), Setup(2, "grpc"), Setup(3, hosting="unix"), Setup(2, hosting="remote"))
def test_comm_init_all_gives_a_communicator_for_each_thread(cluster, setup):
    cluster.call(run_ranks_as_threads, setup.size, cluster.configs(setup._replace(size=1))[0])


def look_up_by_name(comm):
    assert hcomm.get_comm_name(comm) == comm.name == "training"
    assert hcomm.get_comm_handle_by_group("training") is comm
    with comm.create_sub_comm([2, 1, 0], name="backwards") as named, comm.split(0) as one, comm.split(0) as other:
        assert hcomm.get_comm_handle_by_group("backwards") is named
        assert hcomm.get_comm_handle_by_group(one.name) is one
        assert len({comm.name, named.name, one.name, other.name}) == 4
        assert comm.all_gather_object(one.name) == [one.name] * 3
    comm.destroy()
    for name in ("training", "backwards", "never made"):
        with raises(hcomm.NotFoundError, name):
            hcomm.get_comm_handle_by_group(name)


@each_hosting
def test_a_communicator_is_found_by_name_while_it_lives(cluster, setup):
    cluster.run(look_up_by_name, setup, config={"name": "training"})


def split_up(comm):
    rank, size = comm.rank, comm.size
    with comm.split(rank % 2, key=-rank) as half:
        members = list(range(rank % 2, size, 2))[::-1]
        assert (half.rank, half.size, half.rank_in_parent) == (members.index(rank), len(members), rank)
        assert (comm.is_world, half.is_world) == (True, False)
        assert half.all_gather_object(rank) == members
        Checker(half, seed=rank % 2).check(2000, operations=["all_reduce", "all_to_all", "send_recv"])
        assert comm.all_reduce(1) == size
        with half.split(0, key=0) as nested:
            assert nested.all_gather_object(rank) == members

    some = comm.split(None if rank == 0 else 5)
    assert (some is None) == (rank == 0)
    if some is not None:
        with some:
            assert some.all_gather_object(rank) == list(range(1, size))


@setups(Setup(1), Setup(2, "grpc", "remote"), Setup(3, "tcp", "unix"), Setup(5, "mixed", "mixed"), Setup(8))
def test_split_groups_by_color_and_orders_by_key(cluster, setup):
    cluster.run(split_up, setup)


def make_sub_communicators(comm):
    # Rank 0 belongs to none, and calls nothing.
    for members in ([3, 1], [3, 1], [1, 2, 4], [4], [4, 3, 2, 1]):
        if comm.rank in members:
            with comm.create_sub_comm(members) as sub:
                assert (sub.rank, sub.size, sub.rank_in_parent) == (members.index(comm.rank), len(members), comm.rank)
                assert sub.all_gather_object(comm.rank) == members
    comm.barrier()


@setups(Setup(5), Setup(5, "mixed", "mixed"))
def test_only_members_make_a_sub_communicator(cluster, setup):
    cluster.run(make_sub_communicators, setup)


def configure_sub_communicators(comm):
    with comm.split(0) as heir, comm.split(0, config=hcomm.Config(link="grpc", algorithm="nhr")) as own:
        for sub in (heir, own):
            sub.all_to_all(np.zeros(3))
        return [
            (set(sub.describe()["links"].values()), sub.explain("all_reduce", 8, "float32").algorithm)
            for sub in (heir, own)
        ]


@each_hosting
def test_a_sub_communicator_inherits_what_its_config_leaves_unset(cluster, setup):
    results = cluster.run(configure_sub_communicators, setup, config={"link": "tcp", "algorithm": "ring"})
    assert results == [[({"tcp"}, "ring"), ({"grpc"}, "nhr")]] * 3


def break_a_sub_communicator(comm):
    with comm.split(0) as broken, comm.split(0) as sibling:
        with raises(hcomm.MismatchError):
            broken.all_reduce(np.ones(1 + comm.rank))
        assert comm.all_reduce(1) == 3
        comm.destroy()
        return sibling.all_reduce(1)


@each_hosting
def test_a_sub_communicator_fails_alone_and_outlives_its_parent(cluster, setup):
    assert cluster.run(break_a_sub_communicator, setup) == [3] * 3


def go_on_without_rank_0(comm):
    rank, size = comm.rank, comm.size
    x = values(rank, 30_000)
    comm.broadcast(x)
    assert_same(x, values(0, 30_000))
    if rank == 0:
        for peer in range(1, size):
            comm.send(values(peer, 100), peer)
        hcomm.comm_destroy(comm)
        comm.destroy()
        return
    hear()
    comm.recv(x[:100], 0)
    assert_same(x[:100], values(rank, 100))
    rest = list(range(1, size))
    after, before = rest[rank % len(rest)], rest[(rank - 2) % len(rest)]
    comm.batch_send_recv([hcomm.Send(values(rank, 30_000), after), hcomm.Recv(x, before)])
    assert_same(x, values(before, 30_000))
    with comm.create_sub_comm(rest) as sub:
        assert sub.all_gather_object(rank) == rest


@covering_setups
def test_rank_0_may_leave_first_and_what_it_sent_arrives(cluster, setup):
    job = cluster.start(go_on_without_rank_0, setup)
    job.results([0])
    job.tell(ranks=range(1, setup.size))
    job.results(range(1, setup.size))


def work_beside_another_job(comm, seed):
    tell()
    hear()
    for count in (10, 30_000):
        Checker(comm, seed=seed).check(count)
    return comm.name


@each_path
def test_two_jobs_run_at_once(cluster, setup):
    jobs = [cluster.start(work_beside_another_job, setup, seed, config={"name": "twin"}) for seed in (1, 2)]
    for job in jobs:
        job.hear()
    for job in jobs:
        job.tell()
    assert [job.results() for job in jobs] == [["twin"] * 3] * 2


def join_one_name_twice(config):
    config = dataclasses.replace(config, name="taken")
    with hcomm.init(config) as first:
        with raises(hcomm.InvalidArgumentError, "taken"):
            hcomm.init(config)
        assert hcomm.get_comm_handle_by_group("taken") is first
    with hcomm.init(config) as second:
        return second.name


@setups(Setup(1), Setup(1, hosting="unix"))
def test_a_name_is_taken_until_its_communicator_is_destroyed(cluster, setup):
    assert cluster.call(join_one_name_twice, *cluster.configs(setup)) == "taken"
