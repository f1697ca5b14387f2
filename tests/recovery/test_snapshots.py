"""snapshot and recover."""

import contextlib
import json
import pickle
from pathlib import Path

import pytest

import hcomm
from harness import TOKEN, Checker, Setup, each_path, raises
from harness.faults import SMALL, assert_all
from hcomm._communicator import state_of
from hcomm._recovery import snapshots
from hcomm_proto.topology.changes import changed
from hcomm_proto.v1.snapshot_pb2 import Snapshot

TABLES = Path(__file__).parents[1] / "rank_tables"
# Written by `build_family` at step 1200, when the format was new. They must never be made again.
VERSION_1 = [(Path(__file__).parents[1] / "snapshots" / f"v1-rank{rank}.snapshot").read_bytes() for rank in range(3)]


def build_family(comm, step=1200):
    subs = [comm.create_sub_comm([2, 0], name="pair", config=hcomm.Config(strict=True))] if comm.rank != 1 else []
    subs.append(comm.create_sub_comm([1, 2, 0], name="ring"))
    if comm.rank:
        subs.append(subs[-1].create_sub_comm([1, 0], name="nested"))
    comm.create_sub_comm([0, 1, 2], name="gone").destroy()
    for _ in range(5):
        comm.barrier()
    comm.stream("side").barrier().wait()
    for sub in subs:
        sub.barrier()
    with raises(hcomm.NotSupportedError, "world"):
        subs[0].snapshot(step)
    snapshot = comm.snapshot(step)
    for sub in subs:
        sub.destroy()
    return snapshot


def check_family(snapshot, config, root):
    comm, step = hcomm.recover(snapshot, config, root=root)
    with comm:
        state = comm.describe()
        assert (step, comm.name, comm.size, state["epoch"], state["buffer_size"]) == (1200, "job", 3, 1, 1 << 20)
        assert {name: counts["finished"] for name, counts in state["streams"].items()} == {"default": 5, "side": 1}
        assert comm.previous_completed == [{"default": 5, "side": 1}] * 3
        for name, ranks in {"pair": [2, 0], "ring": [1, 2, 0], "nested": [2, 1], "gone": []}.items():
            if comm.rank not in ranks:
                with raises(hcomm.NotFoundError):
                    hcomm.get_comm_handle_by_group(name)
                continue
            with hcomm.get_comm_handle_by_group(name) as sub:
                assert sub.rank_in_parent == (comm.rank - 1 if name == "nested" else comm.rank)
                assert (sub.describe()["streams"]["default"]["finished"], state_of(sub).settings.strict) == (
                    1,
                    name == "pair",
                )
                assert sub.all_gather(comm.rank).tolist() == ranks
                assert name != "ring" or comm.create_sub_comm(ranks, name=name) is sub
        Checker(comm).check(SMALL)
        return comm.rank


def recover_all(cluster, saved, setup):
    root = cluster.free_address()
    arguments = zip(saved, cluster.configs(setup, token=TOKEN), strict=True)
    return cluster.start_each(check_family, [(snapshot, config, root) for snapshot, config in arguments])


@each_path
def test_the_world_and_its_sub_communicators_come_back(cluster, setup):
    saved = cluster.run(build_family, setup, config={"name": "job", "buffer_size": 1 << 20})
    assert recover_all(cluster, saved, setup).results() == [0, 1, 2]


def test_a_version_1_snapshot_still_opens(cluster):
    assert [Snapshot.FromString(snapshot).version for snapshot in VERSION_1] == [1] * 3
    assert recover_all(cluster, VERSION_1, Setup(3)).results() == [0, 1, 2]


def snapshot_and_secret(comm, steps):
    return comm.snapshot(steps[comm.rank]), state_of(comm).session.root().secret


def test_ranks_with_different_steps_are_told_who_has_which(cluster):
    saved, secrets = zip(*cluster.run(snapshot_and_secret, Setup(3), [7, 8, 7], config={"token": TOKEN}), strict=True)
    assert not any(text in saved[0] for text in (secrets[0], secrets[0].hex().encode(), TOKEN.encode()))
    errors = recover_all(cluster, saved, Setup(3)).outcomes()
    assert_all(errors, hcomm.MismatchError, "step", "ranks 0, 2 gave 7", "rank 1 gave 8", ranks=[1])


def test_every_cut_and_every_flipped_bit_is_refused():
    good = VERSION_1[0]
    flipped = (good[:at] + bytes([good[at] ^ 1 << bit]) + good[at + 1 :] for at in range(len(good)) for bit in range(8))
    for bad in (*flipped, good + b"\n", good * 2, pickle.dumps({"step": 1})):
        with raises(hcomm.InvalidArgumentError, "damaged", "earlier snapshot"):
            hcomm.recover(bad)
    for length in range(len(good)):
        with raises(hcomm.InvalidArgumentError, "cut off"):
            hcomm.recover(good[:length])


