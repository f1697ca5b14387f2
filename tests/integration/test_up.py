"""The image, and docker-compose.yml as it is."""

import json
import signal

import pytest

from .engine import BUILD_DEADLINE_S, CHECKOUT, compose_tools, docker, inspect, succeeds
from .stack import CLIENTS, DAEMONS, RANKS, SIDECAR_RANKS, Project, wait_until

pytestmark = pytest.mark.timeout(1200)  # The first test may have to make the base image.


@pytest.fixture(params=compose_tools() or [None])
def project(image, request):
    unbuilt = image._replace(tag=f"{image.tag}-up")
    try:
        with Project(unbuilt, request.param) as project:
            yield project
    finally:
        succeeds("docker", "rmi", unbuilt.tag)


def assert_clients_succeeded(project, runs):
    for rank, client in enumerate(CLIENTS):
        assert docker("wait", project.container(client)) == "0"
        assert project.logs(client).splitlines() == [f"rank {rank} of 4: all 1,000,000 sums are correct"] * runs


def token_of(project):
    return docker("exec", project.container("daemon0"), "cat", "/run/hcomm-token/token")


def test_up_builds_the_image_and_runs_the_job_twice(project):
    first = project.compose_in_background("up")
    first.hear("sums are correct", len(RANKS), BUILD_DEADLINE_S)
    assert_clients_succeeded(project, runs=1)
    token = token_of(project)
    first.process.send_signal(signal.SIGINT)
    first.process.wait(60)
    assert [(state["Running"], state["ExitCode"]) for state in map(project.state, DAEMONS)] == [(False, 0)] * 4

    project.compose("up", "--detach")
    assert_clients_succeeded(project, runs=2)
    assert token_of(project) == token

    daemons = [inspect(project.container(daemon)) for daemon in DAEMONS]
    assert [daemon["State"]["Health"]["Status"] for daemon in daemons] == ["healthy"] * 4
    network = inspect(f"{project.name}_ranks")
    assert network["Internal"]
    assert len({network["Containers"][daemon["Id"]]["IPv4Address"] for daemon in daemons}) == 4
    for rank in SIDECAR_RANKS:
        assert inspect(project.container(CLIENTS[rank]))["HostConfig"]["NetworkMode"] == "none"

    assert len(token) == 64
    in_view = [first.output, json.dumps(daemons), *map(project.logs, ["token", *DAEMONS])]
    assert token not in "".join([*in_view, (CHECKOUT / "docker-compose.yml").read_text()])


def test_the_image_is_not_root_and_holds_no_secret_or_source(image):
    script = "id -u; ls -A /run/hcomm-token; test ! -e /src"
    assert docker("run", "--rm", "--network=none", image.tag, "sh", "-ec", script) == "10001"


@pytest.mark.parametrize(("command", "health"), [([], "healthy"), (["sleep", "infinity"], "unhealthy")])
def test_the_health_check_tells_whether_a_daemon_serves(image, command, health):
    retries = 1 if command else 60
    options = ["--network=none", "--health-interval=1s", f"--health-retries={retries}"]
    container = docker("run", "--detach", *options, image.tag, *command)
    try:
        wait_until(lambda: inspect(container)["State"]["Health"]["Status"] != "starting", "a health check")
        assert inspect(container)["State"]["Health"]["Status"] == health
    finally:
        docker("rm", "--force", container)
