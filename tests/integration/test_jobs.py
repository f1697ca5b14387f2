"""Jobs across containers: links, faults, and the order of starting."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from .engine import docker, inspect
from .stack import CLIENTS, DAEMONS, RANKS, Stack

pytestmark = pytest.mark.timeout(1200)  # The first test may have to make the base image.

ROOT_DELAY_S = 20
OUTAGE_S = 5


@pytest.fixture(scope="module")
def stack(image):
    """Tests share it, so each mends what it breaks."""
    with Stack(image) as stack:
        yield stack.create().start(*DAEMONS, *CLIENTS)


@pytest.fixture
def own_stack(image, request):
    with Stack(image, **request.param) as stack:
        yield stack.create().start(*DAEMONS, *CLIENTS)


@pytest.fixture(scope="module")
def late_root(image):
    with Stack(image) as stack, ThreadPoolExecutor(1) as thread:
        yield thread.submit(start_root_last, stack)


@pytest.fixture(scope="module", autouse=True)
def overlap_the_wait_for_the_root(request):
    if any("late_root" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("late_root")


def start_root_last(stack):
    stack.create()
    early = []
    for rank in (3, 1, 2):
        early += stack.start(DAEMONS[rank], CLIENTS[rank]).start_job("all_reduce", [rank])
    for client in early:
        client.hear("joining")
    time.sleep(ROOT_DELAY_S)
    assert [(client.process.poll(), client.output) for client in early] == [(None, "joining\n")] * 3
    return results(stack.start("daemon0", "client0").start_job("all_reduce", [0]) + early)


def results(clients):
    return [json.loads(client.finish().rpartition("result ")[2]) for client in clients]


def assert_linked_by(kind, clients):
    expected = [{"links": {str(peer): kind for peer in RANKS if peer != rank}} for rank in RANKS]
    assert results(clients) == expected


def assert_one_communicator(outcomes):
    assert outcomes == [{"name": outcomes[0]["name"]}] * len(RANKS)


def start_reducing(stack):
    clients = stack.start_job("all_reduce_until_error", HCOMM_LIVENESS_TIMEOUT=4)
    for client in clients:
        client.hear("reducing")
    return clients


def assert_survivors_name(victim, clients):
    for outcome in results(clients[:victim] + clients[victim + 1 :]):
        assert (outcome["error"], outcome["ranks"]) == ("PeerLostError", [victim]), outcome
        assert f"rank {victim}" in outcome["message"]


@pytest.mark.parametrize(("link", "kind"), [("auto", "tcp"), ("grpc", "grpc")])
def test_every_collective(stack, link, kind):
    assert_linked_by(kind, stack.start_job("every_collective", HCOMM_LINK=link))


def test_a_job_outlasts_a_container_that_is_off_its_network_for_a_while(stack):
    """The others know daemon0 by its name, which Docker's DNS forgets meanwhile. Its client needs no network."""
    address = stack.address("daemon0")
    # On a busy machine, Docker's two commands add seconds to the outage.
    clients = stack.start_job("all_reduce_until_told", HCOMM_LIVENESS_TIMEOUT=15)
    for client in clients:
        client.hear("reducing")
    stack.disconnect("daemon0")
    try:
        time.sleep(OUTAGE_S)
    finally:
        stack.connect("daemon0")
        (stack.folder / "mounted/stop").touch()
    assert stack.address("daemon0") == address
    outcomes = results(clients)
    assert [set(outcome["links"].values()) for outcome in outcomes] == [{"tcp"}] * len(RANKS)
    assert outcomes[0]["retries"].get("tcp"), outcomes


@pytest.mark.parametrize(("fault", "victim"), [("kill", 0), ("pause", 1), ("disconnect", 2)])
def test_survivors_name_the_rank_whose_daemon_is_lost(stack, fault, victim):
    daemon = DAEMONS[victim]
    container = stack.container(daemon)
    cause, mend = {
        "kill": (["kill"], lambda: stack.start(daemon)),
        "pause": (["pause"], lambda: docker("unpause", container)),
        "disconnect": (["network", "disconnect", stack.network], lambda: stack.connect(daemon)),
    }[fault]
    clients = start_reducing(stack)
    docker(*cause, container)
    try:
        assert_survivors_name(victim, clients)
        assert results([clients[victim]])[0]["error"] == "DaemonLostError"
    finally:
        mend()
    assert_one_communicator(results(stack.start_job("all_reduce")))


@pytest.mark.parametrize("victim", [1, 3], ids=["sidecar", "tcp"])
def test_a_client_restarts_against_its_living_daemon(stack, victim):
    daemon_pids = [stack.state(daemon)["Pid"] for daemon in DAEMONS]
    clients = start_reducing(stack)
    docker("restart", "-t", "0", stack.container(CLIENTS[victim]))
    assert_survivors_name(victim, clients)
    assert_one_communicator(results(stack.start_job("all_reduce")))
    assert [stack.state(daemon)["Pid"] for daemon in DAEMONS] == daemon_pids


@pytest.mark.parametrize("own_stack", [{"one_socket_volume": True}], ids=["volume"], indirect=True)
def test_a_shared_volume_is_enough_for_shared_memory(own_stack):
    for service in DAEMONS + CLIENTS:
        settings = inspect(own_stack.container(service))["HostConfig"]
        assert (settings["ShmSize"], settings["IpcMode"], settings["PidMode"]) == (64 << 20, "private", "")
    assert_linked_by("shm", own_stack.start_job("beyond_dev_shm"))


@pytest.mark.parametrize("own_stack", [{"tls": True}], ids=["tls"], indirect=True)
def test_tls_carries_every_collective_and_refuses_a_client_without_it(own_stack):
    [in_clear] = own_stack.start_job("all_reduce", [2], HCOMM_TLS="")
    assert "ConnectError: no daemon answers at daemon2:7700" in in_clear.finish(exit_code=1)
    assert_linked_by("tcp", own_stack.start_job("every_collective"))


def test_daemons_start_in_any_order_with_the_root_late(late_root):
    assert_one_communicator(late_root.result())
