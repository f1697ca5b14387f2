"""The benchmarks run, check results and do their arithmetic right. Nothing here asserts a speed."""

import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import types
from pathlib import Path

import click
import numpy as np
import psutil
import pytest

from benchmarks import busy, delay_line, everyday, floors, job, libraries, mpi, report, speed, targets, timing
from benchmarks.contenders import DTYPES, OPERATIONS, PATHS, PEERS, SIZES, Cell, Target
from hcomm.cli.workload import Workload
from hcomm_proto.dtypes import find_dtype
from hcomm_proto.ops import Op
from hcomm_service.algorithms.compose import BUILDERS

needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="the floors are between two cores")


def output_of(*args):
    command = [sys.executable, "-m", "benchmarks", *args]
    result = subprocess.run(command, cwd=job.CHECKOUT, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr
    return result.stdout


def benchmark(*args):
    return json.loads(output_of(*args, "--json"))


@pytest.mark.parametrize(
    "args, line_count, words",
    [
        ("sweep --path shm --peer none --ranks 2 --up-to 32 --turns 1", 3, "32 B"),
        ("overlap --path daemons --size 1M --turns 1", 1, "% overlaps"),
        ("rendezvous --ranks 2,20 --turns 1", 2, "20 members"),
    ],
)
def test_the_other_commands_run(args, line_count, words):
    lines = output_of(*args.split()).splitlines()
    assert len(lines) == line_count and words in lines[-1]


def rows_of(markdown):
    rows = ([text.strip() for text in line.split("|")[1:-1]] for line in markdown.splitlines() if line.startswith("|"))
    return {label: texts for label, *texts in rows}


def test_speed_measures_every_operation():
    cells = ["--op", "all", "--ranks", "2", "--size", "4K", "--turns", "2", "--turn-seconds", "0.001"]
    results = benchmark("speed", "--path", "tcp,daemons-empty", "--peer", "none", *cells)["results"]
    assert [result["cell"]["op"] for result in results] == list(OPERATIONS)
    for result in results:
        assert list(result["figures"]) == ["tcp", "daemons-empty"]
        for figures in result["figures"].values():
            assert figures["correct"]
            assert len(figures["turn_medians_us"]) == 2
            assert figures["median_us"] > 0 and figures["p99_us"] > 0
            assert figures["cpu_us"] > 0


def test_a_mean_beside_busy_processes_covers_many_time_slices():
    cell = ["--op", "all_reduce", "--ranks", "2", "--size", "8", "--turns", "1", "--turn-seconds", "0.001"]
    [result] = benchmark("speed", "--busy", "--path", "shm", "--peer", "none", *cell)["results"]
    figures = result["figures"]["shm"]
    assert result["cell"]["busy"] and figures["correct"]
    assert figures["mean_us"] * figures["calls"] / 1e6 >= speed.BUSY_TURN_MIN_S / 2


def test_there_is_a_busy_process_on_each_core_until_the_block_ends():
    with busy.on_every_core() as processes:
        assert [os.sched_getaffinity(each.pid) for each in processes] == [{c} for c in sorted(os.sched_getaffinity(0))]
    assert all(each.returncode is not None for each in processes)


def test_busy_processes_end_when_the_benchmark_is_killed():
    source = "from benchmarks import busy\nwith busy.on_every_core(): input('ready\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], cwd=job.CHECKOUT, **pipes) as driver:
        assert driver.stdout.readline() == b"ready\n"
        assert len(psutil.Process(driver.pid).children()) == len(os.sched_getaffinity(0))
        driver.kill()
        # They inherited the driver's standard error, so it ends only when the last of them has.
        assert driver.communicate(timeout=30) == (b"", b"")


def test_a_job_that_spins_between_its_turns_is_refused(monkeypatch):
    def job_of(name, pid):
        return type("IdleJob", (), {"contender": PEERS[name], "pids": lambda _: [pid]})()

    monkeypatch.setattr(timing, "cpu_s_of", lambda pid: time.monotonic() if pid == 2 else 0.0)
    with pytest.raises(click.ClickException, match=r"^mpich keeps a core busy"):
        speed.refuse_spinning([job_of("gloo", 1), job_of("mpich", 2)])


def test_mpis_that_never_yield_run_only_with_a_core_for_each_rank():
    size = len(os.sched_getaffinity(0)) + 1
    assert [name for name, peer in PEERS.items() if not mpi.can_run(peer, size)] == ["intel-mpi", "mpich"]
    assert "mpi_yield_when_idle" in mpi.launch_command(PEERS["mpi-shm"], size)
    assert "mpi_yield_when_idle" not in mpi.launch_command(PEERS["mpi-shm"], size - 1)


@needs_two_cores
def test_the_floors_are_measured():
    measured = [floors.Floor(**each) for each in benchmark("floors")]
    assert all(each.time_ns > 0 for each in measured)
    assert [each.nbytes for each in measured if each.name == "copy between cores, plain stores"] == list(SIZES[1:])
    assert {"cache line, round trip", "context switch by yield", "context switch by futex"} < {m.name for m in measured}


@needs_two_cores
def test_targets_measures_only_the_chosen_cells_and_saves_them(tmp_path):
    saved = tmp_path / "run.json"
    cells = ["--group", "half,overlap", "--path", "shm", "--ranks", "2", "--size", "8,16M", "--turns", "1"]
    output = output_of("targets", *cells, "--turn-seconds", "0.001", "--save", str(saved))
    run = targets.Run.load(saved)
    expected = [Cell("all_reduce", dtype, 2, nbytes) for nbytes in (8, 16 << 20) for dtype in ("float16", "bfloat16")]
    assert [each.target.cell for each in run.outcomes] == expected
    assert all(each.correct and each.ratio > 0 and each.cache_line_round_trip_ns > 0 for each in run.outcomes)
    assert [(each.path, each.nbytes, each.correct) for each in run.overlaps] == [("shm", 16 << 20, True)]
    assert output.count(" meets ") + output.count(" MISSES ") == 5


def test_merging_gives_the_worst_ratio_and_marks_what_missed_in_any_run(tmp_path):
    def outcome(nbytes, ours_us, correct=True):
        target = Target("shm", "best-mpi", Cell("all_reduce", "float32", 2, nbytes), 1)
        return targets.Outcome("shm", target, ours_us, {"mpi-shm": 50, "mpich": 20}, correct, 100)

    by_run = [
        ([outcome(8, 10), outcome(16, 10), outcome(32, 10), outcome(64, 10)], 0.95),
        ([outcome(8, 16), outcome(16, 20.01), outcome(32, 10, correct=False)], 0.85),
        ([outcome(8, 12), outcome(16, 10), outcome(32, 10)], 0.99),
    ]
    files = [str(tmp_path / f"{index}.json") for index in range(3)]
    for index, (outcomes, share) in enumerate(by_run):
        overlaps = [targets.OverlapOutcome("daemons", 8, share, 0.9, True)]
        targets.Run(f"2030-01-01T00:{index}0:00+00:00", outcomes=outcomes, overlaps=overlaps).save(Path(files[index]))
    output = output_of("merge", *files)
    assert rows_of(output)["2 ranks, `shm`, against the best MPI"] == [
        "1.25; 10.0 to 16.0 µs",
        "**0.99** (target 1); 10.0 to 20.0 µs",
        "**WRONG**; 10.0 µs",
        "2.00 in 1 of 3 runs; 10.0 µs",
    ]
    assert rows_of(output)["separate daemons"] == ["**85%** (target 90%)"]
    assert "Not fit to publish" not in output
    assert "Not fit to publish" in output_of("merge", *files[:2], files[0])


@pytest.mark.parametrize("op", [Op.ALL_REDUCE, Op.SCATTER])
def test_algorithms_times_every_algorithm_and_smaller_rounds(op):
    cell = ["--op", op.value, "--ranks", "2", "--size", "256K", "--turns", "1", "--turn-seconds", "0.001"]
    rows = rows_of(output_of("algorithms", *cell, "--buffer-size", "64K"))
    times_us = {name: float(rows[name][0].split(" (")[0].replace(",", "")) for name in ("auto", *BUILDERS[op])}
    assert min(times_us.values()) > 0
    assert rows["auto chooses"][0] in BUILDERS[op] and rows["The fastest"][0] in rows
    assert int(rows["auto, buffer of 64 KiB"][0].split("(")[1].rstrip(")")) > 1


@pytest.mark.usefixtures("network")
def test_the_delay_line_joins_every_pair_of_hosts_and_is_never_early():
    data = np.random.default_rng(1).bytes(100_000)
    with delay_line.distant_hosts(3, round_trip_s=0.04) as line:
        for source, target in itertools.permutations(line.hosts, 2):
            with source.call(socket.socket) as near, target.call(socket.create_server, (target.address, 0)) as server:
                start_s = time.monotonic()
                near.settimeout(30)
                near.connect(server.getsockname())
                assert time.monotonic() - start_s >= line.round_trip_s
                near.sendall(data)
                with server.accept()[0] as far:
                    assert far.recv(len(data), socket.MSG_WAITALL) == data


@pytest.mark.usefixtures("network")
def test_hosts_sets_each_figure_beside_its_target():
    rows = rows_of(output_of("hosts", "--part", "tls", "--peer", "none", "--up-to", "8", "--turns", "1"))
    ratio, target, verdict = rows["8 B, 2 hosts: tcp with TLS, speed over tcp"]
    assert float(ratio) > 0 and target == "at least 0.3" and verdict in ("met", "MISSED")


def test_compare_runs_the_other_checkouts_code(tmp_path):
    for name in ("benchmarks", "hcomm_service", "proto"):
        (tmp_path / name).symlink_to(job.CHECKOUT / name)
    shutil.copytree(job.CHECKOUT / "client", tmp_path / "client")
    with (tmp_path / "client/hcomm/__init__.py").open("a") as file:
        file.write("open('imported', 'w').close()\n")
    output = output_of("compare", tmp_path, "--path", "shm", "--op", "all_reduce", "--size", "8", "--turns", "1")
    assert "µs there" in output and (tmp_path / "imported").exists()


def test_everyday_checks_the_result_of_every_task():
    with job.started(PATHS["shm"], 2) as started:
        for name in everyday.TASKS:
            assert [is_right for _, is_right in started.call(everyday.take_turn, name, 1)] == [True, True], name


def test_join():
    [row] = benchmark("join", "--path", "shm", "--ranks", "2", "--turns", "1")
    assert 0 < row["join_s"][0] < row["first_barrier_s"][0]


def test_memory():
    [row] = benchmark("memory", "--path", "daemons", "--size", "8M")
    assert row["correct"]
    assert row["added_bytes"] > 0


@pytest.fixture
def turn_with(monkeypatch):
    """Takes a turn as rank 0 of a library whose only call is `call(x)`."""

    def take_turn(call, cell, **counts):
        library = types.SimpleNamespace(rank=0, size=cell.ranks, empty=np.empty, wrap=np.asarray, barrier=lambda: None)
        library.statement = lambda op, names: ("call(x)", {"call": call})
        monkeypatch.setattr(libraries, "joined", lambda _: library)
        return timing.take_turn(PATHS["shm"], cell, seed=0, **counts)

    monkeypatch.delenv("HCOMM_DAEMON", raising=False)
    yield take_turn
    timing.free_arrays(PATHS["shm"])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [2, 3, 4, 7])
