"""Faults, and harmless events, between a client and its separate daemon."""

import contextlib
import gc
import os
import signal
import socket
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import hcomm
from harness import DEADLINE_S, TOKEN, Setup, assert_same, hear, raises, reduced, setups, tell, values, wait_until
from harness.faults import LARGE, LIVENESS_S, assert_all, work_until_stopped
from hcomm_proto.ipc.regions import locate

COUNT = 50_000  # Enough for an array in shared memory to be used in place.
SHORT_LIVENESS = {"HCOMM_LIVENESS_TIMEOUT": str(LIVENESS_S)}


def pause(processes, duration_s):
    """Each stops later than the one before it, and wakes sooner."""
    for process in processes:
        process.signal(signal.SIGSTOP)
        time.sleep(0.1)
    time.sleep(duration_s)
    for process in reversed(processes):
        process.signal(signal.SIGCONT)
        time.sleep(0.1)


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: all(") T " in each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/stat")))
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def alarms(handler, *times_s):
    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, *times_s)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def work_until_told(comm):
    listener, x = threading.Thread(target=hear), values(0, LARGE)
    listener.start()
    tell()
    while listener.is_alive():
        assert_same(comm.all_reduce(x.copy()), x)
    return comm.describe()["size"]


def test_no_pause_of_a_client_alone_or_with_its_daemon_is_an_error(cluster):
    daemon = cluster.daemon(env=SHORT_LIVENESS)
    settings = {"token": TOKEN, "liveness_timeout": LIVENESS_S}
    jobs = [
        cluster.start(work_until_told, Setup(1), config=settings | {"daemon": daemon.address(hosting)})
        for hosting in ("unix", "remote")
    ]
    clients = [job.workers[0] for job in jobs]
    for job in jobs:
        job.hear()
    pause(clients, LIVENESS_S + 1.5)
    pause([daemon, *clients], LIVENESS_S + 0.5)
    for job in jobs:
        job.tell()
        assert job.results() == [1]


def test_a_client_whose_host_vanishes_is_called_silent(cluster, network):
    here, there = network.pair()
    daemon = cluster.daemon(
        "--listen", f"{here.address}:0", env=SHORT_LIVENESS | {"HCOMM_TOKEN": TOKEN}, prefix=here.prefix
    )
    config = hcomm.Config(daemon=daemon.address("remote"), token=TOKEN, liveness_timeout=DEADLINE_S)
    job = cluster.start_each(hcomm.get_root_info, [(config,)], prefix=here.prefix)
    (root_info,) = job.results()
    job.workers.append(cluster.worker(prefix=there.prefix))
    for rank, worker in enumerate(job.workers):
        worker.start(join_and_work, root_info, rank, config)
    job.hear()
    job.workers[1].signal(signal.SIGSTOP)
    there.drop("input", "iif != lo")
    (error,) = job.outcomes([0])
    assert_all([error], hcomm.PeerLostError, "its client", f"silent for {LIVENESS_S} s", ranks=[1])
    assert "killed" not in str(error)
    there.nft("flush ruleset\n")
    job.workers[1].signal(signal.SIGCONT)
    assert_all(job.outcomes([1]), hcomm.DaemonLostError, "this client", "silent", ranks=[])


def join_and_work(root_info, rank, config):
    with hcomm.comm_init_root_info(2, root_info, rank, config) as comm:
        work_until_stopped(comm, count=LARGE)


def run_beside_a_daemon(cluster, function, *args, hosting="unix", **fields):
    """Calls `function(config, daemon_pid, *args)` in a worker."""
    daemon = cluster.daemon()
    config = hcomm.Config(daemon=daemon.address(hosting), token=TOKEN, **fields)
    cluster.call(function, config, daemon.pid, *args)


def copy_by(stream, call, x, out):
    if call == "all_reduce":
        return stream.all_reduce(x, out=out)
    return stream.batch_send_recv([hcomm.Recv(out, 0), hcomm.Send(x, 0)])


