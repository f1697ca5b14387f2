"""The `cluster` fixture, through which tests get worker processes and daemons. See harness/__init__.py."""

import os
import shutil
import signal
import subprocess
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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share fixtures, and so do all the container tests, so each such group stays in one process."""
    for item in items:
        is_container_test = item.path.parent.name == "integration"
        item.add_marker(pytest.mark.xdist_group("integration" if is_container_test else item.path.stem))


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