@pytest.mark.parametrize("dropped_call", [None, 1, 150, 305])
def test_repeated_sums_stay_exact_and_a_dropped_call_is_seen(turn_with, dtype, size, dropped_call):
    inputs_of_others = []
    for rank in range(1, size):
        work = Workload("all_reduce", 256, find_dtype(dtype), rank, size)
        work.fill(seed=0)
        inputs_of_others.append(work.input)
    calls, summed = [], set()

    def all_reduce(x):
        calls.append(x)
        if len(calls) != dropped_call:
            # After an array's first sum, every rank holds the same values.
            x[:] = sum([x] * (size - 1) if id(x) in summed else inputs_of_others, x)
            summed.add(id(x))
            assert np.isfinite(x).all()

    turn = turn_with(all_reduce, Cell("all_reduce", dtype, size, 256), warmup_calls=5, samples=100, calls_per_sample=3)
    assert len(turn.times_s) == 100
    assert turn.correct == (dropped_call is None)


def test_a_sample_gives_the_time_of_one_call_and_leaves_out_the_warm_up(turn_with, monkeypatch):
    durations_s, elapsed = iter([100, 100, 1, 2, 3, 4, 5, 6]), []
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: sum(elapsed), clock_gettime=int))
    cell = Cell("barrier", "float32", 2, 0)
    turn = turn_with(lambda _: elapsed.append(next(durations_s)), cell, warmup_calls=2, samples=2, calls_per_sample=3)
    assert list(turn.times_s) == [2, 5]
    assert speed.summarise([[turn]]).calls == 6


