import os

import pytest

from .engine import built_image, obstacle
from .stack import CLIENTS, DAEMONS, Project


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "call" and report.failed:
        for project in filter(lambda value: isinstance(value, Project), item.funcargs.values()):
            report.sections += [(f"Log of {service}", project.logs(service)) for service in DAEMONS + CLIENTS]
    return report


@pytest.fixture(scope="package")
def image():
    if reason := obstacle():
        if os.environ.get("CI") == "true":
            pytest.fail(f"CI must run the container tests, but {reason}")
        pytest.skip(reason)
    with built_image(quickly=True) as image:
        yield image
