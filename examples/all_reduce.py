"""Sum an array over all ranks, and check the result. Run it with `hcomm run -n 4 examples/all_reduce.py`."""

import numpy as np

import hcomm


def values_of(rank: int) -> np.ndarray:
    """A million whole numbers, so that their sum is exact in any order."""
    return np.random.default_rng(rank).integers(0, 1000, 1_000_000).astype(np.float32)


with hcomm.init() as comm:
    x = values_of(comm.rank)
    comm.all_reduce(x)

    np.testing.assert_array_equal(x, sum(values_of(rank) for rank in range(comm.size)))
    print(f"rank {comm.rank} of {comm.size}: all {x.size:,} sums are correct")
