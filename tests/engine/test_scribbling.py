"""A peer that scribbles on its shared memory and its socket causes an error at worst.

Each test runs in a worker, so that a crash or a hang fails only that test.
"""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fuzz.rig import LANE_ID, REFERENCE, RawPeer, Rig, VerdictError
from fuzz.scribbling import SCRIBBLE, SIZE, WORKLOADS, scribbles
from harness import assert_same, raises, wait_until
from hcomm_proto.collective.call import Call
from hcomm_proto.ops import Op
from hcomm_service.engine.context import Symptom
from hcomm_service.links.frames import HEADER

COUNT = 20_000
SUM = Call(Op.ALL_REDUCE, "uint8", count=COUNT, reduction="sum")
REGION_ID = 5


def run_every_workload():
    for number, (_, count, reduction, _) in enumerate(WORKLOADS):
        for rank, out in enumerate(scribbles(bytes([number]))):
            expected = {"sum": 6, "avg": 2, "": (rank + 1) % SIZE + 1}[reduction]
            assert_same(out, np.full(count, expected, np.float32))


def test_without_scribbles_every_workload_is_right(cluster):
    cluster.call(run_every_workload)


def scribble_at_random(early_count, forks):
    generator = random.Random(f"{early_count} {forks}")
    failed = []
    for number in range(len(WORKLOADS)):
        # The first cells are the ones in use.
        script = [
            SCRIBBLE.pack(number + 5 * turn, generator.randrange(6), *generator.randbytes(4)) for turn in range(3)
        ]
        outputs = scribbles(bytes([number, early_count]) + b"".join(script), forks=forks)
        failed.append(any(out is None for out in outputs))
    return failed


@pytest.mark.parametrize(
    ("early_count", "forks"), [(3, False), (0, False), (0, True)], ids=["before", "thread", "process"]
)
def test_every_call_ends_whatever_is_scribbled(cluster, early_count, forks):
    assert any(cluster.call(scribble_at_random, early_count, forks)), "no scribble had any effect"


def referring_frame(region_id=REGION_ID, offset_bytes=0, is_lent=False):
    return HEADER.pack(0, LANE_ID, 0, SUM.signature, 0, 0, COUNT, 0) + REFERENCE.pack(region_id, offset_bytes, is_lent)


def follow_a_reference(size_bytes=COUNT, is_sealed=True, is_dropped=False, **reference):
    """The sum, or else the complaint."""
    x, out = np.ones(COUNT, np.uint8), np.zeros(COUNT, np.uint8)
    with Rig(2) as rig, RawPeer((lane := rig.lane(0)).group) as peer:
        lane.group.add(peer.link)
        peer.share(REGION_ID, b"\2" * size_bytes, is_sealed=is_sealed)
        if is_dropped:
            peer.send_region_packet(REGION_ID)
        peer.publish(referring_frame(**reference))
        try:
            lane.run(SUM, [x, out], None)
        except VerdictError:
            assert not out.any()
            return [(trouble.symptom, trouble.peer, trouble.detail) for trouble in rig.troubles]
    return set(out.tolist())


def follow_bad_references():
    assert follow_a_reference(size_bytes=COUNT + 3, offset_bytes=3) == {3}
    for fault in [
        {"region_id": REGION_ID + 1},
        {"offset_bytes": 1},
        {"offset_bytes": 2**63},
        {"offset_bytes": 2**64 - COUNT},
        {"size_bytes": 0},
        {"size_bytes": 1},
        {"size_bytes": COUNT - 1},
        {"is_sealed": False},
        {"is_dropped": True},
    ]:
        complaint = "its shared memory could not be mapped (see `ulimit -n`)"
        assert follow_a_reference(**fault) == [(Symptom.LINK_CLOSED, 1, complaint)], fault


def test_a_reference_to_memory_that_is_not_there_ends_the_link(cluster):
    cluster.call(follow_bad_references)


def take_back_a_region(hangs_up):
    """Rank 0 has found rank 1's data, and holds on to its address while it waits for rank 2."""
    x, out = np.ones(COUNT, np.uint8), np.zeros(COUNT, np.uint8)
    with Rig(3) as rig, ThreadPoolExecutor(1) as pool:
        lane = rig.lane(0)
        with RawPeer(lane.group, 1) as early, RawPeer(lane.group, 2) as late:
            for peer in (early, late):
                lane.group.add(peer.link)
                peer.share(REGION_ID, b"\2" * COUNT)
            early.publish(referring_frame(is_lent=True))
            running = pool.submit(lane.run, SUM, [x, out], None)
            wait_until(lambda: lane.awaited_peer == 2)
            early.send_region_packet(REGION_ID)
            early.share(REGION_ID, b"\7")
            if hangs_up:
                early.hang_up()
            late.publish(referring_frame())
            if hangs_up:
                with raises(VerdictError):
                    running.result()
            else:
                running.result()
                assert set(out.tolist()) == {5}
    return [trouble.detail for trouble in rig.troubles]


def test_a_region_that_is_dropped_while_in_use_stays_mapped(cluster):
    assert cluster.call(take_back_a_region, False) == []
    assert cluster.call(take_back_a_region, True) == ["it withdrew its data"]
