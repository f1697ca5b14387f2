"""The job of docs/tutorial/surviving-a-failure.md, in containers."""

import pytest

from .engine import CHECKOUT
from .stack import CLIENTS, Project, wait_until

pytestmark = pytest.mark.timeout(1200)  # The first test may have to make the base image.


@pytest.fixture
def project(image):
    with Project(image) as project:
        yield project


def wait_for_line(project, client, text):
    wait_until(lambda: text in project.logs(client), f"{client} to print {text!r}")


def test_the_job_survives_a_killed_rank(project):
    project.compose("-f", CHECKOUT / "examples/survivor.compose.yml", "up", "--detach", "--no-build")
    for client in CLIENTS:
        wait_for_line(project, client, "4 ranks took part")

    project.compose("kill", "client2")

    for new_rank, client in enumerate(["client0", "client1", "client3"]):
        wait_for_line(project, client, "3 ranks took part")
        assert f"lost ranks [2]; now rank {new_rank} of 3" in project.logs(client)
        assert project.state(client)["Running"]
