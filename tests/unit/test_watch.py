"""A watch whose calls keep being reset, on a peer that answers every new connection."""

import asyncio
import itertools
import math

import pytest

from hcomm_proto.v1.peer_pb2 import News
from hcomm_service.health.watch import Absence, Watch


class ResetClient:
    """The first `reset_count` calls are reset before their first news. The next one stays open."""

    def __init__(self, reset_count):
        self._reset_count, self._call_numbers = reset_count, itertools.count()

    async def probe(self, peer):
        pass

    async def follow(self, peer, silence_s):
        if next(self._call_numbers) < self._reset_count:
            raise ConnectionResetError
        yield News()
        await asyncio.Event().wait()


async def test_a_burst_of_resets_is_no_proof_of_death():
    heard = asyncio.get_running_loop().create_future()
    watching = asyncio.create_task(Watch(ResetClient(12), 1, 60).run(heard.set_result, pytest.fail))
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
