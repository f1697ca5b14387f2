"""Follows a chain of waits, through collectives, sends and receives, to the rank that holds the others up."""

from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple

from hcomm_proto.limits import RECORDS_MAX
from hcomm_proto.v1.peer_pb2 import InspectRequest, RankReport
from hcomm_service.engine.context import FIRST_STALL_REPORT_S

Inspect = Callable[[int, InspectRequest], Awaitable[RankReport | None]]


class ChainEnd(NamedTuple):
    """The last rank of a chain. If the chain turns back there, `call` is what that rank is blocked in."""

    rank: int
    call: str = ""


class _Wait(NamedTuple):
    waited_s: float
    peers: list[int]
    call: str
    stream: str | None = None


async def follow(inspect: Inspect, rank: int, stream: str | None, waiting: Collection[int], size: int) -> ChainEnd:
    """Follows the waits from `rank`, which the ranks in `waiting` wait for on `stream`, or in a transfer if None."""
    seen = {*waiting, rank}
    while True:
        report = await inspect(rank, InspectRequest(latest_calls=1))
        if not report:
            return ChainEnd(rank)
        # A call on the same stream holds us up whatever the rank's threads are doing. Any other may be in the
        # background of a rank that is late in its own code.
        if peers := next((list(each.waiting_for) for each in report.streams if each.name == stream), None):
            call = ""
        elif _long_waits(report) and (wait := await _blocking_wait(inspect, rank)):
            peers, call, stream = wait.peers, wait.call, wait.stream
        if not peers or peers[0] >= size:
            return ChainEnd(rank)
        if peers[0] in seen:
            return ChainEnd(rank, call)
        seen.add(rank := peers[0])


async def _blocking_wait(inspect: Inspect, rank: int) -> _Wait | None:
    """What a rank's program is blocked in, if anything. A thread starts nothing while blocked, so it is the latest."""
    report = await inspect(rank, InspectRequest(latest_calls=1, latest_transfers=RECORDS_MAX, threads=True))
    if not report:
        return None
    threads = report.threads
    is_blocked = threads.blocked_count or threads.awaiting_count or threads.has_idle_event_loop
    return min(_long_waits(report), key=lambda wait: wait.waited_s, default=None) if is_blocked else None


def _long_waits(report: RankReport) -> list[_Wait]:
    """The rank's waits. It has none if one of them is short, since it is then at work."""
    transfers = report.unfinished_transfers or [report.transfer] * report.HasField("transfer")
    waits = [_Wait(each.waited, list(each.waiting_for), each.description) for each in transfers]
    waits += [
        _Wait(each.waited, list(each.waiting_for), each.calls[-1].description, each.name)
        for each in report.streams
        if each.waiting_for and each.calls
    ]
    return waits if all(wait.waited_s >= FIRST_STALL_REPORT_S for wait in waits) else []