def test_a_newer_snapshot_or_a_path_is_refused_with_the_reason():
    with raises(hcomm.NotSupportedError, "version 2", "upgrade"):
        hcomm.recover(snapshots.wrap(2, b"\xff anything"))
    with raises(hcomm.InvalidArgumentError, "read_bytes"):
        hcomm.recover("rank0.snapshot")


def rank_entry(rank, address, server="host"):
    host, port = address.split(":")
    level = {"net_layer": 0, "net_instance_id": server, "rank_addr_list": []}
    control = {"addr_type": "IPV4", "addr": host, "listen_port": int(port)}
    return {"rank_id": rank, "local_id": rank, "device_id": rank, "control_plane": control, "level_list": [level]}


def table_text(*entries):
    return json.dumps({"version": "2.0", "rank_count": len(entries), "rank_list": entries})


def snapshot_from_table(text, rank):
    with hcomm.comm_init_cluster_info(hcomm.RankTable.parse(text), rank) as comm:
        return comm.snapshot(3)


def recover_with(snapshot, changes):
    comm, step = hcomm.recover(snapshot, changes=changes)
    with comm:
        return step, comm.describe()["ranks"][0]["port"], comm.all_reduce(comm.rank + 1), comm.rank_table.to_json()


@pytest.mark.parametrize("kind", ["none", "file", "mapping"])
def test_changes_replace_addresses(cluster, tmp_path, kind):
    first, second, new = (cluster.free_address() for _ in range(3))
    text = table_text(rank_entry(0, first), rank_entry(1, second))
    saved = cluster.start_each(snapshot_from_table, [(text, 0), (text, 1)]).results()
    (path := tmp_path / "changes.json").write_text(table_text(rank_entry(0, new)), encoding="utf-8-sig")
    changes, root = {"none": (None, first), "file": (path, new), "mapping": ({0: new}, new)}[kind]
    table = hcomm.RankTable.parse(table_text(rank_entry(0, root), rank_entry(1, second)))
    results = cluster.start_each(recover_with, [(snapshot, changes) for snapshot in saved]).results()
    assert results == [(3, int(root.split(":")[1]), 3, table.to_json())] * 2


@pytest.mark.parametrize(
    "changes, servers",
    [
        ({}, [[0, 1, 2], [3]]),
        ({1: "new-host"}, [[0, 2], [1], [3]]),
        ({0: "new-host", 1: "new-host:7000", 2: "NEW-HOST"}, [[0, 1, 2], [3]]),
        ({0: "new-host", 3: "new-host"}, [[0, 3], [1, 2]]),
    ],
)
def test_a_rank_that_moves_changes_server(changes, servers):
    table = changed(hcomm.RankTable.load(TABLES / "v10_uneven_3_1.json"), changes)
    assert table.servers == servers
    assert hcomm.RankTable.parse(table.to_json()) == table


def test_bad_changes_are_refused(tmp_path):
    (path := tmp_path / "changes.json").write_text(table_text(rank_entry(3, "127.0.0.1:1")))
    for changes, words in (
        (path, "rank_list[0].rank_id"),
        ({3: "host"}, "0 to 2"),
        ({0: "a b"}, "HOST"),
        (5, "changes"),
    ):
        with raises(hcomm.InvalidArgumentError, words):
            hcomm.recover(VERSION_1[0], changes=changes)
    path.write_text(table_text())
    table = hcomm.RankTable.load(TABLES / "v20_two_layers.json")
    assert changed(table, path) == table


def save_in_disarray(comm):
    with contextlib.ExitStack() as held:
        names = [held.enter_context(comm.split(0)).name for _ in range(6)]
        ending = held.enter_context(comm.create_sub_comm([0, 1], name="ending"))
        if comm.rank:
            ending.destroy()
        return comm.snapshot(1), names


def recover_and_split(snapshot, names, root):
    comm, _ = hcomm.recover(snapshot, root=root)
    with comm, contextlib.ExitStack() as held:
        with raises(hcomm.NotFoundError):
            hcomm.get_comm_handle_by_group("ending")
        assert [held.enter_context(comm.split(0)).name for _ in names] == names
        assert [each.config.name for each in snapshots.read(comm.snapshot(2)).subs] == names


def test_unnamed_groups_are_reused_in_order_and_one_that_was_ending_stays_away(cluster):
    saved, root = cluster.run(save_in_disarray, Setup(2)), cluster.free_address()
    cluster.start_each(recover_and_split, [(*each, root) for each in saved]).results()
