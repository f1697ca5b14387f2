"""The scientific examples. Each compares its own result with a serial one."""

from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(("name", "lines"), [("jacobi", 1), ("sample_sort", 3), ("task_farm", 1)])
def test_an_example_matches_its_serial_result(cluster, name, lines):
    process = cluster.python("-m", "hcomm", "run", "-n", 3, EXAMPLES / f"{name}.py")
    assert process.wait(100) == 0, process.stderr
    assert process.stdout.count("matches the serial result") == lines
