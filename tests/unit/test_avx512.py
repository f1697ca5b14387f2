"""The AVX-512 kernels, run in an emulator so that a machine without AVX-512 tests them too."""

import pytest

from unit.emulation import run_with_avx512
from unit.kernel_cases import wrong_answers


@pytest.mark.timeout(300)
def test_the_kernels_give_numpys_bits(tmp_path):
    wrong = wrong_answers(run_with_avx512, tmp_path)
    assert wrong["portable"] == []
    # Bochs 2.7 does not round ties to even when it converts to float16. Where that spoils an answer, AVX-512 must
    # give the same bits as AVX2, which test_kernels.py checks on the real CPU.
    assert wrong["avx512"] == wrong["avx2"]
    assert {answer.split(",")[0] for answer in wrong["avx512"]} <= {f"{op} of float16" for op in ("sum", "prod", "avg")}
