"""Ranks on several hosts find each other, or say why not. Each host is a network namespace."""

import logging
import signal
import time

import pytest

import hcomm
from harness import TOKEN, Checker, hear, raises, tell, wait_until
from harness.cluster import Job
from harness.faults import LIVENESS_S, assert_all

PORT = 29400
TIMEOUTS = {"connect_timeout": 30, "timeout": 30}


def links_used(comm):
    """The kind of link to each other rank, once every operation has given the right result."""
    Checker(comm).check(10_000)
    with comm.create_sub_comm(list(reversed(range(comm.size)))) as reversed_comm:
        Checker(reversed_comm).check(10, operations=["all_reduce"])
    return comm.describe()["links"]


def as_rank(function, rank, size, root, fields):
    logging.basicConfig()
    tell()
    hear()
    with hcomm.init(hcomm.Config(**{"token": TOKEN} | TIMEOUTS | fields), rank=rank, size=size, root=root) as comm:
        return function(comm)


@pytest.fixture
def start(cluster):
    """Starts a rank on each of `nodes`, all at one moment. `each` maps a rank to its own fields of `Config`."""

    def start(nodes, root, function=links_used, each=None, **fields):
        job = Job([cluster.worker(prefix=node.prefix) for node in nodes])
        root = root(job.workers[0]) if callable(root) else root
        for rank, worker in enumerate(job.workers):
            worker.start(as_rank, function, rank, len(nodes), root, fields | (each or {}).get(rank, {}))
        job.hear()
        job.tell()
        return job

    return start


def root_info_of(listen):
    def make(worker):
        worker.start(hcomm.get_root_info, hcomm.Config(listen=listen))
        return Job([worker]).results()[0]

    return make


TWO_AND_ONE = [{1: "shm", 2: "tcp"}, {0: "shm", 2: "tcp"}, {0: "tcp", 1: "tcp"}]
OVER_TCP, OVER_GRPC = ([{1: kind}, {0: kind}] for kind in ("tcp", "grpc"))


def test_host_names_that_resolve_to_127_0_1_1(network, start):
    first, second = network.debian_pair()
    assert start([first, first, second], f"node1:{PORT}").results() == TWO_AND_ONE


def test_hosts_that_cannot_resolve_their_own_names(network, start):
    first, second = network.pair()
    second.teach(first.name, first.address)
    assert start([first, first, second], f"node1:{PORT}").results() == TWO_AND_ONE


def test_ranks_use_the_network_that_leads_to_the_root(network, start):
    first, second = network.pair()
    network.cable("eth1", first, "198.51.100.1", second, "198.51.100.2")
    for node in (first, second):
        node.teach(node.name, node.address)
        node.run("ip route add default dev eth0")
        node.drop("input", "iif eth0")
    assert start([first, first, second], f"198.51.100.1:{PORT}").results() == TWO_AND_ONE


@pytest.mark.parametrize(
    ("wildcard", "addresses", "default_route"),
    [
        ("0.0.0.0", ("198.51.100.1", "198.51.100.2"), "ip route add default dev eth1"),
        ("::", ("2001:db8::1", "2001:db8::2"), "ip -6 route add default dev eth1"),
    ],
    ids=["ipv4", "ipv6"],
)
def test_a_wildcard_root_advertises_the_default_route(network, start, wildcard, addresses, default_route):
    first, _ = network.pair()
    second = network.node("node3")
    network.cable("eth1", first, addresses[0], second, addresses[1])
    first.run(default_route)
    assert start([first, second], root_info_of(wildcard)).results() == OVER_TCP


@pytest.mark.parametrize("root_host", ["[2001:db8::1]", "node1"])
def test_ipv6_only(network, start, root_host):
    first, second = network.pair(addresses=("2001:db8::1", "2001:db8::2"))
    for node in (first, second):
        node.teach("node1", "192.0.2.1")  # Of no use here.
        node.teach("node1", first.address)
    assert start([first, first, second], f"{root_host}:{PORT}").results() == TWO_AND_ONE


@pytest.mark.parametrize("hidden_rank", [0, 1])
def test_a_rank_behind_nat(network, start, hidden_rank):
    outside, router = network.pair()
    inside = network.node("inside", "10.0.0.2")
    network.cable("eth1", router, "10.0.0.1", inside, inside.address)
    inside.run("ip route add default via 10.0.0.1")
    router.nft("""table ip nat {
        chain inward {
            type nat hook prerouting priority -100
            iif eth0 tcp dport 8000 dnat to 10.0.0.2:7000
            iif eth0 tcp dport 7001 dnat to 10.0.0.2
        }
        chain outward { type nat hook postrouting priority 100; oif eth0 masquerade; }
    }
    """)
    router.forward()
    hidden = {"listen": "0.0.0.0:7000", "advertise": f"{router.address}:8000", "data_port": 7001}
    nodes, root = ([outside, inside], f"{outside.address}:{PORT}")
    if hidden_rank == 0:
        nodes, root = [inside, outside], hidden["advertise"]
    assert start(nodes, root, dial_each_way, each={hidden_rank: hidden}).results() == OVER_TCP


def dial_each_way(comm):
    """A stream has links of its own, and whichever rank comes first dials."""
    for late_rank in range(2):
        time.sleep(0.2 * (comm.rank == late_rank))
        Checker(comm, via=comm.stream(f"late-{late_rank}")).check(10, operations=["all_reduce"])
    return links_used(comm)


@pytest.mark.parametrize(
    ("open_ports", "link", "expected"),
    [([PORT, 7001], "auto", OVER_TCP), ([PORT], "grpc", OVER_GRPC)],
    ids=["two", "one"],
)
def test_a_firewall_that_opens_only_the_ports_in_use(network, start, open_ports, link, expected):
    nodes = network.pair()
    for node in nodes:
        node.firewall(*open_ports)
    job = start(nodes, f"192.0.2.1:{PORT}", dial_each_way, listen=f"0.0.0.0:{PORT}", data_port=7001, link=link)
    assert job.results() == expected
    assert [worker.stderr for worker in job.workers] == ["", ""]


