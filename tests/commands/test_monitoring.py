"""`hcomm status`, `hcomm trace`, metrics and logs, on jobs that are hung."""

import itertools
import json
import logging
import os
import signal
import time
import urllib.request
import uuid

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import hcomm
from harness import TOKEN, Setup, each_hosting, hear, setups, tell, wait_until
from hcomm_proto.limits import RECORDS_MAX

HOSTILE_LABEL = "[red]\x1b[2J\nx"


def command(cluster, *args, code=0):
    process = cluster.python("-m", "hcomm", *args, env={"HCOMM_TOKEN": TOKEN})
    assert process.wait() == code, process.stderr
    return process.stdout if code == 0 else process.stderr


def target_of(job, setup, rank=0):
    if setup.hosting == "embedded":
        return ["--pid", job.workers[rank].pid]
    return ["--daemon", job.daemons[rank].address(setup.hosting)]


def hang_on_rank_1(comm, earlier_calls=10):
    comm.batch_send_recv({0: [hcomm.Recv(np.zeros(3))], 1: [], 2: [hcomm.Send(np.ones(3), 0)]}[comm.rank])
    for _ in range(earlier_calls):
        time.sleep(0.03 * (comm.rank == 2 and earlier_calls <= 10))
        comm.all_reduce(np.ones(100, np.float32))
    receiving = comm.stream().recv(np.zeros(3), 1, tag=9) if comm.rank == 0 else None
    tell()
    if comm.rank == 1:
        hear()
        comm.send(np.ones(3), 0, tag=9)
    comm.all_reduce(np.ones(5, np.int32), label=HOSTILE_LABEL)
    return receiving and receiving.wait()


def release(job):
    job.tell(ranks=[1])
    assert job.results() == [1, None, None]


@each_hosting
def test_status_shows_who_holds_up_a_hung_job(cluster, setup):
    job = cluster.start(hang_on_rank_1, setup, config={"name": "hung [job]"})
    job.hear()
    time.sleep(0.2)
    (comm,) = json.loads(command(cluster, "status", "--json", *target_of(job, setup)))["communicators"]
    table = command(cluster, "status", *target_of(job, setup, rank=1))
    release(job)

    assert (comm["name"], comm["size"], comm["held_up_by"]) == ("hung [job]", 3, [1])
    assert [(rank["state"], rank["pid"]) for rank in comm["ranks"]] == [
        (state, worker.pid) for state, worker in zip(["waiting", "idle", "waiting"], job.workers, strict=True)
    ]
    collective, transfer = comm["ranks"][0]["activities"]
    assert (collective["started"], collective["finished"], collective["waiting_for"]) == (11, 10, [1])
    assert collective["call"].startswith("all_reduce(int32, count=5") and collective["waited_s"] >= 0.2
    assert transfer["waiting_for"] == [1] and "tag=9" in transfer["call"]
    assert comm["straggler"]["rank"] == 2
    for words in ("hung [job]: 3 ranks", "Held up by rank 1.", "Usual straggler: rank 2", r"[red]\x1b[2J\nx"):
        assert words in table
    assert "\x1b" not in table


def test_status_finds_jobs_by_itself_and_tells_of_a_frozen_rank(cluster):
    name = uuid.uuid4().hex
    job = cluster.start(hang_on_rank_1, Setup(3), config={"name": name, "liveness_timeout": 60})
    job.hear()
    job.workers[1].signal(signal.SIGSTOP)
    (comm,) = json.loads(command(cluster, "status", "--json", "--name", name))["communicators"]
    assert [rank["state"] for rank in comm["ranks"]] == ["waiting", "silent", "waiting"]
    assert "Rank 1 has no stack to show, since it does not answer" in command(
        cluster, "status", "--stacks", "--name", name
    )
    assert "does not answer" in command(cluster, "status", "--pid", job.workers[1].pid, code=1)
    job.workers[1].signal(signal.SIGCONT)
    release(job)


def linger_after_a_loss(comm):
    comm.barrier()
    if comm.rank == 3:
        comm.destroy()
    tell()
    hear()


def test_watch_follows_ranks_that_leave_and_are_lost(cluster):
    job = cluster.start(linger_after_a_loss, Setup(4))
    job.hear()
    watcher = cluster.python(
        "-m", "hcomm", "status", "--json", "--watch", "--interval", 0.1, "--pid", job.workers[0].pid
    )

    def states():
        lines = watcher.stdout.split("\n")[:-1]
        return lines and [rank["state"] for rank in json.loads(lines[-1])["communicators"][0]["ranks"]]

    wait_until(lambda: states() == ["idle", "idle", "idle", "left"])
    job.workers[1].signal(signal.SIGKILL)
    wait_until(lambda: states() == ["broken", "lost", "broken", "left"])
    watcher.signal(signal.SIGINT)
    assert (watcher.wait(), watcher.stderr) == (0, "")
    job.tell(ranks=[0, 2, 3])
    job.results([0, 2, 3])


