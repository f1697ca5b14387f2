"""What the tests run in each client container. The argument names a function, whose result is printed as JSON."""

import itertools
import json
import sys
from pathlib import Path

import numpy as np

import hcomm
from harness.checker import Checker

DEV_SHM_BYTES = 64 << 20


def all_reduce(comm):
    Checker(comm).check((100_003,), operations=["all_reduce"])
    return {"name": comm.name}


def every_collective(comm):
    checker = Checker(comm)
    checker.check((5, 3), np.int64)
    checker.check((300_007,), np.float32)  # More than one frame.
    comm.barrier()
    assert comm.broadcast_object({"from": comm.rank}, root=2) == {"from": 2}
    assert comm.all_gather_object("x" * comm.rank) == ["x" * rank for rank in range(comm.size)]
    return {"links": comm.describe()["links"]}


def beyond_dev_shm(comm):
    pattern = np.resize(np.arange(1021, dtype=np.int32), DEV_SHM_BYTES // 4 + 100_003)
    for allocate in (comm.empty, np.empty):
        x = np.add(pattern, comm.rank, out=allocate(pattern.shape, pattern.dtype))
        assert np.array_equal(comm.all_reduce(x), pattern * comm.size + sum(range(comm.size)))
    return every_collective(comm)


def all_reduce_until_error(comm):
    checker = Checker(comm)
    try:
        for turn in range(100_000):
            checker.check((500_000,), operations=["all_reduce"])
            if turn == 0:
                print("reducing")
    except hcomm.HcommError as error:
        return {"error": type(error).__name__, "ranks": error.ranks, "message": str(error)}
    raise TimeoutError("no fault came")


def all_reduce_until_told(comm):
    checker = Checker(comm)
    for turn in itertools.count():
        checker.check((500_000,), operations=["all_reduce"])
        if turn == 0:
            print("reducing")
        if comm.all_reduce(int(Path("/mounted/stop").exists()), op="min"):
            break
    return every_collective(comm) | {"retries": comm.describe()["retries"]}


if __name__ == "__main__":
    print("joining")
    with hcomm.init(hcomm.Config(timeout=60)) as communicator:
        result = globals()[sys.argv[1]](communicator)
    print("result", json.dumps(result))
