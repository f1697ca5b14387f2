"""Every Python sample in the README and the manual runs, and every link leads somewhere.

A sample is a whole program. Most run on three shared workers, in the order of their page and in one directory, so a
sample may read what the one before it wrote. Those that need more have a test of their own, which `arrangement` names.
"""

import contextlib
import os
import re
import signal
from pathlib import Path
from unittest import mock

import pytest

from harness import TOKEN, Setup, wait_until
from harness.cluster import Job

CHECKOUT = Path(__file__).parents[2]
DOCS = CHECKOUT / "docs"
PAGES = [CHECKOUT / "README.md", *sorted(DOCS.rglob("*.md"))]
SIZE = 3

# Text that shows that a sample cannot run in a shared worker, and what it needs instead.
ARRANGEMENTS = {
    "hcomm.torch.shrink()": "torch recovery",  # In tests/torch_backend/test_recovery.py.
    "import torch": "torch",
    "import multiprocessing": "no launcher",
    "hcomm.attach(": "restart",
    "carry on when one of them is killed": "killed rank",
}


def arrangement(source):
    return next((name for text, name in ARRANGEMENTS.items() if text in source), "workers")


def samples(name, pages=PAGES):
    pages = [page for page in pages if page.name != "frameworks.md"]  # See tests/torch_backend/recipes.py.
    sources = (source for page in pages for source in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    return [source for source in sources if arrangement(source) == name]


def name_of(page):
    return str(page.relative_to(CHECKOUT))


def links_of(page):
    return {(page.parent / target).resolve() for target in re.findall(r"\]\((?!\w+:|#)([^)#]+)", page.read_text())}


def run_as_main(source, variables, directory):
    with mock.patch.dict(os.environ, variables), contextlib.chdir(directory):
        exec(compile(source, "<sample>", "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", [page for page in PAGES if samples("workers", [page])], ids=name_of)
def test_the_samples_of_a_page_run(cluster, tmp_path, page):
    workers = [cluster.worker() for _ in range(SIZE)]
    for source in samples("workers", [page]):
        job = {"HCOMM_SIZE": str(SIZE), "HCOMM_ROOT": cluster.free_address(), "HCOMM_TOKEN": TOKEN}
        timeouts = {"HCOMM_TIMEOUT": "20", "HCOMM_CONNECT_TIMEOUT": "20"}
        for rank, worker in enumerate(workers):
            worker.start(run_as_main, source, job | timeouts | {"HCOMM_RANK": str(rank)}, tmp_path)
        Job(workers).results()


def test_the_sample_without_a_launcher_adds_up_its_ranks(cluster, tmp_path):
    (source,) = samples("no launcher")
    (script := tmp_path / "job.py").write_text(source)
    process = cluster.python(script)
    assert (process.wait(), process.stderr) == (0, "")
    assert sorted(re.findall(r"rank (\d) has (\d+)", process.stdout)) == [("0", "1"), ("1", "1")]


def test_the_torch_sample_runs(cluster, peers_python, tmp_path):
    (source,) = samples("torch")
    (script := tmp_path / "job.py").write_text(source)
    flags = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    other_python = ["sh", "-c", 'shift; exec "$0" "$@"', peers_python]
    process = cluster.python("-m", "torch.distributed.run", *flags, script, prefix=other_python)
    assert process.wait(110) == 0, process.stderr
    assert process.stdout.count("tensor([2., 2., 2.])") == 2


def test_the_restarted_client_goes_on_where_it_was_killed(cluster):
    (source,) = samples("restart")
    variables = {"HCOMM_DAEMON": cluster.daemon().address("unix")}
    first = cluster.python("-c", source, env=variables)
    assert first.wait() == -signal.SIGKILL, first.stderr
    second = cluster.python("-c", source, env=variables)
    assert (second.wait(), second.stderr) == (0, "")
    assert re.findall(r"step (\d)", first.stdout + second.stdout) == list("012345")


def test_the_tutorials_job_survives_a_killed_rank(cluster):
    (source,) = samples("killed rank")
    *survivors, victim = ranks = cluster.scripts(source, Setup(SIZE))
    wait_until(lambda: all("3 ranks took part" in rank.stdout for rank in ranks))
    victim.signal(signal.SIGKILL)
    wait_until(lambda: all("2 ranks took part" in rank.stdout for rank in survivors))
    for rank, survivor in enumerate(survivors):
        assert f"lost ranks [2]; now rank {rank} of 2" in survivor.stdout


@pytest.mark.parametrize(
    ("example", "page"), [("first_all_reduce.py", "first-all-reduce.md"), ("survivor.py", "surviving-a-failure.md")]
)
def test_the_tutorial_shows_the_examples_as_they_are(example, page):
    assert (CHECKOUT / "examples" / example).read_text() in (DOCS / "tutorial" / page).read_text()


def test_no_sample_escapes_under_another_name_for_python():
    assert [
        name_of(page) for page in PAGES if re.search(r"``` ?py(?!thon\n)|^ +```python", page.read_text(), re.M)
    ] == []


def test_every_link_leads_somewhere():
    assert [(name_of(page), link) for page in PAGES for link in links_of(page) if not link.exists()] == []


def test_every_page_is_in_the_index_and_in_the_navigation():
    pages = {page.resolve() for page in PAGES[1:]}
    assert pages - links_of(DOCS / "index.md") - links_of(CHECKOUT / "README.md") == set()
    listed = re.findall(r"- (\S+\.md)$", (CHECKOUT / "mkdocs.yml").read_text(), re.MULTILINE)
    assert {(DOCS / name).resolve() for name in listed} == pages


def test_every_source_file_that_the_manual_names_exists():
    pattern = r"`((?:client|proto|hcomm_service|tests|examples|deploy|benchmarks)/[\w./-]*)`"
    paths = {path for page in PAGES for path in re.findall(pattern, page.read_text())}
    assert sorted(path for path in paths if not (CHECKOUT / path).exists()) == []
