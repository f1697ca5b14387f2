"""`hcomm bench`, and the workload that it checks results with."""

import importlib.metadata
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from hcomm.cli import main
from hcomm.cli.workload import DTYPES, OPERATIONS, PATTERN_LENGTH, REDUCTIONS, Workload
from hcomm_proto.dtypes import find_dtype

HCOMM = [sys.executable, "-m", "hcomm"]
QUICK = ["-n", "2", "-w", "1"]


def hcomm(*args, **env):
    return subprocess.run([*HCOMM, *args], capture_output=True, text=True, timeout=90, env={**os.environ, **env})


def in_each_rank(tmp_path, size, source):
    """Run `source` in a job, with `bench(*args)` acting as one rank. One job serves many runs, which saves time."""
    script = tmp_path / "ranks.py"
    prelude = "import hcomm, hcomm.cli\ndef bench(*args): hcomm.cli.main(['bench', *args], standalone_mode=False)\n"
    script.write_text(prelude + source)
    return hcomm("run", "-n", str(size), script)


def test_the_table_has_a_checked_row_for_each_size():
    result = hcomm(
        "bench", "-p", "3", "-b", "8", "-e", "2K", "-f", "16", "--algorithm", "ring", "--link", "tcp", *QUICK
    )
    assert (result.returncode, result.stderr) == (0, "")
    settings, _, *lines = result.stdout.splitlines()
    assert settings.startswith("operation all_reduce, ranks 3, dtype float32, reduction sum")
    rows = [line.split() for line in lines]
    assert [(row[0], *row[4:]) for row in rows] == [(size, "ring", "success") for size in ("8", "128", "2048")]


def test_json_with_daemons_and_shared_arrays():
    sizes = ["-b", "1M", "-e", "2M", "-i", "512K"]
    result = hcomm("bench", "all_gather", "-p", "2", *sizes, "-d", "bfp16", "--daemons", "--shared", "--json", *QUICK)
    assert (result.returncode, result.stderr) == (0, "")
    document = json.loads(result.stdout)
    assert (document["operation"], document["dtype"], document["arrays"]) == ("all_gather", "bfloat16", "shared")
    assert [row["size_bytes"] for row in document["results"]] == [1 << 20, 3 << 19, 2 << 20]
    for row in document["results"]:
        assert row["check"] == "success"
        assert row["algorithm_gb_per_s"] == pytest.approx(row["size_bytes"] / row["time_us"] / 1e3)
        assert row["bus_gb_per_s"] == pytest.approx(row["algorithm_gb_per_s"] / 2)


def test_every_operation_as_one_rank_of_a_job(tmp_path):
    source = f"for op in {OPERATIONS}: bench(op, '-b', '100K', '-r', '2', '-o', 'max', '-d', 'int16', *{QUICK})"
    result = in_each_rank(tmp_path, 3, source)
    assert (result.returncode, result.stderr) == (0, "")
    assert [line.split()[-1] for line in result.stdout.splitlines()[2::3]] == ["success"] * len(OPERATIONS)


def test_one_wrong_element_on_another_rank_fails_the_run(tmp_path):
    source = """
real = hcomm.Communicator.all_reduce
def damaged(comm, x, **keywords):
    real(comm, x, **keywords)[-1] += comm.rank
hcomm.Communicator.all_reduce = damaged
bench('-b', '1K', '-c', '0')
hcomm.cli.main(['bench', '-b', '1K'])
"""
    result = in_each_rank(tmp_path, 2, source)
    assert result.returncode == 1
    assert [line.split()[-1] for line in result.stdout.splitlines()[2::3]] == ["skipped", "failed"]
    assert "all_reduce gave a wrong result at 1024 bytes" in result.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["-b", "8Q"], "8Q"),
        (["-b", "2K", "-e", "1K"], "--maxbytes 1024 is less than --minbytes 2048"),
        (["-i", "8", "-f", "2"], "not both"),
        (["-b", "8", "-e", "1G", "-i", "1"], "more than 10000 sizes"),
        (["-b", "100000G"], "exceed this machine's"),
        (["broadcast", "-p", "2", "-r", "2"], "--root 2 is not a rank"),
        (["all_sum"], "all_sum"),
    ],
)
def test_bad_arguments_are_refused_before_any_rank_starts(args, message):
    result = CliRunner().invoke(main, ["bench", *args])
    assert result.exit_code == 2
    assert message in result.stderr


def test_an_hcomm_error_is_one_line():
    result = hcomm("bench", HCOMM_RANK="5", HCOMM_SIZE="2", HCOMM_ROOT="127.0.0.1:1")
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.startswith("Error: InvalidArgumentError: ")


def test_version():
    assert CliRunner().invoke(main, ["--version"]).stdout == f"hcomm {importlib.metadata.version('hcomm')}\n"


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("size", [1, 3, 33])
def test_reductions_are_exact_in_another_order(reduction, size):
    for dtype in map(find_dtype, set(DTYPES.values())):
        works = [Workload("all_reduce", 800, dtype, rank, size, reduction=reduction) for rank in range(size)]
        for work in works:
            work.fill(seed=3)
        assert not works[0].is_correct()
        works[0].output[:] = REDUCTIONS[reduction].reduce([work.input for work in reversed(works)], dtype=dtype)
        assert works[0].is_correct()


def test_the_check_sees_one_bit_a_moved_chunk_and_stale_values():
    work = Workload("all_reduce", 4 * (40 * PATTERN_LENGTH + 5), find_dtype("float32"), rank=0, size=1)
    work.fill(seed=0)
    stale = work.input.copy()
    work.fill(seed=1)
    damaged = [stale, np.roll(work.input, 8192)]
    for index in (0, 35 * PATTERN_LENGTH, -1):
        damaged.append(work.input.copy())
        damaged[-1].view(np.uint32)[index] ^= 1
    for values in damaged:
        work.output[:] = values
        assert not work.is_correct()
    work.output[:] = work.input
    assert work.is_correct()
