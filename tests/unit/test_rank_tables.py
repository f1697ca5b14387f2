"""Reading, refusing, saving and drawing rank tables, and the rank graph. Nothing here dials an address."""

import json
import random
import tracemalloc
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import raises
from hcomm import InvalidArgumentError, RankTable, Topology
from hcomm.cli import main
from hcomm_proto.topology.model import TABLE_BYTES_MAX, TABLE_RANKS_MAX

SAMPLES = Path(__file__).parents[1] / "rank_tables"
TOPO = SAMPLES / "v20_two_layers.topo.json"
UNEVEN, PODS, CLOUD, LAYERS = "v10_uneven_3_1", "v12_two_pods", "legacy_cloud", "v20_two_layers"
GROUPS = {
    UNEVEN: ([[0, 1, 2], [3]], []),
    PODS: ([[0, 1], [2, 3], [4, 5], [6, 7]], [[0, 1, 2, 3], [4, 5, 6, 7]]),
    CLOUD: ([[0, 1], [2, 3]], []),
    LAYERS: ([[0, 1], [2, 3]], []),
}
KEYWORDS = {"status", "addr_type", "net_type", "link_type", "topo_type", "protocols"}


def sample(name):
    return json.loads((SAMPLES / f"{name}.json").read_text())


def rewritten(value, leaf=lambda key, value: value, node=lambda value: value, key=None):
    if isinstance(value, dict):
        return node({name: rewritten(each, leaf, node, name) for name, each in value.items()})
    if isinstance(value, list):
        items = [rewritten(each, leaf, node, key) for each in value]
        return items if key == "instance_list" else node(items)  # There, order is meaning.
    return leaf(key, value)


def backwards(value):
    return dict(reversed(value.items())) if isinstance(value, dict) else value[::-1]


def on_objects(change):
    return lambda value: change(value) if isinstance(value, dict) else value


SPELLINGS = {
    "bare numbers": {"leaf": lambda key, v: float(v) if key == "version" else int(v) if str(v).isdecimal() else v},
    "quoted numbers": {"leaf": lambda key, value: str(value)},
    "spaces": {"leaf": lambda key, value: f" {value}\t", "node": on_objects(lambda v: {f"{k} ": v[k] for k in v})},
    "letter case": {
        "leaf": lambda key, value: value.swapcase() if key in KEYWORDS else value,
        "node": on_objects(lambda value: {key.upper(): each for key, each in value.items()}),
    },
    "order": {"node": backwards},
    "unknown keys": {"node": on_objects(lambda value: value | {"host_nic_ip": "reserve", "x": [{}], "y": None})},
}


@pytest.mark.parametrize("name", GROUPS)
def test_a_table_is_read_and_survives_saving(name, tmp_path):
    table = RankTable.load(SAMPLES / f"{name}.json", TOPO if name == LAYERS else None)
    assert (table.servers, table.super_pods) == GROUPS[name]
    table.save(tmp_path / "saved")
    assert RankTable.load(tmp_path / "saved") == table
    assert [other for other in GROUPS if RankTable.load(SAMPLES / f"{other}.json") == table] == [name] * (
        name != LAYERS
    )


def test_the_old_forms_number_their_ranks():
    devices = [
        device
        for server in json.loads(RankTable.load(SAMPLES / f"{CLOUD}.json").to_json())["server_list"]
        for device in server["device"]
    ]
    assert [(each["rank_id"], each["device_ip"]) for each in devices] == [
        ("0", "127.1.0.1"),
        ("1", "127.1.0.2"),
        ("2", "127.1.1.1"),
        ("3", "127.1.1.2"),
    ]
    instances = [
        {"rank_id": str(r), "server_id": f"10.*.*.{r % 2}", "devices": [{"device_id": "0", "device_ip": ""}]}
        for r in (2, 0, 1)
    ]
    lab = {"deploy_mode": "lab", "group_list": [{"device_num": "3", "server_num": "2", "instance_list": instances}]}
    assert RankTable.parse(json.dumps(lab)).servers == [[0, 2], [1]]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", GROUPS)
def test_other_spellings_give_the_same_table(name, spelling):
    files = [sample(name), *[sample(f"{LAYERS}.topo")] * (name == LAYERS)]
    respelled = [json.dumps(rewritten(each, **SPELLINGS[spelling])) for each in files]
    assert RankTable.parse(*respelled) == RankTable.parse(*map(json.dumps, files))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_saved_on_windows_gives_the_same_table(tmp_path, encoding):
    text = (SAMPLES / f"{PODS}.json").read_text().replace("host-0", "hôte-0")
    (tmp_path / "table").write_text(text, encoding=encoding, newline="\r\n")
    assert RankTable.load(tmp_path / "table") == RankTable.parse(text) == RankTable.parse("\ufeff" + text)


def changed(name, path, value):
    table = inner = sample(name)
    *steps, last = (int(step) if step.isdecimal() else step for step in path.split("."))
    for step in steps:
        inner = inner[step]
    if value is None:
        del inner[last]
    else:
        inner[last] = value
    return json.dumps(table)


