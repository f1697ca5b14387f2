"""Shrinking and growing torch's process groups. The ranks' program is ranks/recovery.py."""

import re
from pathlib import Path

import pytest

from harness import TOKEN
from torch_backend.test_torch import CHECKOUT, output_of, python  # noqa: F401

pytestmark = pytest.mark.timeout(400)


@pytest.fixture
def job(python, cluster):  # noqa: F811
    def run(*args):
        host, port = cluster.free_address().split(":")
        program = Path(__file__).parent / "ranks" / "recovery.py"
        process = python(program, *args, MASTER_ADDR=host, MASTER_PORT=port, HCOMM_TOKEN=TOKEN)
        output = output_of(process)
        assert not re.search("Traceback|Fatal", process.stderr), process.stderr
        return output

    return run


def test_the_examples_replicas_stay_identical_and_learn(python):  # noqa: F811
    output = output_of(python(CHECKOUT / "examples" / "elastic_ddp.py"))
    assert output.count("lost ranks [0]") == 2
    sizes, losses = zip(*re.findall(r"on (\d) ranks: loss (\d+\.\d{4})", output), strict=True)
    assert "".join(sizes) == "3332233333" and float(losses[-1]) < float(losses[0]) / 4
    ranks, digests = zip(*re.findall(r"rank (\d) ends with weights (\w{16})", output), strict=True)
    assert sorted(ranks) == ["0", "1", "2"] and len(set(digests)) == 1


def test_groups_work_after_each_kind_of_loss_and_gain(job, cluster):
    daemons = [cluster.daemon().address("unix") for _ in range(2)]
    assert "exit codes [-9, 0, 0, -9, -9, 0, 0]" in job("members", *daemons)


def test_the_manuals_sample_outlives_rank_0(job, tmp_path):
    page = (CHECKOUT / "docs" / "howto" / "torch-recovery.md").read_text()
    (source,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (script := tmp_path / "job.py").write_text(source)
    output = job("sample", script)
    first, second = re.findall(r"of 2 has bias ([-+.e\d]+)", output)
    assert first == second and "exit codes [-9, 0, 0]" in output
