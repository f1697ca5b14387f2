"""One rank of the fault benchmark. It all-reduces until something goes wrong, and prints what, and when."""

import datetime
import json
import os
import signal
import sys
import time

import numpy as np

import hcomm
from benchmarks.timing import cpu_s_of

CULPRIT = 3
COUNT = 1 << 16
CALLS_BEFORE_FAULT = 20
LIVENESS_TIMEOUT_S = 2
TIMEOUT_S = 6


def say(**fields: object) -> None:
    print(json.dumps({"time_s": time.monotonic(), **fields}), flush=True)


def join(library: str):
    """Gives an all-reduce, and a way to abort."""
    if library == "hcomm":
        comm = hcomm.init(hcomm.Config(liveness_timeout=LIVENESS_TIMEOUT_S, timeout=TIMEOUT_S))
        return comm.all_reduce, comm.abort
    import torch
    import torch.distributed as dist

    rank, size = int(os.environ["HCOMM_RANK"]), int(os.environ["HCOMM_SIZE"])
    store = dist.FileStore(os.environ["GLOO_STORE_FILE"], size)
    store.add("imported", 1)
    while store.add("imported", 0) < size:  # Or the short timeout would have to cover importing torch.
        time.sleep(0.05)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=datetime.timedelta(seconds=TIMEOUT_S)
    )
    return lambda x: dist.all_reduce(torch.from_numpy(x)), dist.destroy_process_group


def misbehave(fault: str, all_reduce, abort) -> None:
    """Faults that come from outside are the driver's to bring about."""
    if fault == "raises":
        raise RuntimeError("out of data")
    if fault == "aborts":
        abort()
    elif fault == "other dtype":
        all_reduce(np.ones(COUNT, np.int32))
    elif fault == "other count":
        all_reduce(np.ones(3 * COUNT, np.float32))
    signal.pause()


def main(library: str, fault: str) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.
    all_reduce, abort = join(library)
    rank, size = int(os.environ["HCOMM_RANK"]), int(os.environ["HCOMM_SIZE"])
    pids = [int(pid) for pid in (os.getpid(), os.environ.get("DAEMON_PID")) if pid]

    def cpu_s() -> float:
        return sum(map(cpu_s_of, pids))

    for call in range(sys.maxsize):
        if call == CALLS_BEFORE_FAULT:
            start_s, start_cpu_s = time.monotonic(), cpu_s()
            if rank == CULPRIT:
                say(event="ready")
                if fault in ("raises", "aborts", "late", "other dtype", "other count"):
                    misbehave(fault, all_reduce, abort)
        try:
            all_reduce(x := np.ones(COUNT, np.float32))
        except Exception as error:
            share = (cpu_s() - start_cpu_s) / (time.monotonic() - start_s) if fault == "late" else None
            say(event=type(error).__name__, ranks=getattr(error, "ranks", []), core_share=share)
            return
        if x[0] != size or x[-1] != size:
            say(event="WRONG RESULT", ranks=[])
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