def lose_the_daemon_in_a_call(config, daemon_pid, call):
    """The arrays of two communicators share pages. One gives the frozen daemon up, and the other outwaits it."""
    patient_config = hcomm.Config(daemon=config.daemon, liveness_timeout=DEADLINE_S)
    with hcomm.init(config) as comm, hcomm.init(patient_config) as patient:
        whole = comm.empty((4, COUNT), np.float32)
        x, out, patient_out, patient_x = whole
        descriptor = locate(whole)[0].descriptor
        copy_by(comm, call, x, out)
        copy_by(patient, call, patient_x, patient_out)
        x[:], patient_x[:] = values(0, COUNT), values(1, COUNT)
        with frozen(daemon_pid):
            patient_work = copy_by(patient.stream(), call, patient_x, patient_out)
            with raises(hcomm.DaemonLostError, "silent"):
                copy_by(comm, call, x, out)
            assert_same(x, values(0, COUNT))
            x[:] = out[:] = -1
            # The daemon, and any peer that it has lent the input to, must not see what the caller writes now.
            assert os.pread(descriptor, x.nbytes, 0) == values(0, COUNT).tobytes()
        patient_work.wait()
        assert_same(patient_out, values(1, COUNT))
        copy_by(patient, call, x, patient_out)
        assert (patient_out == -1).all()
    wait_until(lambda: f" {os.fstat(descriptor).st_ino} " not in Path(f"/proc/{daemon_pid}/maps").read_text())
    assert (out == -1).all()


@pytest.mark.parametrize("call", ["all_reduce", "send_recv"])
def test_a_daemon_that_wakes_cannot_reach_the_arrays_of_a_call_that_has_raised(cluster, call):
    run_beside_a_daemon(cluster, lose_the_daemon_in_a_call, call, liveness_timeout=LIVENESS_S)


def lose_the_daemon_with_data_on_its_way(config, daemon_pid):
    with hcomm.init(config) as comm:
        copy_by(comm, "send_recv", np.ones(1), np.ones(1))
        with frozen(daemon_pid):
            sends = [comm.stream().send(np.ones(8000), 0) for _ in range(200)]
            with raises(hcomm.DaemonLostError, "silent"):
                comm.describe()
            for send in sends:
                with raises(hcomm.DaemonLostError, "silent"):
                    send.wait()
            comm.destroy()


def test_a_frozen_daemon_is_lost_though_its_connection_is_full(cluster):
    run_beside_a_daemon(cluster, lose_the_daemon_with_data_on_its_way, hosting="remote", liveness_timeout=LIVENESS_S)


def lose_the_daemon_as_a_stream_attaches(config, daemon_pid):
    with hcomm.init(config) as comm:
        comm.barrier()
        with frozen(daemon_pid):
            with raises(hcomm.DaemonLostError, "was silent"):
                comm.stream("new").barrier().wait()
            with raises(hcomm.DaemonLostError, "was silent"):
                comm.barrier()


def test_every_call_names_a_daemon_that_was_lost_as_a_stream_attached(cluster):
    run_beside_a_daemon(cluster, lose_the_daemon_as_a_stream_attaches, hosting="remote", liveness_timeout=LIVENESS_S)


def press_ctrl_c_at_a_full_ring(config, daemon_pid):
    with hcomm.init(config) as comm:
        comm.barrier()
        with frozen(daemon_pid), raises(KeyboardInterrupt), alarms(signal.default_int_handler, 0.5):
            while True:  # A refused call takes a cell of the ring, and waits for no reply.
                with raises(hcomm.InvalidArgumentError):
                    comm.all_reduce("not an array")
        assert comm.status == "closed"


def test_ctrl_c_does_not_wait_for_a_frozen_daemon(cluster):
    run_beside_a_daemon(cluster, press_ctrl_c_at_a_full_ring, liveness_timeout=10 * DEADLINE_S)


def raise_in_a_handler(comm, call):
    def handler(*_):
        raise hcomm.NotFoundError("from the handler")

    comm.barrier()
    if comm.rank:
        with raises(hcomm.PeerLostError, "interrupted in", "from the handler", ranks=[0]):
            comm.recv(np.ones(1), 0, tag=1)
        return
    # Only a wait for the daemon is interrupted, however long the call takes to get there.
    with raises(hcomm.NotFoundError), alarms(lambda _, frame: frame.f_code.co_name == "wait" and handler(), 0.1, 0.1):
        comm.barrier() if call == "barrier" else comm.recv(np.ones(1), 1)
    hear()


