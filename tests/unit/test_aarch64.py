"""The C code that differs on aarch64, cross-built and run under qemu-user."""

import pytest

from unit.emulation import run_on_aarch64
from unit.kernel_cases import wrong_answers


@pytest.mark.timeout(300)
def test_the_kernels_give_numpys_bits(tmp_path):
    assert wrong_answers(run_on_aarch64, tmp_path) == {"neon": [], "portable": []}
