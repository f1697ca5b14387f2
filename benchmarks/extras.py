"""Plans and one-sided access, each in turns with what it is compared with. These run in the ranks."""

import statistics
import time
from collections.abc import Callable

import numpy as np

import hcomm
from benchmarks.contenders import KIB, MIB, Contender

# The least that the baseline's median time over ours may be.
TARGETS = {"eager calls": 5, "memcpy": 0.7, "send and recv": 0.9}
_CALLS_PER_TURN = 4


def plan_times_s(contender: Contender, turns: int) -> dict[str, float] | None:
    """100 all-reduces of 1 KiB. The baseline comes first, and only rank 0 answers."""
    with hcomm.init() as comm:
        inputs = [np.full(KIB // 4, comm.rank + index, np.float32) for index in range(100)]
        arrays = [each.copy() for each in inputs]
        plan = comm.plan("small")
        for array in arrays:
            plan.all_reduce(array)

        def check_and_reset() -> None:
            for index, (array, start) in enumerate(zip(arrays, inputs, strict=True)):
                np.testing.assert_array_equal(array, (2 * index + 1) * 2 ** (_CALLS_PER_TURN - 1))
                array[:] = start

        calls = {"eager calls": lambda: list(map(comm.all_reduce, arrays)), "a plan": plan.run}
        return _in_turns(comm, calls, turns, lambda _: check_and_reset())


def access_times_s(contender: Contender, turns: int) -> dict[str, float] | None:
    """16 MiB between arrays from `empty`. Each call ends when rank 0 knows that the data has landed."""
    with hcomm.init() as comm:
        own, spare = (comm.empty(4 * MIB, np.float32) for _ in range(2))
        pattern, nothing = np.arange(len(own), dtype=np.float32), np.empty(0)
        own[:], spare[:] = pattern, 0
        window = comm.one_sided.exchange(comm.one_sided.register(own))[1]

        def send_and_recv() -> object:
            if comm.rank == 0:
                return comm.send(own, 1), comm.recv(nothing, 1)
            return comm.recv(spare, 0), comm.send(nothing, 0)

        def on_rank_0(call: Callable[[], object]) -> Callable[[], object]:
            return call if comm.rank == 0 else lambda: None

        calls = {"send and recv": send_and_recv}
        if contender.link == "shm":
            calls = {"memcpy": on_rank_0(lambda: np.copyto(spare, own))}
        calls["put"] = on_rank_0(lambda: comm.one_sided.put(own, window))
        calls["get"] = on_rank_0(lambda: comm.one_sided.get(spare, window))
        # Which rank's array each one fills.
        filled = {"send and recv": (1, spare), "memcpy": (0, spare), "put": (1, own), "get": (0, spare)}

        def check_and_reset(name: str) -> None:
            rank, array = filled[name]
            if comm.rank == rank:
                np.testing.assert_array_equal(array, pattern)
            spare[:] = 0
            if comm.rank == 1 and name in ("memcpy", "send and recv"):
                own[:] = 0

        return _in_turns(comm, calls, turns, check_and_reset)


def _in_turns(
    comm: hcomm.Communicator, calls: dict[str, Callable[[], object]], turns: int, check: Callable[[str], None]
) -> dict[str, float] | None:
    times_s: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            comm.barrier()
            for _ in range(_CALLS_PER_TURN):
                start_s = time.perf_counter()
                call()
                times_s[name].append(time.perf_counter() - start_s)
            comm.barrier()
            check(name)
    return None if comm.rank else {name: statistics.median(each) for name, each in times_s.items()}
