"""hcomm as a guest in a process: leaks, forks, exits and odd environments."""

import contextlib
import gc
import os
import socket
import subprocess
import sys
import weakref

import numpy as np
import pytest

import hcomm
from harness import LINKS, TOKEN, Checker, Setup, hear, raises, setups, tell, wait_until
from hcomm._communicator import state_of
from hcomm_proto.dtypes import find_dtype
from hcomm_proto.garbage import EPOCHS_PER_COLLECTION

MIXED = Setup(4, "mixed", "mixed")


def make_and_destroy(world, config, counts):
    for count in counts:
        for turn in range(count):
            own = hcomm.Config(**config[world.rank] | {"link": LINKS[turn % 3]})
            if turn % 2:
                comm = world.create_sub_comm(range(world.size), config=hcomm.Config(link=own.link))
            else:
                root_info = world.broadcast_object(None if world.rank else hcomm.get_root_info(own))
                comm = hcomm.comm_init_root_info(world.size, root_info, world.rank, own)
            with comm:
                assert comm.all_reduce(np.ones(20_000))[-1] == world.size
                if turn % 5 == 0:
                    x = comm.empty(20_000, np.float64)
                    x[:] = 1
                    assert comm.stream("side").all_reduce(x).wait()[-1] == world.size
                    comm.batch_send_recv([hcomm.Send(x[:5], 1 - world.rank), hcomm.Recv(x[5:10], 1 - world.rank)])
        gc.collect()
        tell()
        hear()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("hostings, count", [(("embedded", "unix"), 1000), (("remote", "embedded"), 150)], ids=str)