REFUSED = [
    (changed(UNEVEN, "server_list.1.device.0.rank_id", "2"), "server_list[1].device[0].rank_id is '2'", "once"),
    (changed(UNEVEN, "server_list.0.device.1", None), "server_list[1].device[0].rank_id is '3'", "missing: rank 1"),
    (changed(UNEVEN, "server_list.0.device.1.rank_id", None), "device[1].rank_id is missing", "whole number"),
    (changed(UNEVEN, "server_list.0.device.1.rank_id", True), "rank_id is True", "whole number"),
    (changed(UNEVEN, "server_count", "3"), "server_count is '3'", "server_list has 2"),
    (changed(UNEVEN, "server_list.1.server_id", "host-0"), "server_list[1].server_id is 'host-0'", "its own"),
    (changed(UNEVEN, "server_list.1.host_ip", "10.0.0.300"), "host_ip is '10.0.0.300'", "IP address"),
    (changed(UNEVEN, "server_list.0.device.0.device_ip", "192.1.*.6"), "device_ip is '192.1.*.6'", "IP address"),
    (changed(UNEVEN, "server_list.0.device.0.host_port", 65536), "host_port is 65536", "1 to 65535"),
    (changed(UNEVEN, "server_list", []), "server_list is []", "1 to 65536"),
    (changed(UNEVEN, "version", "1.1"), "version is '1.1'", "1.0 or 1.2"),
    (changed(UNEVEN, "status", "initializing"), "status is 'initializing'", "'completed'"),
    (changed(PODS, "super_pod_list.1.server_list.1", None), "server_list[3].server_id is 'host-3'", "no pod"),
    (
        changed(PODS, "super_pod_list.1.server_list.1.server_id", "host-0"),
        "super_pod_list[1].server_list[1]",
        "one pod",
    ),
    (changed(CLOUD, "group_list.0.device_count", "5"), "group_list[0].device_count is '5'", "has 4"),
    (changed(LAYERS, "rank_count", 5), "rank_count is 5", "rank_list has 4"),
    (changed(LAYERS, "rank_list.1.level_list.0", None), "rank_list[1].level_list", "net_layer 0"),
    (changed(LAYERS, "rank_list.1.local_id", 0), "rank_list[1].local_id is 0", "slot"),
    (changed(LAYERS, "rank_list.2.level_list.1.rank_addr_list.0.addr_type", "EID"), "rank_addr_list[0].addr", "32 hex"),
    ('{"version": "1.2", "prefill_device_list": []}', "another tool's file", "'prefill_device_list'"),
    (TOPO.read_text(), "a topo file"),
    ('{"version": "1.0", "version": "2.0", "server_list": [1]}', "version is given twice"),
    ('{\n"status": "completed", // Available\n}', "line 2", "// comment"),
    ('{\n\n"a": [1,]}', "line 3", "comma"),
    ('{"version": ', "line 1", "cut off"),
    ("", "empty"),
    ("[]", "JSON object"),
    ("[" * 200_000, "nesting"),
    ('{"version": ' + "9" * 5000 + "}", "number"),
]


@pytest.mark.parametrize("case", REFUSED, ids=lambda case: case[1])
def test_a_bad_table_is_refused_with_the_file_the_field_and_the_rule(tmp_path, case):
    text, *words = case
    (path := tmp_path / "table.json").write_text(text)
    result = CliRunner().invoke(main, ["topo", str(path)])
    assert result.exit_code == 1 and result.stderr.startswith(f"Error: InvalidArgumentError: {path}")
    assert [word for word in words if word not in result.stderr] == [], result.stderr


def test_what_is_no_table_at_all_is_refused(tmp_path):
    with (huge := tmp_path / "huge").open("wb") as file:
        file.truncate(TABLE_BYTES_MAX + 1)
    (binary := tmp_path / "binary").write_bytes(b"PK\x03\x04\xff\xfe\xfd")
    cases = {
        huge: "256 MiB",
        binary: "not text",
        tmp_path: "directory",
        tmp_path / "absent": "No such",
        "{}": "parse",
        3: "path",
    }
    for path, words in cases.items():
        with pytest.raises(InvalidArgumentError, match=words):
            RankTable.load(path)
    with raises(InvalidArgumentError, "edge_list[0].local_b is 7", "peer_list"):
        RankTable.parse(json.dumps(sample(LAYERS)), changed(f"{LAYERS}.topo", "edge_list.0.local_b", 7))


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(GROUPS)), st.integers(0, 1 << 30), JSON_VALUES)
def test_any_damage_gives_a_refusal_or_a_table_that_can_be_saved(name, seed, junk):
    generator = random.Random(seed)

    def damage(*values):
        return junk if generator.random() < 0.015 else values[-1]

    files = [sample(name), *[sample(f"{LAYERS}.topo")] * (name == LAYERS)]
    try:
        table = RankTable.parse(*(json.dumps(rewritten(each, damage, damage)) for each in files))
    except InvalidArgumentError:
        return
    assert RankTable.parse(table.to_json()) == table


