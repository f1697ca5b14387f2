"""A `Config` can be pickled, and one that an earlier release pickled still loads."""

import pickle

import hcomm

# Protocol 0 of Config(name="job", timeout=5.0), without the fields that are None.
EARLIER_PICKLE = (
    b"ccopy_reg\n_reconstructor\n(chcomm_proto.config\nConfig\nc__builtin__\nobject\nNtR"
    b"(dVname\nVjob\nsVtimeout\nF5.0\nsb."
)


def test_a_config_pickled_under_its_earlier_module_name_loads():
    assert pickle.loads(EARLIER_PICKLE) == hcomm.Config(name="job", timeout=5.0)


def test_a_config_survives_pickling():
    config = hcomm.Config(name="job", link="tcp", strict=True)
    assert pickle.loads(pickle.dumps(config)) == config
