"""Config and its variables, what a communicator reports of them, and the error types."""

import dataclasses
import pickle

import numpy as np
import pytest

import hcomm
from harness import Setup

ERRORS = [
    hcomm.InvalidArgumentError,
    hcomm.NotSupportedError,
    hcomm.NotFoundError,
    hcomm.ClosedError,
    hcomm.ConnectError,
    hcomm.AuthError,
    hcomm.MismatchError,
    hcomm.PeerLostError,
    hcomm.DaemonLostError,
    hcomm.SuspendedError,
    hcomm.CommTimeoutError,
]


@pytest.mark.parametrize("error_type", ERRORS)
def test_an_error_keeps_its_type_and_ranks_through_pickle(error_type):
    error = pickle.loads(pickle.dumps(error_type("it broke", [3, 1])))
    assert (type(error), str(error), error.ranks) == (error_type, "it broke", (1, 3))
    assert isinstance(error, hcomm.HcommError)
    assert error.code > 0


def test_errors_are_also_the_built_in_ones():
    assert issubclass(hcomm.InvalidArgumentError, ValueError)
    assert issubclass(hcomm.CommTimeoutError, TimeoutError)


def test_a_config_is_frozen_takes_keywords_and_hides_its_token():
    config = hcomm.Config(link="tcp", token="open sesame")
    assert (config.link, config.timeout) == ("tcp", None)
    assert "sesame" not in repr(config)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.link = "shm"
    with pytest.raises(TypeError):
        hcomm.Config("name")


def observe(variables, config):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        comms = hcomm.comm_init_all(2, config)
    for work in [comm.stream().all_reduce(np.ones(2)) for comm in comms]:
        work.wait()
    seen = comms[0].describe()["links"][1], comms[0].explain("all_reduce", 8, "float32").algorithm, comms[0].name
    for comm in comms:
        comm.destroy()
    return seen


def test_code_beats_a_variable_which_beats_the_default(cluster):
    variables = {"HCOMM_LINK": " TCP ", "HCOMM_ALGORITHM": "ring", "HCOMM_NAME": "not read", "HCOMM_TIMEOUT": ""}
    assert cluster.call(observe, {}, None)[:2] == ("shm", "one_shot")
    link, algorithm, name = cluster.call(observe, variables, None)
    assert (link, algorithm) == ("tcp", "ring")
    assert name != "not read"
    assert cluster.call(observe, variables, hcomm.Config(link="grpc", name="mine")) == ("grpc", "ring", "mine")


def test_an_empty_daemon_field_embeds_whatever_the_variable_says(cluster):
    variables = {"HCOMM_DAEMON": cluster.free_address()}
    assert cluster.call(observe, variables, hcomm.Config(daemon=""))[0] == "shm"


def wait_in_vain(comm):
    try:
        comm.recv(np.zeros(1), 0)
    except hcomm.CommTimeoutError as error:
        return str(error)


@pytest.mark.parametrize("hosting", ["embedded", "unix", "remote"])
def test_the_configs_timeout_applies_to_a_call_that_has_none(cluster, hosting):
    (message,) = cluster.run(wait_in_vain, Setup(1, hosting=hosting), config={"timeout": 0.125})
    assert "0.125" in message


def look_inside(comm):
    comm.barrier()
    comm.stream("side").all_gather_v(np.ones(3)).wait()
    comm.stream("side").all_reduce(1).wait()
    return comm.describe(), comm.explain("all_reduce", 8, "float64"), comm.explain("all_reduce", 1 << 30)


@pytest.mark.parametrize("hosting", ["embedded", "unix", "remote"])
def test_describe_and_explain_report_the_settings_and_the_calls(cluster, hosting):
    config = {"name": "inside", "buffer_size": 1 << 20}
    description, small, large = cluster.run(look_inside, Setup(2, "tcp", hosting), config=config)[1]
    assert description.items() >= {**config, "rank": 1, "size": 2, "links": {0: "tcp"}, "error": None}.items()
    assert description["local_ranks"] == [0, 1]
    assert description["streams"] == {"default": {"started": 1, "finished": 1}, "side": {"started": 2, "finished": 2}}
    assert (small.algorithm, small.rounds, small.sent_bytes) == ("one_shot", 1, 8)
    assert (large.algorithm, large.sent_bytes) == ("two_shot", 1 << 30)
    assert large.rounds >= 1024
    assert [(each.scratch_bytes, each.helper_streams) for each in (small, large)] == [(64, 0), (0, 3)]
