"""When a control call whose connection was reset is made again."""

import asyncio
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
async def test_a_probe_that_is_reset_too_does_not_prove_that_the_callee_is_gone(probe_failures, is_repeated, caplog):
    caplog.set_level("INFO", "hcomm")
    failures = iter(probe_failures)

    async def probe():
        if failure := next(failures, None):
            raise failure

    redials = Redials(SimpleNamespace(probe=probe, address="far:1", settings=Settings()))
    assert await redials.is_worthwhile(ConnectionResetError()) is is_repeated
    assert ("a call to far:1" in caplog.text) is is_repeated


async def test_a_probe_that_began_in_an_outage_does_not_hold_up_the_next():
    waits = [asyncio.Event().wait]

    async def probe():
        if waits:
            await waits.pop()()

    redials = Redials(SimpleNamespace(probe=probe, address="far:1", settings=Settings()))
    assert await redials.is_worthwhile(ConnectionResetError())
