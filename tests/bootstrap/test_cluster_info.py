"""Joining from a rank table, the algorithms that use it, and HCCL's variables."""

import json
import math
import os
import socket
import time
from pathlib import Path

import numpy as np
import pytest

import hcomm
from harness import TOKEN, Setup, assert_same, each_hosting, raises, reduced, setups, values
from hcomm_proto.config.settings import Settings
from hcomm_proto.net.address import Address
from hcomm_proto.ops import Op
from hcomm_proto.topology import document
from hcomm_service.algorithms.compose import BUILDERS

SAMPLES = Path(__file__).parents[1] / "rank_tables"


def table_text(root, servers, status="completed"):
    host, port = root.split(":")
    listed = [
        {
            "server_id": f"server-{number}",
            "host_ip": host,
            # Reserved for documentation: nothing may dial it.
            "device": [{"rank_id": r, "device_id": r, "device_ip": "2001:db8::1", "host_port": port} for r in ranks],
        }
        for number, ranks in enumerate(servers)
    ]
    return json.dumps({"version": "1.0", "status": status, "server_list": listed})


def join_and(function, table, rank, config):
    with hcomm.comm_init_cluster_info(table, rank, config) as comm:
        return function(comm)


def start(cluster, function, tables, setup, **fields):
    pairs = enumerate(zip(tables, cluster.configs(setup, token=TOKEN, **fields), strict=True))
    return cluster.start_each(join_and, [(function, table, rank, config) for rank, (table, config) in pairs])


