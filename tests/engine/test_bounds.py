"""What the engine keeps for a rank stays bounded, however many calls the rank makes."""

import ctypes
import gc
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

import hcomm
from harness import Setup, assert_same, raises, setups
from hcomm._communicator import state_of
from hcomm_proto.collective.call import Call
from hcomm_proto.limits import RECORDS_MAX
from hcomm_service.engine.lane import PROGRAMS_MAX
from hcomm_service.engine.program import Program

SHORTCUTS_MAX = 1024
LABELS = 8000


def count_instances():
    gc.collect()
    return Counter(map(type, gc.get_objects()))


def use_many_labels(comm):
    before, expected = count_instances(), []
    for turn in range(LABELS):
        # One call keeps coming back, long after the caches have dropped it.
        label = "again" if turn % 100 == 0 else f"step {turn}."
        if turn % 7 == 3:
            with raises(hcomm.InvalidArgumentError):
                comm.all_reduce(np.ones(2), timeout=-turn)
            expected.append(f"timeout={-turn}")
        else:
            assert comm.all_reduce(np.full(2, turn + comm.rank), label=label).tolist() == [2 * turn + 1] * 2
            expected.append(label)
        if turn % 199 == 0 or turn == LABELS - 1:
            report = state_of(comm).session.lane("default").report(latest_calls=LABELS)
            assert report.started == report.finished == turn + 1
            assert [call.sequence for call in report.calls] == list(range(turn + 1)[-RECORDS_MAX:])
            for call in report.calls:
                assert expected[call.sequence] in call.description and 0 < call.start_ns <= call.end_ns
    grown = count_instances() - before
    assert 0 < grown[Program] <= PROGRAMS_MAX + SHORTCUTS_MAX
    assert grown[Call] <= 2 * PROGRAMS_MAX + SHORTCUTS_MAX
    with raises(hcomm.MismatchError, "step 1.", "step 2."):
        comm.all_reduce(np.full(2, 0), label=f"step {comm.rank + 1}.")


def test_the_recorder_and_the_caches_stay_bounded_and_right_over_many_labels(cluster):
    cluster.run(use_many_labels, Setup(2))


class MallocInfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


def malloc_bytes():
    """What malloc has handed out. The resident size would jump whenever the kernel merged pages into a huge one."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    _, _, _, _, mapped_bytes, _, _, heap_bytes, _, _ = mallinfo2().fields
    return mapped_bytes + heap_bytes


def repeat_calls(comm):
    small, large, stream = np.zeros(2), np.zeros(4000), comm.stream("side")

    def usage_after(turns):
        for turn in range(turns):
            for _ in range(4):
                comm.all_reduce(small, timeout=turn + 30)
            comm.all_gather(large)
            comm.all_reduce(large[:8:2])
            stream.all_reduce(small).wait()
            if turn % 20 == 0:
                comm.all_reduce(comm.empty(4000), op="max")
        gc.collect()
        mappings = Path("/proc/self/maps").read_text().count("\n")
        return np.array([sys.getallocatedblocks(), malloc_bytes(), psutil.Process().num_fds(), mappings])

    before = usage_after(200)
    blocks, size_bytes, descriptors, mappings = usage_after(1200) - before
    comm.barrier()  # A rank that left would free memory and descriptors in its peer.
    # One object, or 32 bytes, for each of the 8,400 calls would be over these.
    assert blocks < 1000 and size_bytes < 192 << 10, (blocks, size_bytes)
    assert descriptors <= 0 and mappings < 20, (descriptors, mappings)


@setups(Setup(2, "shm"), Setup(2, "tcp"))
def test_a_ranks_memory_does_not_grow(cluster, setup):
    cluster.run(repeat_calls, setup)


def free_many_shared_arrays(comm):
    """More of them than a socket holds packets, so the news that they are gone cannot all be sent at once."""
    arrays = [comm.empty(2000) for _ in range(600)]
    for array in arrays:
        comm.broadcast(array)
    del arrays, array
    gc.collect()
    assert_same(comm.broadcast(np.full(2000, float(comm.rank))), np.zeros(2000))


def test_a_link_outlives_hundreds_of_shared_arrays_freed_at_once(cluster):
    cluster.run(free_many_shared_arrays, Setup(2, "shm"))