def add_up(comm):
    Checker(comm).check(50_000, operations=["all_reduce"])
    return comm.describe()["links"]


def start_with_data_ports_dropped(network, start, link):
    nodes = network.pair()
    for node in nodes:
        node.firewall(PORT)
    return start(nodes, f"192.0.2.1:{PORT}", add_up, listen=f"0.0.0.0:{PORT}", data_port=7001, link=link)


def test_auto_falls_back_to_grpc_and_logs_it(network, start):
    job = start_with_data_ports_dropped(network, start, "auto")
    assert job.results() == OVER_GRPC
    assert "WARNING:hcomm:using grpc, the slowest link, to rank 1 (host node2" in job.workers[0].stderr
    assert "tcp to 192.0.2.2:7001 failed" in job.workers[0].stderr


def test_a_dropped_data_port_is_named_when_tcp_is_required(network, start):
    errors = start_with_data_ports_dropped(network, start, "tcp").outcomes()
    for error in errors:
        (rank,) = error.ranks
        words = f"rank {rank} (host node{rank + 1}", f"192.0.2.{rank + 1}:7001", "data_port", "grpc"
        assert_all([error], hcomm.ConnectError, *words, ranks=[rank])


def test_a_dropped_control_port_is_named(network, start):
    first, second = network.pair()
    second.firewall()
    job = start([first, second], f"192.0.2.1:{PORT}", each={1: {"listen": "0.0.0.0:7000"}}, liveness_timeout=LIVENESS_S)
    words = "rank 1 (host node2", "192.0.2.2:7000", "open that port", "`advertise`"
    assert_all(job.outcomes(), hcomm.ConnectError, *words, ranks=[1])


def fail_to_reach(root, error_type, *words):
    with raises(error_type, "rank 0", root, *words, ranks=[0]):
        hcomm.init(hcomm.Config(token=TOKEN, connect_timeout=0.3), rank=1, size=2, root=root)


def test_an_unreachable_root_is_named(cluster, network):
    first, second = network.pair()
    first.firewall(7000)
    job = Job([cluster.worker(prefix=second.prefix)])
    for case in [
        ("192.0.2.1:7000", hcomm.CommTimeoutError, "refused", "check that it started"),
        ("192.0.2.1:7001", hcomm.CommTimeoutError, "no answer", "can reach that address"),
        ("nameless:7000", hcomm.CommTimeoutError, "not known", "can reach that address"),
        ("198.51.100.1:7000", hcomm.ConnectError, "no route", "an address that every host can reach"),
    ]:
        job.workers[0].start(fail_to_reach, *case)
        job.results()


def test_root_info_for_loopback_says_so_on_another_host(network, start):
    job = start(network.pair(), root_info_of(None))
    assert_all(job.outcomes([1]), hcomm.ConnectError, "127.0.0.1", "give get_root_info a `listen` address", ranks=[])


@pytest.mark.parametrize("root_host", ["192.0.2.1", "node1"])
def test_several_hosts_without_a_secret_fail_at_once(network, start, root_host):
    job = start(network.debian_pair(), f"{root_host}:{PORT}", token=None, connect_timeout=float("inf"))
    assert_all(job.outcomes(), hcomm.AuthError, root_host, "HCOMM_TOKEN", ranks=[])


def test_a_rank_that_still_waits_for_an_earlier_run_cannot_join(cluster, network):
    first, second = network.pair()
    root = f"192.0.2.1:{PORT}"

    def join(node, rank, run_id, **fields):
        job = Job([cluster.worker(prefix=node.prefix, env={"HCOMM_RUN_ID": run_id})])
        job.workers[0].start(as_rank, links_used, rank, 2, root, fields)
        return job

    host, leftover, joiner = join(first, 0, "new"), join(second, 1, "old", connect_timeout=1), join(second, 1, "new")
    for job in (host, leftover, joiner):
        job.hear()
    host.tell()
    wait_until(lambda: f":{PORT}" in first.listening())
    leftover.tell()
    assert_all(leftover.outcomes(), hcomm.CommTimeoutError, "no such rendezvous", "HCOMM_RUN_ID", ranks=[0])
    joiner.tell()
    assert host.results() + joiner.results() == OVER_TCP


def add_up_when_told(comm):
    tell()
    hear()
    return add_up(comm)


def test_a_member_of_an_earlier_run_cannot_disturb_a_new_one(network, start):
    """Both runs have the same token, ports and name. A firewall keeps the old rank 1 from hearing its rank 0 go."""
    nodes, root = network.pair(), f"192.0.2.1:{PORT}"
    same = {"each": {0: {"data_port": 7001}}, "name": "job", "liveness_timeout": 50, "timeout": 50}
    old = start(nodes, root, add_up_when_told, **same)
    old.hear()
    nodes[0].drop("output", f"tcp sport {PORT} tcp flags & (fin | rst) != 0")
    old.workers[0].signal(signal.SIGKILL)
    old.workers[0].wait()

    new = start(nodes, root, add_up_when_told, **same)
    new.hear()
    old.tell(ranks=[1])  # It dials the new rank 0, which has no link to its own rank 1 yet.
    wait_until(lambda: "tcp to 192.0.2.1:7001 failed" in old.workers[1].stderr)
    nodes[0].run("nft flush ruleset")
    assert_all(old.outcomes([1]), hcomm.PeerLostError, f"pid {old.workers[0].pid}", ranks=[0])
    new.tell()
    assert new.results() == OVER_TCP