def use_two_levels(comm):
    size, rank = comm.size, comm.rank
    for count in (0, 1, size + 1, 70_001):
        everyone = [values(each, count, np.int32) for each in range(size)]
        total = reduced(everyone, "sum")
        assert_same(comm.all_reduce(everyone[rank].copy()), total)
        assert_same(comm.all_gather(everyone[rank]), np.stack(everyone))
        counts = [count * (each % 3) // (2 * size) for each in range(size - 1)]
        counts.append(count - sum(counts))
        assert_same(comm.reduce_scatter_v(everyone[rank], counts), np.split(total, np.cumsum(counts))[rank])
        for root in (0, 1, size - 1):
            assert_same(comm.broadcast(everyone[rank].copy(), root=root), everyone[root])
            result = comm.reduce(everyone[rank].copy(), root=root)
            if rank == root:
                assert_same(result, total)
    assert comm.all_reduce(2**63) == comm.size * 2**63
    assert comm.reduce(np.int64(-3), root=1) == (-3 * comm.size if comm.rank == 1 else None)
    ops = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")
    return {comm.explain(op, 64 << 20).algorithm for op in ops}, comm.local_rank, comm.local_size


@pytest.mark.parametrize(
    "servers, setup, fields",
    [
        ([[0, 1, 2], [3]], Setup(4), {}),
        ([[0, 2], [1, 3]], Setup(4, "tcp", "unix"), {"algorithm": "two_level_ring", "buffer_size": 1 << 20}),
        ([[0, 3, 6], [1, 4, 7], [2, 5]], Setup(8, "mixed", "mixed"), {"algorithm": "two_level_nhr"}),
    ],
    ids=["3+1", "interleaved", "3+3+2"],
)
def test_two_level_algorithms_follow_the_tables_servers(cluster, servers, setup, fields):
    table = hcomm.RankTable.parse(table_text(cluster.free_address(), servers))
    results = start(cluster, use_two_levels, [table] * setup.size, setup, **fields).results()
    algorithm = fields.get("algorithm", "two_level_ring")
    assert [results[rank] for ranks in servers for rank in ranks] == [
        ({algorithm}, index, len(ranks)) for ranks in servers for index in range(len(ranks))
    ]


def look_at_a_group(comm):
    assert hcomm.get_l0_topo_type(comm.name) == "1DMESH"
    if comm.rank == 1:
        return None
    with comm.create_sub_comm([2, 0, 3]) as sub:
        hops = [link.hops for layer in (0, 1) for link in sub.topology.links(layer, 0, 1)]
        return (
            sub.rank_table.servers,
            sub.local_size,
            hops,
            sub.explain("all_reduce", 1 << 26).algorithm,
            sub.all_reduce(1),
        )


def test_a_sub_communicator_inherits_the_graph(cluster):
    text = (SAMPLES / "v20_two_layers.json").read_text().replace("27100", cluster.free_address().split(":")[1])
    table = hcomm.RankTable.parse(text, (SAMPLES / "v20_two_layers.topo.json").read_text())
    results = start(cluster, look_at_a_group, [table] * 4, Setup(4)).results()
    assert results == [local and ([[0, 2], [1]], local, [2, 2], "two_level_ring", 3) for local in (1, None, 2, 2)]


def add_up(comm):
    return comm.all_reduce(comm.rank + 1)


@setups(Setup(2), Setup(2, hosting="remote"))
def test_ranks_whose_tables_differ_are_told_so(cluster, setup):
    root = cluster.free_address()
    tables = [hcomm.RankTable.parse(table_text(root, servers)) for servers in ([[0, 1]], [[0], [1]])]
    for error in start(cluster, add_up, tables, setup).outcomes():
        with raises(hcomm.MismatchError, "rank table", ranks=[0, 1]):
            raise error


def test_a_table_that_is_still_being_made_is_waited_for(cluster, tmp_path):
    root, path = cluster.free_address(), tmp_path / "table.json"
    path.write_text('{"status": "initializing"}')
    for error in start(cluster, add_up, [path], Setup(1), connect_timeout=0.3).outcomes():
        with raises(hcomm.CommTimeoutError, path, "initializing"):
            raise error
    job = start(cluster, add_up, [path, str(path)], Setup(2))
    time.sleep(0.5)
    (finished := tmp_path / "finished").write_text(table_text(root, [[1], [0]]))
    finished.replace(path)
    assert job.results() == [3, 3]


def test_init_starts_from_hccls_variables(cluster, tmp_path):
    (path := tmp_path / "table.json").write_text(table_text(cluster.free_address(), [[0], [1]]))
    source = "import hcomm; c = hcomm.init(); "
    source += "print(c.all_reduce(c.rank + 1), c.local_size, c.explain('all_reduce', 8).algorithm)"
    shared = {"RANK_TABLE_FILE": str(path), "RANK_SIZE": "2", "HCCL_ALGO": "level0:NA;level1:NHR"}
    for process in [cluster.python("-c", source, env=shared | {"RANK_ID": str(rank)}) for rank in range(2)]:
        assert (process.wait(), process.stdout) == (0, "3 1 two_level_nhr\n"), process.stderr
    process = cluster.python("-c", source, env=shared)
    assert process.wait() == 1 and "also needs RANK_ID" in process.stderr


def test_rank_size_alone_is_not_a_job_of_one_rank(cluster):
    process = cluster.python("-c", "import hcomm; hcomm.init()", env={"RANK_SIZE": "8"})
    assert process.wait() == 1 and "also needs RANK_TABLE_FILE and RANK_ID" in process.stderr


def test_a_table_that_goes_from_unfinished_to_broken_says_what_is_wrong(tmp_path, monkeypatch):
    (path := tmp_path / "table.json").write_text('{"status": "initializing"}')
    read_file = document.read_file

    def read_and_break(*args):
        root = read_file(*args)
        path.write_text('{"status": "completed",\n// Done\n}')
        return root

    monkeypatch.setattr(document, "read_file", read_and_break)
    with raises(hcomm.CommTimeoutError, "line 2", "// comment"):
        hcomm.comm_init_cluster_info(path, 0, hcomm.Config(connect_timeout=1))


def saved_table(comm):
    return comm.rank_table.to_json(), comm.describe()["ranks"][comm.rank], os.getpid()


@each_hosting
def test_a_table_found_at_the_rendezvous_can_be_saved_and_used(cluster, setup, tmp_path):
    texts, described, pids = zip(*cluster.run(saved_table, setup), strict=True)
    assert len(set(texts)) == 1 and [each["pid"] for each in described] == list(pids)
    table = hcomm.RankTable.parse(texts[0])
    assert table.servers == [[0, 1, 2]]
    assert hcomm.Topology(table, 0).rank_addresses() == [("127.0.0.1", each["port"]) for each in described]
    (path := tmp_path / "table.json").write_text(
        texts[0].replace(str(described[0]["port"]), cluster.free_address().split(":")[1])
    )
    assert start(cluster, add_up, [path] * 3, setup).results() == [6] * 3


@pytest.mark.parametrize(
    "variables, field, expected",
    [
        ({"HCCL_CONNECT_TIMEOUT": " 600 "}, "connect_timeout", 600),
        ({"HCCL_EXEC_TIMEOUT": "0"}, "timeout", math.inf),
        ({"HCCL_EXEC_TIMEOUT": "1.5"}, "timeout", 1.5),
        ({"HCCL_EXEC_TIMEOUT": "junk", "HCOMM_TIMEOUT": "7"}, "timeout", 7),
        ({"HCCL_BUFFSIZE": "200"}, "buffer_size", 200 << 20),
        ({"HCCL_DETERMINISTIC": "STRICT"}, "strict", True),
        ({"HCCL_DETERMINISTIC": "true"}, "strict", False),
        ({"HCCL_ALGO": "level0:NA;level1:H-D_R"}, "algorithm", "halving_doubling"),
        (
            {"HCCL_ALGO": "alltoallv=level0:NA;level1:pairwise/allreduce=level0:NA;level1:ring"},
            "algorithm",
            "all_reduce=two_level_ring,all_to_all=pairwise",
        ),
        ({"HCCL_IF_IP": "127.0.0.9", "HCCL_SOCKET_IFNAME": "absent"}, "interface", Address("127.0.0.9")),
        ({"HCCL_SOCKET_IFNAME": "=absent,lo"}, "interface", Address("127.0.0.1")),
        ({"HCCL_SOCKET_IFNAME": "absent,lo"}, "interface", Address("127.0.0.1")),
        ({"HCCL_SOCKET_FAMILY": "AF_INET6"}, "prefers_ipv6", True),
    ],
    ids=str,
)
def test_hccls_variables_are_honoured(variables, field, expected):
    assert getattr(Settings.resolve(None, variables), field) == expected


def test_interfaces_can_be_excluded():
    others = ",".join(name for _, name in socket.if_nameindex() if name != "lo") or "absent"
    assert Settings.resolve(None, {"HCCL_SOCKET_IFNAME": f"^={others}"}).interface == Address("127.0.0.1")
    with raises(hcomm.InvalidArgumentError, "matches no interface"):
        Settings.resolve(None, {"HCCL_SOCKET_IFNAME": f"^l,{others}"})


@pytest.mark.parametrize("value", ["level0:NA;level1:AHC", "level0:NA;level1:NA;level2:ring"])
def test_an_algorithm_that_we_lack_falls_back_with_a_warning(value):
    with pytest.warns(UserWarning, match="HCCL_ALGO"):
        assert Settings.resolve(None, {"HCCL_ALGO": value}).algorithm == "auto"


@pytest.mark.parametrize("op", [op for op in Op if op not in (Op.GATHER, Op.BARRIER)])
def test_an_op_runs_the_algorithm_named_for_it_or_warns(op, recwarn):
    for name in ("ring", "NHR", "H-D_R", "pipeline", "pairwise"):
        ours = Settings.resolve(None, {"HCCL_ALGO": f"level1:{name}"}).algorithm
        recwarn.clear()
        found = Settings.resolve(None, {"HCCL_ALGO": f"{op.replace('_', '')}=level1:{name}"}).algorithm
        warned = any("HCCL_ALGO" in str(each.message) for each in recwarn)
        assert (found, warned) == ((f"{op}={ours}", False) if ours in BUILDERS[op] else (f"{op}=auto", True))


@pytest.mark.parametrize(
    "setting",
    [
        "CONNECT_TIMEOUT=2m",
        "EXEC_TIMEOUT=-1",
        "BUFFSIZE=0",
        "DETERMINISTIC=1",
        "ALGO=ring",
        "ALGO=level1:fastest",
        "ALGO=sum=level1:ring",
        "ALGO=allgather=level1:ring/allgatherv=level1:NHR",
        "IF_IP=eth0",
        "SOCKET_IFNAME==l",
        "SOCKET_IFNAME=^",
        "SOCKET_FAMILY=ipv6",
        "IF_BASE_PORT=80",
    ],
)
def test_a_malformed_variable_is_named(setting):
    name, _, value = f"HCCL_{setting}".partition("=")
    with raises(hcomm.InvalidArgumentError, f"{name}={value!r}"):
        Settings.resolve(None, {name: value})


def where_ranks_listen():
    comms = hcomm.comm_init_all(2)
    described = comms[0].describe()["ranks"]
    for comm in comms:
        comm.destroy()
    return [(rank["address"], rank["port"]) for rank in described]


def test_the_interface_and_base_port_say_where_to_listen(cluster):
    with socket.create_server(("127.0.0.9", 0)) as taken:
        base_port = taken.getsockname()[1]
        found = cluster.call(where_ranks_listen, env={"HCCL_IF_IP": "127.0.0.9", "HCCL_IF_BASE_PORT": str(base_port)})
    assert all(host == "127.0.0.9" and base_port < port < base_port + 32 for host, port in found)