def test_communicators_made_and_destroyed_leave_nothing(cluster, hostings, count):
    daemon = cluster.daemon()
    config = [
        {} if hosting == "embedded" else {"daemon": daemon.address(hosting), "token": TOKEN} for hosting in hostings
    ]
    batches = [60] + [50] * (count // 50)
    job = cluster.start(make_and_destroy, Setup(2), config, batches, rank_config=dict(enumerate(config)))
    processes = [*job.workers, daemon]
    job.hear()
    before = [process.usage() for process in processes]
    for _ in batches[1:]:
        job.tell()
        job.hear()

    # The slack is for gRPC's pool of threads, and for connections that it is still closing.
    slack = {"descriptors": 8, "threads": 8, "memory_bytes": 16 << 20}

    def excess():
        return [
            (process.name, kind, amount - start[kind])
            for process, start in zip(processes, before, strict=True)
            for kind, amount in process.usage().items()
            if amount - start[kind] > slack[kind]
        ]

    with contextlib.suppress(AssertionError):
        wait_until(lambda: not excess(), 10)
    assert excess() == []
    job.tell()
    job.results()


def outlive_communicators(config):
    gc.set_threshold(10**9)  # As in a process with so many objects that Python sees no need to collect.
    sessions = []
    for _ in range(2 * EPOCHS_PER_COLLECTION + 1):
        with hcomm.comm_init_all(1, config)[0] as comm:
            session = state_of(comm).session
            sessions.append(weakref.ref(getattr(session, "_member", session)))
    return sessions[0]() is None


@pytest.mark.parametrize("hosting", ["embedded", "unix"])
def test_ended_epochs_are_freed_without_waiting_for_pythons_own_collections(cluster, hosting):
    assert cluster.call(outlive_communicators, *cluster.configs(Setup(1, hosting=hosting)), fresh=True)


def fork_children(comm):
    shared = comm.empty(1000, np.int64)
    stream = comm.stream("side")
    for turn in range(60):
        shared[:] = turn
        if turn % comm.size == comm.rank or comm.rank == 0:
            if (pid := os.fork()) == 0:
                os._exit(try_calls_in_a_child(comm, stream))
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
        assert (comm.all_reduce(shared) == turn * comm.size).all()
        assert stream.all_reduce(1).wait() == comm.size
    Checker(comm).check(1000)


def try_calls_in_a_child(comm, stream):
    try:
        for call in (comm.barrier, lambda: stream.barrier().wait(), lambda: comm.send(np.ones(1), 0), comm.describe):
            with raises(hcomm.ClosedError, "fork"):
                call()
        comm.destroy()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


@setups(Setup(2, "shm"), Setup(2, "grpc"), Setup(2, "tcp", "remote"), MIXED)
def test_forking_harms_nobody_and_a_call_in_a_child_is_refused(cluster, setup):
    cluster.run(fork_children, setup)


def finish(processes):
    """Each one's exit code and output. A wait for any of hcomm's timeouts, 10 s at the least, would fail this."""
    wait_until(lambda: all(process.stdout or not process.alive for process in processes))
    return [(process.wait(8), process.stdout, process.stderr) for process in processes]


@setups(Setup(1), Setup(2, "shm"), Setup(2, "grpc", "unix"), MIXED)
def test_exit_without_destroy_is_prompt_quiet_and_finishes_queued_work(cluster, setup):
    source = """
        import os, sys, hcomm, numpy as np
        comm = hcomm.init()
        sub = comm.split(0)
        comm.barrier()
        if (child := os.fork()) == 0:
            sys.exit()  # Its exit handlers must leave the parent's communicators alone.
        assert os.waitpid(child, 0)[1] == 0
        x = np.full(100_000, comm.rank + 1)
        work = sub.stream("side").all_reduce(x)
        if comm.rank == 0:
            for peer in range(1, comm.size):
                comm.send(np.array([7]), peer)
            print("left")
        else:
            total = work.wait()[-1]
            comm.recv(x[:1], 0)
            print(total, x[0])
    """
    expected = [(0, "left\n", "")] + [(0, f"{sum(range(setup.size + 1))} 7\n", "")] * (setup.size - 1)
    assert finish(cluster.scripts(source, setup, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"})) == expected


@setups(Setup(2), Setup(2, hosting="unix"))
def test_an_uncaught_exception_aborts_with_its_reason(cluster, setup):
    source = """
        import hcomm, numpy as np
        comm = hcomm.init()
        if comm.rank == 1:
            comm.recv(np.zeros(1), 0)
            print("failing")
            raise KeyError("no such batch")
        try:
            comm.send(np.zeros(1), 1)
            comm.barrier()
        except hcomm.PeerLostError as error:
            print(error.ranks, "no such batch" in str(error))
    """
    survivor, (code, _, stderr) = finish(cluster.scripts(source, setup))
    assert survivor == (0, "(1,) True\n", "")
    assert (code, stderr.count("Traceback"), stderr.splitlines()[-1]) == (1, 1, "KeyError: 'no such batch'")


def work_normally(comm, megabytes):
    Checker(comm).check(1000)
    x = comm.empty(megabytes << 20, np.uint8)
    x[:] = 1
    assert (comm.all_reduce(x) == comm.size).all()
    return comm.describe()["links"]


def expected_links(setup):
    ranks = range(setup.size)
    return [{peer: setup.link_between(rank, peer) for peer in ranks if peer != rank} for rank in ranks]


def test_proxy_variables_and_a_long_tmpdir_change_nothing(cluster, tmp_path):
    directory = tmp_path / ("t" * 150)
    directory.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        names = ["http_proxy", "https_proxy", "grpc_proxy", "all_proxy"]
        env = dict.fromkeys([*names, *map(str.upper, names)], url) | {"TMPDIR": str(directory)}
        env |= dict.fromkeys(["no_proxy", "NO_PROXY", "no_grpc_proxy"], "")
        daemon = cluster.daemon("--socket", directory / "d.sock", env=env)
        setup = Setup(4, "mixed", "mixed")
        rank_config = {3: {"daemon": daemon.addresses[0]}}
        assert cluster.run(work_normally, setup, 1, env=env, rank_config=rank_config) == expected_links(setup)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def reduce_bfloat16(comm):
    Checker(comm).check(1000, find_dtype("bfloat16"))


def test_daemons_that_have_not_imported_ml_dtypes_take_bfloat16(cluster):
    """The daemons that other tests get are forked with it already imported."""
    daemons = {hosting: cluster.daemon(env={"NEW_INTERPRETER": "1"}) for hosting in ("unix", "remote")}
    configs = [{"daemon": daemon.address(hosting), "token": TOKEN} for hosting, daemon in daemons.items()]
    cluster.run(reduce_bfloat16, Setup(2), rank_config=dict(enumerate(configs)))


def test_a_64_mb_dev_shm_changes_nothing(cluster):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--mount", *["--map-root-user"] * (os.geteuid() != 0), "sh", "-c", mount, "sh"]
    if (probe := subprocess.run([*prefix, "true"], capture_output=True, text=True, timeout=30)).returncode:
        pytest.skip(f"cannot make a mount namespace: {probe.stderr.strip()}")
    setup = Setup(2, hosting="mixed")
    assert cluster.run(work_normally, setup, 80, prefix=prefix) == expected_links(setup)


def destroy_without_grace_periods(config):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hcomm._remote.session._LEASE_END_WAIT_S", 3600)  # Turns a stall into a hang.
        for _ in range(20):
            with hcomm.init(config) as comm:
                assert comm.batch_send_recv([hcomm.Send(b"x", 0), hcomm.Recv(bytearray(1), 0)]) == [None, 0]


@setups(Setup(1, hosting="unix"), Setup(1, hosting="remote"))
def test_destroy_after_a_transfer_waits_out_no_timer(cluster, setup):
    cluster.call(destroy_without_grace_periods, *cluster.configs(setup))
