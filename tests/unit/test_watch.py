"""Telling a burst of resets from a dead peer behind a proxy."""

import asyncio
import itertools
import math

import pytest

from hcomm_proto.v1.peer_pb2 import News
from hcomm_service.health.watch import Absence, Watch


class ResetClient:
    """The first `reset_count` calls are reset before their first news. The next one stays open.

    The first `probe_reset_count` probes are reset too, each after `probe_s`.
    """

    def __init__(self, reset_count, probe_reset_count=0, probe_s=0):
        self._reset_count, self._call_numbers = reset_count, itertools.count()
        self._probe_reset_count, self._probe_numbers, self._probe_s = probe_reset_count, itertools.count(), probe_s

    async def probe(self, peer):
        if next(self._probe_numbers) < self._probe_reset_count:
            await asyncio.sleep(self._probe_s)
            raise ConnectionResetError

    async def follow(self, peer, silence_s):
        if next(self._call_numbers) < self._reset_count:
            raise ConnectionResetError
        yield News()
        await asyncio.Event().wait()


@pytest.mark.parametrize("resets", [(12,), (1, 12, 0.06)], ids=["of calls", "of slow probes"])
async def test_a_burst_of_resets_is_no_proof_of_death(resets):
    heard = asyncio.get_running_loop().create_future()
    watching = asyncio.create_task(Watch(ResetClient(*resets), 1, 60).run(heard.set_result, pytest.fail))
    try:
        done, _ = await asyncio.wait([heard, watching], timeout=30, return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
    assert done == {heard}


async def test_resets_that_last_for_the_liveness_timeout_end_the_watch():
    start_s = asyncio.get_running_loop().time()
    finding = await asyncio.wait_for(Watch(ResetClient(math.inf), 1, 0.5).run(pytest.fail, pytest.fail), 30)
    assert finding.absence is Absence.ENDED
    assert asyncio.get_running_loop().time() - start_s >= 0.5


@pytest.mark.parametrize("probe_s", [0, 0.06])
async def test_a_proxy_that_closes_every_connection_ends_the_watch_before_the_liveness_timeout(probe_s):
    watch = Watch(ResetClient(math.inf, math.inf, probe_s), 1, 60)
    assert (await asyncio.wait_for(watch.run(pytest.fail, pytest.fail), 30)).absence is Absence.ENDED
