"""Forked children that use hcomm themselves, after their parent has."""

import asyncio
import gc
import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import numpy as np
import pytest
import trustme

import hcomm
from harness import DEADLINE_S, Checker, Setup, raises, setups
from hcomm_proto.locks import process_lock

FORK = multiprocessing.get_context("fork")


def start(function, *args):
    child = FORK.Process(target=function, args=args)
    child.start()
    return child


def exit_code(child):
    child.join(DEADLINE_S / 2)
    child.kill()
    child.join()
    return child.exitcode


def join_the_parent(inherited, root_info, config, generations):
    with hcomm.comm_init_root_info(2, root_info, 1, config) as comm:
        if generations > 1:
            work_with_a_child(comm, replace(config, name=f"generation {generations}"), generations - 1)
        Checker(comm).check(1000)
        for each in inherited:
            with raises(hcomm.ClosedError, "fork"):
                each.barrier()
            each.destroy()
    gc.collect()


def work_with_a_child(inherited, config, generations):
    root_info = hcomm.get_root_info(config)
    child = start(join_the_parent, [inherited], root_info, config, generations)
    with hcomm.comm_init_root_info(2, root_info, 0, config) as comm:
        Checker(comm).check(1000)
    assert exit_code(child) == 0


def fork_in_a_job(comm, config):
    x = np.arange(100_000) * (comm.rank + 1)
    if comm.rank == 0:
        work = comm.stream("side").all_reduce(x)  # It is under way during the forks.
        work_with_a_child(comm, config, 2)
    comm.barrier()
    if comm.rank == 1:
        work = comm.stream("side").all_reduce(x)
    np.testing.assert_array_equal(work.wait(), np.arange(100_000) * 3)


@setups(Setup(2, "shm"), Setup(2, "grpc"), Setup(2, "shm", "unix"), Setup(2, "tcp", "remote"))
def test_children_and_grandchildren_join_their_parents_whose_own_job_goes_on(cluster, setup):
    cluster.run(fork_in_a_job, setup, cluster.configs(setup)[0])


def test_a_child_joins_its_parent_under_tls(cluster, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    leaf = authority.issue_cert("hcomm")
    leaf.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
    leaf.private_key_pem.write_to_path(tmp_path / "tls.key")
    cluster.run(fork_in_a_job, Setup(2), hcomm.Config(tls=tmp_path, link="tcp"))


def use_the_copy(inherited_base):
    async def misuse():
        channel = grpc.aio.insecure_channel("unix:never-dialled")
        # gRPC raises an error of a class that it bound as it loaded, and must then catch that itself.
        watch = channel._channel.watch_connectivity_state(channel.get_state().value[0], time.time())
        assert await watch is False
        await channel.close()
        for base in (inherited_base, grpc.aio.BaseError):
            with pytest.raises(base, match="closed"):
                channel.unary_unary("/any/Method")(b"").cancel()

    hcomm.init().destroy()
    asyncio.run(misuse())


def fork_to_use_the_copy(comm):
    return exit_code(start(use_the_copy, grpc.aio.BaseError))


def test_the_copys_errors_are_caught_by_itself_and_by_modules_that_the_parent_imported(cluster):
    assert cluster.run(fork_to_use_the_copy, Setup(1)) == [0]


def take_the_parents_name(config, unused_address):
    with raises(hcomm.NotFoundError):
        hcomm.get_comm_handle_by_group(config.name)
    with raises(hcomm.ConnectError):
        hcomm.init(hcomm.Config(daemon=unused_address, token="any"))
    assert hcomm.init(config) is hcomm.get_comm_handle_by_group(config.name)


def fork_while_a_thread_holds_grpcs_lock(unused_address):
    is_held, may_release = threading.Event(), threading.Event()

    def hold():
        with grpc._observability.get_plugin():
            is_held.set()
            may_release.wait(DEADLINE_S)

    with hcomm.init(config := hcomm.Config(name="taken")):
        (holder := threading.Thread(target=hold)).start()
        is_held.wait(DEADLINE_S)
        child = start(take_the_parents_name, config, unused_address)
        may_release.set()
        holder.join()
        return exit_code(child)


def test_a_child_has_none_of_its_parents_names_or_locks(cluster):
    assert cluster.call(fork_while_a_thread_holds_grpcs_lock, cluster.free_address()) == 0


def test_children_that_destroy_nothing_finish_their_work_and_exit_quietly(cluster):
    source = """
        import multiprocessing, os, sys, hcomm, numpy as np

        def work(rank):
            hcomm.comm_init_root_info(3, root_info, rank).stream().send(np.full(100_000, rank), 0)

        hcomm.init().destroy()
        root_info = hcomm.get_root_info()
        if (pid := os.fork()) == 0:
            sys.exit(work(1))
        worker = multiprocessing.get_context("fork").Process(target=work, args=[2])
        worker.start()
        comm, x = hcomm.comm_init_root_info(3, root_info, 0), np.zeros((2, 100_000), int)
        comm.recv(x[0], 1)
        comm.recv(x[1], 2)
        worker.join()
        print(x[:, -1], os.waitpid(pid, 0)[1], worker.exitcode)
    """
    (process,) = cluster.scripts(source, Setup(1), env={"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    assert (process.wait(), process.stdout, process.stderr) == (0, "[1 2] 0 0\n", "")


def be_refused(extension, cause):
    sys.modules["grpc._cython.cygrpc"].__file__ = os.fspath(extension)
    for _ in range(2):
        with raises(hcomm.NotSupportedError, cause, "hcomm.spawn"):
            hcomm.init()


def fork_to_be_refused(comm, extension, cause):
    return exit_code(start(be_refused, extension, cause))


@pytest.mark.parametrize("code, cause", [(b"\0libgrpc.so.50\0", "shared library"), (b"", "cannot load")])
def test_a_child_that_cannot_have_its_own_grpc_is_refused(cluster, tmp_path, code, cause):
    (extension := tmp_path / "cygrpc.so").write_bytes(code)
    assert cluster.run(fork_to_be_refused, Setup(1), extension, cause) == [0]


def fork_while_a_thread_holds_a_lock_of_the_process():
    lock = process_lock()
    with ThreadPoolExecutor(1) as holder:
        holder.submit(lock.acquire).result()
        return exit_code(start(lambda: sys.exit(not lock.acquire(blocking=False)))), lock.acquire(blocking=False)


def test_a_lock_of_the_process_is_free_in_the_child_and_still_held_in_the_parent(cluster):
    assert cluster.call(fork_while_a_thread_holds_a_lock_of_the_process) == (0, False)
