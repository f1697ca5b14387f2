"""An all-reduce between two hosts of two ranks each, over a link that is held to 1 Gbit/s."""

import contextlib
import statistics

from benchmarks import hosts, job, timing
from benchmarks.contenders import MIB, Cell, Contender

CELL = Cell("all_reduce", "float32", ranks=4, nbytes=64 * MIB)
WIRE_BYTES_PER_S = 1e9 / 8
WIRE_SHARE_TARGET, GLOO_RATIO_TARGET = 0.9, 1.35
_CALLS_PER_TURN = 3


def median_times_s(contenders: list[Contender], turns: int) -> tuple[dict[str, float], bool]:
    """Also says whether every result was right."""
    times_s: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    correct = True
    with hosts.two_hosts() as (first, second), contextlib.ExitStack() as running:
        for host in (first, second):
            host.run(f"tc qdisc add dev {hosts.INTERFACE} root tbf rate 1gbit burst 256kb latency 50ms")
        placed = [first, first, second, second]
        jobs = [running.enter_context(job.started(contender, CELL.ranks, placed)) for contender in contenders]
        for seed in range(turns):
            for each in jobs:
                by_rank = each.call(timing.take_turn, CELL, 1, _CALLS_PER_TURN, 100 * seed)
                times_s[each.contender.name] += map(max, zip(*(turn.times_s for turn in by_rank), strict=True))
                correct &= all(turn.correct for turn in by_rank)
    return {name: statistics.median(each) for name, each in times_s.items()}, correct