def test_figures_take_the_slowest_rank_and_the_middle_turn():
    def turn(*times_us, correct=True):
        return [timing.Turn([1e-6] * 3, 3e-6), timing.Turn([time / 1e6 for time in times_us], 6e-6, correct)]

    figures = speed.summarise([turn(9, 10, 500), turn(20, 20, 20, correct=False), turn(90, 90, 90)])
    assert figures.turn_medians_us == pytest.approx([10, 20, 90])
    assert (figures.median_us, figures.cpu_us, figures.calls) == pytest.approx((20, 3, 9))
    assert 90 < figures.p99_us <= 500
    assert not figures.correct


@pytest.mark.parametrize(
    "left_out, is_busy, expected",
    [
        (None, False, {"best-mpi": "8.00 (intel-mpi)", "best-mpi / shm": "0.80 (MISSED 1)", "gloo / shm": "20.00"}),
        (None, False, {"mpi-shm / shm": "1.20", "mpi-tcp / tcp": "1.50 (1.2)", "best-mpi / tcp": None}),
        ("mpich", False, {"best-mpi": None, "best-mpi / shm": None, "intel-mpi / shm": "0.80"}),
        (None, True, {"gloo / shm": "5.00 (MISSED 10)"}),
    ],
)
def test_the_table_sets_each_path_against_its_peers_and_targets(capsys, monkeypatch, left_out, is_busy, expected):
    monkeypatch.setattr(mpi, "can_run", lambda *_: True)
    times_us = {"tcp": 50, "gloo": 200, "mpi-shm": 12, "mpi-tcp": 75, "intel-mpi": 8, "mpich": 30}
    samples_us = {"shm": [10, 10, 100]} | {name: [time_us] for name, time_us in times_us.items() if name != left_out}
    figures = {name: speed.summarise([[timing.Turn(np.array(each) / 1e6)]]) for name, each in samples_us.items()}
    cell = Cell("all_reduce", "float32", 2, 8, is_busy)
    report.print_tables([speed.Result(cell, figures, speed.ratios(cell, figures))])
    rows = rows_of(capsys.readouterr().out)
    assert {label: rows.get(label, [None])[0] for label in expected} == expected
