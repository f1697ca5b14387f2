"""Count the ranks with an all-reduce until stopped, and carry on when one of them is killed."""

import os
import time

import numpy as np

import hcomm

with hcomm.init() as comm:
    print(f"rank {comm.rank} is process {os.getpid()}")
    step = 0
    while True:
        try:
            step = comm.all_reduce(step, op="max")  # After a failure, some ranks may be a step ahead.
            count = comm.all_reduce(np.ones(1000, np.int32))
        except hcomm.PeerLostError as error:
            comm = comm.shrink()
            print(f"lost ranks {list(error.ranks)}; now rank {comm.rank} of {comm.size}")
            continue
        print(f"step {step}: {count[0]} ranks took part")
        step += 1
        time.sleep(0.5)
