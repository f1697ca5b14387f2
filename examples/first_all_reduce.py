"""Add up one array from each rank: `hcomm run -n 4 examples/first_all_reduce.py`."""

import numpy as np

import hcomm

with hcomm.init() as comm:
    x = np.full(3, comm.rank + 1, np.float32)
    comm.all_reduce(x)
    print(f"rank {comm.rank} of {comm.size} has {x}")
