"""Arrays of torch, pandas, Arrow and JAX. The ranks run in the environment that has torch."""

import subprocess
from pathlib import Path

import pytest

RANKS = Path(__file__).with_name("foreign_ranks.py")

pytestmark = pytest.mark.timeout(400)


def check(cluster, peers_python, *libraries):
    become = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"
    command = peers_python, "-m", "hcomm", "run", "-n", 2, RANKS, *libraries
    job = cluster.python("-c", become, *command, env={"OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"})
    assert job.wait(300) == 0, job.stderr[-6000:]
    assert job.stdout.count("is well") == 2 * len(libraries)


def test_arrays_of_torch_pandas_and_arrow_arrive_as_they_show_or_are_refused(cluster, peers_python):
    check(cluster, peers_python, "torch", "pandas", "pyarrow")


def test_arrays_of_jax_arrive_as_they_show_and_are_never_written(cluster, peers_python):
    find = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('jax'))"
    if subprocess.run([peers_python, "-c", find], timeout=60).returncode:
        pytest.skip(f"needs JAX: {peers_python} -m pip install jax")
    check(cluster, peers_python, "jax")