@pytest.mark.parametrize("call", ["barrier", "recv"])
def test_an_hcomm_error_from_a_signal_handler_aborts_a_call_over_grpc(cluster, call):
    job = cluster.start(raise_in_a_handler, Setup(2, "tcp", "remote"), call)
    job.results([1])
    job.tell(ranks=[0])
    job.results([0])


def live_amid_signals(config, daemon_pid):
    # A handler in C, which does nothing here, since one in Python could not keep up.
    with alarms(slice, 2e-4, 2e-4):
        for turn in range(3):
            with hcomm.init(config) as comm, comm.split(0) as sub:
                for call in ("all_reduce", "send_recv"):
                    for x, out in (sub.empty((2, COUNT), np.float32), np.empty((2, COUNT), np.float32)):
                        x[:] = values(turn, COUNT)
                        copy_by(sub, call, x, out)
                        assert_same(out, x)


@pytest.mark.parametrize("hosting", ["unix", "remote"])
def test_signals_whose_handlers_return_are_harmless_from_joining_to_leaving(cluster, hosting):
    run_beside_a_daemon(cluster, live_amid_signals, hosting=hosting)


def drop_the_errors_of_a_batch(config, daemon_pid):
    """A blocking batch raises only its first error."""
    with hcomm.init(config) as comm:
        copy_by(comm, "send_recv", np.ones(1), np.ones(1))  # The first transfer takes another path.
        receives = [hcomm.Recv(np.ones(1), 0) for _ in range(300)]
        with raises(hcomm.CommTimeoutError):
            comm.batch_send_recv(receives, timeout=0.01)
        gc.collect()
        assert sum(type(each) is hcomm.CommTimeoutError for each in gc.get_objects()) < 10


def test_errors_that_nobody_asks_for_are_freed(cluster):
    run_beside_a_daemon(cluster, drop_the_errors_of_a_batch)


def socket_modes():
    modes = {}
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if (name := os.readlink(path)).startswith("socket:"):
                modes[name] = os.get_blocking(int(path.name))
    return modes


def fork_with_a_default_timeout(comm):
    xs = [values(rank, COUNT) for rank in range(comm.size)]
    socket.setdefaulttimeout(1e-6)
    try:
        with comm.split(0) as sub:
            sub.barrier()
            before = socket_modes()
            if (child := os.fork()) == 0:
                os._exit(0)
            os.waitpid(child, 0)
            assert {
                name for name, is_blocking in socket_modes().items() if is_blocking != before.get(name, is_blocking)
            } == set()
            for each in (comm, sub):
                assert_same(each.all_reduce(xs[comm.rank].copy()), reduced(xs))
    finally:
        socket.setdefaulttimeout(None)


@setups(Setup(3, "auto", "mixed"))
def test_a_default_socket_timeout_changes_nothing_even_in_a_fork(cluster, setup):
    cluster.run(fork_with_a_default_timeout, setup)


def give_up_on_a_frozen_daemon(comm):
    comm.barrier()
    tell()
    hear()
    with pytest.raises(hcomm.PeerLostError if comm.rank else hcomm.DaemonLostError) as caught:
        comm.barrier()
    tell()
    return str(caught.value)


def test_a_daemon_that_wakes_says_that_it_was_frozen(cluster):
    setup, config = Setup(2, "tcp", "remote"), {"liveness_timeout": LIVENESS_S}
    job = cluster.start(give_up_on_a_frozen_daemon, setup, config=config)
    job.hear()
    # Rank 1 is frozen too, so that it hears of the loss only from rank 0's daemon.
    with frozen(job.workers[1].pid), frozen(job.daemons[1].pid):
        with frozen(job.daemons[0].pid):
            job.tell(ranks=[0])
            job.hear([0])
        time.sleep(0.3)
    job.tell(ranks=[1])
    job.hear([1])
    message = job.results()[1]
    assert "frozen" in message, message
