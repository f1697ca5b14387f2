"""Shrink, grow, resume and recover keep TLS on, and keep out a newcomer that lacks a certificate."""

import signal

import hcomm
from harness import TOKEN, Checker, Setup, hear, raises, setups, tell
from harness.cluster import Job
from harness.faults import SMALL
from security.test_tls import CA, OTHER_CA, certify, start_daemon


def check(comm):
    Checker(comm).check(SMALL, operations=("all_reduce", "send_recv"))
    assert set(comm.describe()["links"].values()) == {"tcp"}


def resume_and_save(comm):
    check(comm)
    if comm.rank == 0:
        hear()
        comm.suspend()
    else:
        tell()
    with raises(hcomm.SuspendedError):
        comm.recv(bytearray(1), tag=9)
    comm.resume()
    check(comm)
    return comm.snapshot(3)


def shrink_and_grow(comm):
    check(comm)
    tell()
    with raises(hcomm.PeerLostError, ranks=[0]):
        comm.recv(bytearray(1), 0, tag=9)
    comm = comm.shrink()
    check(comm)
    tell(comm.root_info)
    hear()
    return resume_and_save(comm.grow(1))


def come_in(root_info, config):
    with hcomm.join(root_info, config) as comm:
        return resume_and_save(comm)


def be_refused(root_info, tls, cause):
    with raises(hcomm.ConnectError, "the same `tls`", cause):
        hcomm.join(root_info, hcomm.Config(tls=tls, connect_timeout=20))


def restore(snapshot, config, root):
    comm, step = hcomm.recover(snapshot, config, root=root)
    with comm:
        check(comm)
        return step, comm.rank


@setups(Setup(3, "tcp"))
def test_a_job_shrinks_grows_resumes_and_is_recovered(cluster, tmp_path, setup):
    """Rank 2 is a client over TCP, and the others are embedded."""
    tls, foreign = certify(tmp_path / "good"), certify(tmp_path / "foreign", OTHER_CA, (OTHER_CA,))
    daemon = start_daemon(cluster, tls, "--listen", "127.0.0.1:0")
    client = {"daemon": daemon.addresses[0], "token": TOKEN}
    job = cluster.start(shrink_and_grow, setup, config={"tls": tls}, rank_config={2: client})
    job.hear()
    job.workers[0].signal(signal.SIGKILL)
    root_info, _ = job.hear([1, 2])
    stranger = cluster.worker()
    untrusted = certify(tmp_path / "untrusted", OTHER_CA, (CA, OTHER_CA))
    for wrong, cause in ((foreign, "certificate is untrusted"), (untrusted, "which is untrusted"), ("", "no member")):
        stranger.start(be_refused, root_info, wrong, cause)
        Job([stranger]).results()
    embedded = hcomm.Config(tls=tls, link="tcp", token=TOKEN)
    stranger.start(come_in, root_info, embedded)
    job.workers = [*job.workers[1:], stranger]
    job.tell(ranks=[0, 1])
    job.hear([1, 2])
    job.tell(ranks=[0])
    root = cluster.free_address()
    for worker, snapshot in zip(job.workers, job.results(), strict=True):
        worker.start(restore, snapshot, embedded, root)
    assert job.results() == [(3, rank) for rank in range(3)]
