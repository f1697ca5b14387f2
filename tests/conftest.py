"""The `cluster` fixture, through which tests get worker processes and daemons. See harness/__init__.py."""

import pytest

pytest.register_assert_rewrite("harness")

_FAILED = pytest.StashKey[bool]()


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
