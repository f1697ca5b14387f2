"""A rank whose engine can get no memory is named as short of it, on every rank."""

import resource

import numpy as np
import psutil

import hcomm
from harness import Setup, raises


def stage_with_no_memory(comm):
    strided = np.ones((1000, 2))[:, 0]
    comm.all_reduce(strided.copy())
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if comm.rank == 1:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (4 << 20), limits[1]))
    try:
        with raises(hcomm.ResourceError, "run out of memory", "ulimit -v", ranks=[1]):
            comm.all_reduce(strided)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_a_lane_that_cannot_get_its_staging_buffer(cluster):
    cluster.run(stage_with_no_memory, Setup(2), config={"buffer_size": 1 << 30}, fresh=True)  # With no spare heap.
