"""The `cluster` fixture, through which tests get worker processes and daemons. See harness/__init__.py."""

import gc
import os
import shutil
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

# A shell starts background jobs with SIGINT ignored, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Hundreds of processes are started, and each would compile all of hcomm and its test module again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# NumPy's BLAS threads would spin for a tenth of a second in each new process before they first sleep.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

_FAILED = pytest.StashKey[bool]()


# These groups take long for their number of tests. Started late, one would run on alone after all the others.
_STARTED_FIRST = (
    "integration",
    "test_packaging",
    "test_torch",
    "test_frameworks",
    "test_schedules",
    "test_collectives",
    "test_lifetime",
    "test_benchmarks",
    "test_manual",
    "test_avx512",
    "test_aarch64",
)


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would order the groups by their number of tests alone.


def _group_of(item):
    return "integration" if item.path.parent.name == "integration" else item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A file's tests share fixtures, and so do all the container tests, so each such group stays in one process."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))
    if hasattr(config, "workerinput"):
        order = [*_STARTED_FIRST, *(group for group, _ in Counter(map(_group_of, items)).most_common())]
        items.sort(key=lambda item: order.index(_group_of(item)))


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk through every test and every module.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "call" and report.failed and (cluster := item.funcargs.get("cluster")):
        item.stash[_FAILED] = True
        report.sections.append(("Output of ranks and daemons", cluster.output() or "None."))
    return report


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    from harness.cluster import Pool  # Tests of pure modules do without hcomm and gRPC.

    pool = Pool(tmp_path_factory.mktemp("pool"))
    yield pool
    pool.close()


@pytest.fixture
def cluster(pool, request):
    cluster = pool.cluster()
    yield cluster
    cluster.close(passed=_FAILED not in request.node.stash)


def _require(is_there, what):
    if not is_there:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"this test needs {what}")


@pytest.fixture(scope="session")
def peers_python():
    """The Python that has torch, with Open MPI's programs beside it."""
    python = Path(__file__).parents[1] / (os.environ.get("PEERS") or ".peers") / "bin" / "python"
    _require(python.exists(), f"torch and Open MPI, at {python}: run `make .peers/.hcomm`, or set PEERS")
    return python


@pytest.fixture
def network(tmp_path):
    from harness.network import Network

    _require(all(map(shutil.which, ("ip", "nft", "unshare"))), "iproute2, nftables and util-linux")
    _require(subprocess.run(["unshare", "--net", "true"]).returncode == 0, "root, to make network namespaces")
    network = Network(tmp_path)
    yield network
    network.close()
