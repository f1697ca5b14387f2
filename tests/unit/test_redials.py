"""When a control call whose connection was reset is made again."""

from types import SimpleNamespace

import pytest

from hcomm_proto.config.settings import Settings
from hcomm_service.net.dialing import Redials


@pytest.mark.parametrize(
    ("probe_failures", "is_repeated"),
    [
        ([], True),
        ([ConnectionResetError] * 2, True),
        ([ConnectionResetError] * 100, False),
        ([ConnectionResetError, ConnectionRefusedError], False),
    ],
)
async def test_a_probe_that_is_reset_too_does_not_prove_that_the_callee_is_gone(probe_failures, is_repeated):
    failures = iter(probe_failures)

    async def probe():
        if failure := next(failures, None):
            raise failure

    redials = Redials(SimpleNamespace(probe=probe, settings=Settings()))
    assert await redials.is_worthwhile(ConnectionResetError()) is is_repeated
