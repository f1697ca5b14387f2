"""The README's code runs, and the manual's links lead somewhere."""

import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
PROGRAMS = re.findall(r"```python\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("source", PROGRAMS, ids=range(len(PROGRAMS)))
def test_program_adds_up_four_ranks(cluster, tmp_path, source):
    script = tmp_path / "job.py"
    script.write_text(source)
    launcher = ["-m", "hcomm", "run", "-n", "4"] if "hcomm.init()" in source else []
    process = cluster.python(*launcher, script)
    assert (process.wait(), process.stderr) == (0, "")
    assert sorted(re.findall(r"rank (\d) has (\d+)", process.stdout)) == [(str(rank), "6") for rank in range(4)]


def test_every_page_is_linked_and_every_link_leads_somewhere():
    pages = [CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md")]
    targets = {
        (page.parent / target).resolve()
        for page in pages
        for target in re.findall(r"\]\((?!\w+:|#)([^)#]+)", page.read_text())
    }
    assert [target for target in targets if not target.exists()] == []
    assert {page.resolve() for page in pages[1:]} <= targets