def test_topo_draws_a_tree_and_prints_json(tmp_path):
    (path := tmp_path / "table.json").write_text(changed(UNEVEN, "server_list.1.server_id", "b\x1b[2J"))
    assert CliRunner().invoke(main, ["topo", str(path)]).stdout.splitlines()[3:] == [
        "│   ├── rank 1: device 1, 127.1.0.2, port 27101",
        "│   └── rank 2: device 2, 127.1.0.3, port 27102",
        r"└── server b\x1b[2J (127.0.0.2): rank 3",
        "    └── rank 3: device 0, 127.1.1.1, port 27100",
    ]
    printed = CliRunner().invoke(main, ["topo", "--json", str(SAMPLES / f"{PODS}.json")]).stdout
    assert json.loads(printed) == {"ranks": 8, "servers": GROUPS[PODS][0], "super_pods": GROUPS[PODS][1]}


def test_the_largest_table_loads_in_linear_memory():
    def table_of(size):
        servers = [
            {"server_id": f"s{first}", "device": [{"device_id": r % 8, "rank_id": r} for r in range(first, first + 8)]}
            for first in range(0, size, 8)
        ]
        return json.dumps({"version": "1.0", "server_list": servers})

    def peak_bytes(text):
        tracemalloc.start()
        try:
            Topology(RankTable.parse(text), 0).instance_sizes(1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(table_of(8192)) < 10 * peak_bytes(table_of(1024))
    graph = Topology(RankTable.parse(table_of(TABLE_RANKS_MAX)), TABLE_RANKS_MAX - 1)
    assert (graph.instance_sizes(0), len(graph.links(1, 0, TABLE_RANKS_MAX - 1))) == ([8] * 8192, 1)
    with raises(InvalidArgumentError, "65535"):
        RankTable.parse(table_of(TABLE_RANKS_MAX + 8))


def test_the_rank_graph_of_two_hosts_with_a_cable_each_and_four_planes():
    graph = Topology(RankTable.load(SAMPLES / f"{LAYERS}.json", TOPO), 0)

    def links(layer, dst):
        return [(link.src.address, link.dst.address, link.protocol, link.hops) for link in graph.links(layer, 0, dst)]

    assert graph.net_layers() == [0, 1]
    assert [graph.instance_ranks(layer) for layer in (0, 1)] == [[0, 1], [0, 1, 2, 3]]
    assert [graph.instance_size(layer) for layer in (0, 1)] == [2, 4]
    assert [graph.instance_sizes(layer) for layer in (0, 1)] == [[2, 2], [4]]
    assert [graph.instance_topo_type(layer) for layer in (0, 1)] == ["CUSTOM", "CLOS"]
    assert (graph.topo_instances(0), graph.topo_type(0, 0), graph.topo_instance_ranks(0, 0)) == ([0], "1DMESH", [0, 1])
    assert (links(0, 1), links(1, 1), links(0, 2)) == ([("127.1.0.1", "127.1.0.2", "UB_CTP", 1)], [], [])
    assert links(1, 2) == [("127.2.0.1", "127.2.1.1", "UB_CTP", 2), ("127.3.0.1", "127.3.1.1", "UB_CTP", 2)]
    assert [[(end.bandwidth, end.die_id) for end in graph.endpoints(layer)] for layer in (0, 1)] == [
        [(1, 0)],
        [(4, 0), (2, 1)],
    ]
    assert graph.rank_addresses()[3] == ("127.0.0.2", 27101)
    for query in (
        lambda: graph.topo_instances(1),
        lambda: graph.instance_sizes(2),
        lambda: graph.links(0, 0, 4),
        lambda: graph.topo_type(0, 1),
    ):
        with raises(InvalidArgumentError):
            query()


def test_without_a_topo_file_a_server_is_a_full_mesh():
    graph = Topology(RankTable.load(SAMPLES / f"{PODS}.json"), 5)
    assert [graph.instance_ranks(layer) for layer in graph.net_layers()] == [[4, 5], [4, 5, 6, 7], list(range(8))]
    assert [graph.instance_topo_type(layer) for layer in graph.net_layers()] == ["1DMESH", "CLOS", "CLOS"]
    found = {
        dst: [(link.protocol, link.hops) for layer in range(3) for link in graph.links(layer, 5, dst)]
        for dst in (4, 6, 0)
    }
    assert found == {4: [("SHM", 1), ("TCP", 2), ("TCP", 2)], 6: [("TCP", 2)] * 2, 0: [("TCP", 2)]}
    assert Topology(RankTable.load(SAMPLES / f"{CLOUD}.json"), 0).rank_addresses()[2] == ("127.0.0.2", None)


def test_a_graph_needs_a_table_and_one_of_its_ranks():
    for rank in (-1, 4, "0", None):
        with raises(InvalidArgumentError, "is not a rank", "0 to 3"):
            Topology(RankTable.load(SAMPLES / f"{UNEVEN}.json"), rank)
    with raises(InvalidArgumentError, "RankTable.load"):
        Topology(SAMPLES / f"{UNEVEN}.json", 0)
