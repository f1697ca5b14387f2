"""The benchmarks run, check results and do their arithmetic right. Nothing here asserts a speed."""

import json
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

from benchmarks import libraries, report, speed, timing
from benchmarks.contenders import DTYPES, OPERATIONS, PATHS, Cell
from hcomm.cli.workload import Workload


def output_of(*args):
    command = [sys.executable, "-m", "benchmarks", *args]
    result = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True, timeout=100)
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


def test_speed_measures_every_operation():
    cells = ["--op", "all", "--ranks", "2", "--size", "4K", "--turns", "2", "--turn-seconds", "0.001"]
    results = benchmark("speed", "--path", "tcp,daemons-empty", "--peer", "none", *cells)["results"]
    assert [result["cell"]["op"] for result in results] == list(OPERATIONS)
    for result in results:
        assert list(result["figures"]) == ["tcp", "daemons-empty"]
        for figures in result["figures"].values():
            assert figures["correct"]
            assert len(figures["turn_medians_us"]) == 2
            assert 0 < figures["median_us"] <= figures["p99_us"]
            assert figures["cpu_us"] > 0


def test_the_bare_loops_run():
    source = "from benchmarks.floors import *; print(swap_and_add_us(), add_and_copy_us(2**20), socket_lap_us(3, 8))"
    output = subprocess.check_output([sys.executable, "-c", source], cwd=Path(__file__).parent.parent, timeout=100)
    assert [float(time_us) > 0 for time_us in output.split()] == [True] * 3


def test_join():
    [row] = benchmark("join", "--path", "shm", "--ranks", "2", "--turns", "1")
    assert 0 < row["join_s"][0] < row["first_barrier_s"][0]


def test_memory():
    [row] = benchmark("memory", "--path", "daemons", "--size", "8M")
    assert row["correct"]
    assert row["added_bytes"] > 0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [2, 3, 4, 7])
@pytest.mark.parametrize("dropped_call", [None, 150])
def test_repeated_sums_stay_exact_and_a_dropped_call_is_seen(monkeypatch, dtype, size, dropped_call):
    class SimulatedRanks:
        """Rank 0 of an all-reduce whose other ranks are arrays in this process."""

        def __init__(self, work):
            self.works = [work] + [Workload(work.op, work.nbytes, work.dtype, r, size) for r in range(1, size)]
            self.calls = 0
            work.fill = self.fill

        def fill(self, seed):
            for work in self.works:
                Workload.fill(work, seed)

        def __call__(self):
            self.calls += 1
            if self.calls != dropped_call:
                total = sum((work.input for work in self.works[1:]), self.works[0].input)
                assert np.isfinite(total).all()
                for work in self.works:
                    work.input[:] = total

    library = types.SimpleNamespace(rank=0, size=size, empty=np.empty, barrier=lambda: None, bind=SimulatedRanks)
    monkeypatch.setattr(libraries, "joined", lambda _: library)
    monkeypatch.delenv("HCOMM_DAEMON", raising=False)
    turn = timing.take_turn(PATHS["shm"], Cell("all_reduce", dtype, size, 256), warmup_calls=5, calls=300, seed=0)
    assert len(turn.times_s) == 300
    assert turn.correct == (dropped_call is None)


def test_figures_take_the_slowest_rank_and_the_middle_turn():
    def turn(*times_us, correct=True):
        return [timing.Turn([1e-6] * 3, 3e-6), timing.Turn([time / 1e6 for time in times_us], 6e-6, correct)]

    figures = speed.summarise([turn(9, 10, 500), turn(20, 20, 20, correct=False), turn(90, 90, 90)])
    assert figures.turn_medians_us == pytest.approx([10, 20, 90])
    assert (figures.median_us, figures.cpu_us, figures.calls) == pytest.approx((20, 3, 9))
    assert 90 < figures.p99_us <= 500
    assert not figures.correct


def test_the_table_sets_each_path_against_its_peers_and_targets(capsys):
    times_us = {"shm": 10, "tcp": 50, "gloo": 200, "mpi-shm": 1, "mpi-tcp": 25}
    figures = {name: speed.summarise([[timing.Turn([time / 1e6])]]) for name, time in times_us.items()}
    cell = Cell("all_reduce", "float32", 2, 8)
    report.print_tables([speed.Result(cell, figures, speed.ratios(cell, figures))])
    rows = [[text.strip() for text in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()]
    assert [row for row in rows if row and " / " in row[0]] == [
        ["gloo / shm", "20.00 (15)"],
        ["gloo / tcp", "4.00 (MISSED 6)"],
        ["mpi-shm / shm", "0.10 (MISSED 0.2)"],
        ["mpi-tcp / tcp", "0.50 (0.4)"],
    ]
