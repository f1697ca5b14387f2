"""The ring in shared memory, by the checks in native/check_ring.c."""

import pytest

from unit.emulation import C_FLAGS, INCLUDES, NATIVE, _run, run_on_aarch64


def run_natively(source_name, folder):
    _run(["cc", *C_FLAGS, *INCLUDES, "-pthread", NATIVE / source_name, "-o", "program"], folder)
    return _run([folder / "program"], folder).stdout


@pytest.mark.parametrize("run", [run_natively, run_on_aarch64])
def test_the_ring_loses_no_cell_and_no_wake_up(run, tmp_path):
    assert run("check_ring.c", tmp_path).split() == ["counts", "futex", "poll", "endings"]
