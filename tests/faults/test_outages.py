"""The network between two hosts is really out: a link is down, or packets are dropped."""

import itertools
import time

import pytest

import hcomm
from harness import DEADLINE_S, TOKEN, Checker, hear, tell
from harness.faults import LARGE, LIVENESS_S, SMALL, assert_all, full_name, work_until_stopped

# TCP retransmits after about 3 s, and next after 6.2 s. So only a new connection gets through in time.
OUTAGE_S, PATIENCE_S = 3.3, 6.0
OUTAGES = {
    "link down": (lambda node: node.host.unplug(), lambda node: node.host.plug_in()),
    "dropped": (lambda node: node.drop_all(), lambda node: node.open_firewall()),
}


def as_rank_on(host, variables, function, *args):
    host.enter()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(f"HCOMM_{name.upper()}", str(value))
        with hcomm.init() as comm:
            return function(comm, *args)


def start_on(nodes, cluster, link, liveness_s, function, *args):
    """Workers that move to a host are forked, and so cost less than those that are started there."""
    shared = {"size": 2, "root": f"{nodes[0].address}:7700", "token": TOKEN, "link": link}
    shared |= {"liveness_timeout": liveness_s, "timeout": DEADLINE_S / 2}
    arguments = [(node.host, shared | {"rank": rank}, function, *args) for rank, node in enumerate(nodes)]
    job = cluster.start_each(as_rank_on, arguments, fresh=True)
    for worker in job.workers:
        worker.reusable = False
    return job


def work_around(comm, moment, stop_path):
    """Tells the test when the moment for the outage has come. Returns the kind of its link."""
    checker = Checker(comm)
    if moment == "first dial":
        assert not comm.describe()["links"]
    else:
        checker.check(SMALL)
    tell()
    if moment != "mid-call":
        hear()
    for step in itertools.count():
        checker.check(LARGE if step % 2 == 0 else SMALL, operations=["all_reduce"])
        if comm.all_reduce(int(stop_path.exists()), op="min"):
            break
    checker.check(SMALL)
    return comm.describe()["links"][1 - comm.rank]


@pytest.mark.parametrize(
    "moment, outage, link",
    [
        ("mid-call", "link down", "tcp"),
        ("mid-call", "dropped", "tcp"),
        ("mid-call", "dropped", "grpc"),
        ("between calls", "dropped", "tcp"),
        ("between calls", "link down", "grpc"),
        ("first dial", "link down", "tcp"),
        ("first dial", "dropped", "tcp"),
        ("first dial", "link down", "grpc"),
    ],
)
def test_an_outage_shorter_than_the_liveness_timeout_is_unseen(cluster, network, tmp_path, moment, outage, link):
    nodes, (begin, end) = network.pair(), OUTAGES[outage]
    job = start_on(nodes, cluster, link, PATIENCE_S, work_around, moment, tmp_path / "stop")
    job.hear()
    begin(nodes[1])
    if moment == "first dial":
        job.tell()
    time.sleep(OUTAGE_S)
    end(nodes[1])
    if moment == "between calls":
        job.tell()
    (tmp_path / "stop").touch()
    assert job.results() == [link, link]


@pytest.mark.parametrize("outage, link", [("link down", "tcp"), ("dropped", "tcp"), ("link down", "grpc")])
def test_after_a_lasting_cut_each_side_names_the_other(cluster, network, outage, link):
    nodes, (begin, _) = network.pair(), OUTAGES[outage]
    job = start_on(nodes, cluster, link, LIVENESS_S, work_until_stopped, "all_reduce", LARGE)
    job.hear()
    begin(nodes[1])
    for far, error in zip((1, 0), job.outcomes(), strict=True):
        assert_all([error], hcomm.PeerLostError, full_name(job, far), "network is cut", ranks=[far])