def test_asking_where_there_is_nothing_says_so(cluster, tmp_path):
    assert f"process {os.getppid()} has no hcomm daemon" in command(cluster, "status", "--pid", os.getppid(), code=1)
    assert "no daemon answers" in command(cluster, "status", "--daemon", cluster.free_address(), code=1)
    earlier = tmp_path / "trace.json"
    earlier.write_text("kept")
    assert "'nothing'" in command(cluster, "trace", "--name", "nothing", "-o", earlier, code=1)
    assert earlier.read_text() == "kept"


@setups(Setup(3), Setup(3, "tcp", "remote"))
def test_trace_has_every_ranks_latest_calls(cluster, setup, tmp_path):
    earlier_calls = RECORDS_MAX + 20
    job = cluster.start(hang_on_rank_1, setup, earlier_calls)
    job.hear()
    command(cluster, "trace", "-o", tmp_path / "trace.json", *target_of(job, setup))
    release(job)

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    processes = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert len(processes) == 3
    for rank, (pid, title) in enumerate(processes.items()):
        assert f"rank {rank} " in title
        spans = [event for event in events if event["ph"] == "X" and event["pid"] == pid]
        calls = [event for event in spans if "sequence" in event["args"]]
        transfers = [(e["name"], e["args"]["finished"], e["args"].get("waiting_for")) for e in spans if e not in calls]
        assert (
            transfers
            == [
                [("recv from rank 2", True, None), ("recv from rank 1", False, [1])],
                [],
                [("send to rank 0", True, None)],
            ][rank]
        )
        begun = earlier_calls + (rank != 1)
        assert [call["args"]["sequence"] for call in calls] == list(range(begun - RECORDS_MAX, begun))
        assert all(0 <= a["ts"] < a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(calls))
        assert (calls[0]["name"], calls[0]["args"]["algorithm"], calls[0]["args"]["bytes"]) == (
            "all_reduce",
            "flat" if setup.link == "tcp" else "one_shot",
            400,
        )
        # In the flat algorithm, rank 2 goes through rank 0.
        assert calls[-1]["args"].get("waiting_for") == [[1], None, [0] if setup.link == "tcp" else [1]][rank]


def use_then_break(address):
    first, second = hcomm.comm_init_all(2, hcomm.Config(daemon=address, name='a"b\\'))
    for _ in range(3):
        work = second.stream().all_reduce(np.ones(1000, np.float32))
        first.all_reduce(np.ones(1000, np.float32))
        work.wait()
        first.send(np.ones(10), 1)
        second.recv(np.ones(10), 0)
    first.stream().recv(np.ones(10), 1)
    tell()
    hear()
    second.abort()
    with pytest.raises(hcomm.PeerLostError):
        first.barrier()
    tell()
    hear()
    first.destroy()


def test_metrics_count_calls_and_failures(cluster, tmp_path):
    daemon = cluster.daemon("--socket", tmp_path / "d.sock", "--metrics", "127.0.0.1:0")
    address, url = daemon.addresses
    job = cluster.start_each(use_then_break, [(address,)])

    def scrape():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    job.hear()
    wait_until(lambda: scrape()["hcomm_oldest_transfer_seconds", 'a"b\\', "0"] > 0)
    samples = scrape()
    assert [samples["hcomm_unfinished_transfers", 'a"b\\', rank] for rank in "01"] == [1, 0]
    assert [samples["hcomm_transfers_total", 'a"b\\', way, "0"] for way in ("send", "recv")] == [3, 0]
    assert samples["hcomm_transfer_bytes_total", 'a"b\\', "recv", "1"] == 240
    job.tell()
    job.hear()
    samples = scrape()
    job.tell()
    job.results()

    assert samples["hcomm_communicators",] == 1
    assert samples["hcomm_failures_total", "PeerLostError"] == 1
    assert samples["hcomm_calls_finished_total", 'a"b\\', "0", "default"] == 3
    assert samples["hcomm_call_bytes_total", 'a"b\\', "0", "default"] == 12_000
    assert samples["hcomm_links", 'a"b\\', "shm", "0"] == 2  # One for the stream, and one for transfers.
    assert "WARNING PeerLostError: rank 1" in daemon.stderr


def wait_and_log(comm, late_rank):
    records = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("hcomm").addHandler(handler)
    try:
        comm.barrier()
        if comm.rank == late_rank:
            hear()
        work = comm.stream().all_reduce(np.ones(300_000))
        if comm.rank != late_rank:
            tell(wait_until(lambda: list(records)))
        assert (work.wait() == comm.size).all()
    finally:
        logging.getLogger("hcomm").removeHandler(handler)


def test_the_log_names_the_late_rank_and_not_a_neighbour_that_waits_too(cluster):
    job = cluster.start(wait_and_log, Setup(4), 2, config={"algorithm": "ring", "liveness_timeout": 2})
    for records in job.hear([0, 1, 3]):
        assert "for rank 2 (host " in records[0] and "all_reduce(float64, count=300000" in records[0]
    job.tell(ranks=[2])
    job.results()
