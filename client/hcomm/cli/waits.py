"""Works out from the ranks' reports who holds a communicator up, and whether it is in a deadlock."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hcomm_proto.v1.peer_pb2 import RankReport, StreamReport
from hcomm_proto.v1.status_pb2 import RankStatus

# Ranks report at different moments, so shorter waits may look like a cycle although they never were one.
_STUCK_S_MIN = 1.0

# The report of each stream, by its rank and name.
_Streams = Mapping[tuple[int, str], StreamReport]


@dataclass
class Deadlock:
    """Ranks that are blocked on each other. Some may have threads outside the calls, of which hcomm knows nothing."""

    ranks: list[int]
    ranks_with_other_threads: list[int]


def find_holders(statuses: Sequence[RankStatus]) -> list[int]:
    """The ranks that others wait for, and that are not themselves held up."""
    reports = _working(statuses)
    streams = _streams(reports)
    blocked = {rank for rank, report in reports.items() if _is_blocked(report)}
    of_collectives = {
        peer
        for (_, name), stream in streams.items()
        for peer in stream.waiting_for
        if not streams.get((peer, name), StreamReport()).waiting_for
    } - blocked
    of_transfers = {
        rank: {peer for each in (report.transfer, *report.unfinished_transfers) for peer in each.waiting_for} - blocked
        for rank, report in reports.items()
    }
    # The transfers of a rank that is late in its own code are in the background, and hold nobody up.
    late = of_collectives.union(*of_transfers.values())
    return sorted(of_collectives.union(*(peers for rank, peers in of_transfers.items() if rank not in late)))


def find_deadlock(statuses: Sequence[RankStatus]) -> Deadlock | None:
    """The ranks on a cycle of waits, none of which can end. Those that only wait for the cycle are left out."""
    reports = _working(statuses)
    streams = _streams(reports)
    senders = {each.rank for each in statuses if each.presence != RankStatus.LEFT}
    needs = {rank: peers for rank, report in reports.items() if (peers := _needed(rank, report, streams, senders))}
    needed_by = collections.defaultdict(list)
    for rank, peers in needs.items():
        for peer in peers:
            needed_by[peer].append(rank)
    # Once any wait of a rank has ended, the rank may go on to end those of others.
    free = [peer for peer in needed_by if peer not in needs]
    while free:
        free += [rank for rank in needed_by.pop(free.pop(), ()) if needs.pop(rank, None)]
    while bystanders := needs.keys() - set().union(*needs.values()):
        needs = {rank: peers for rank, peers in needs.items() if rank not in bystanders}
    ranks = sorted(needs)
    return Deadlock(ranks, [rank for rank in ranks if reports[rank].threads.other_count]) if ranks else None


def _working(statuses: Sequence[RankStatus]) -> dict[int, RankReport]:
    return {
        each.rank: each.report for each in statuses if each.presence == RankStatus.PRESENT and not each.report.error
    }


def _streams(reports: Mapping[int, RankReport]) -> _Streams:
    return {(rank, stream.name): stream for rank, report in reports.items() for stream in report.streams}


def _is_blocked(report: RankReport) -> bool:
    """Whether the rank's program seems to wait for its calls, and is not at work while they run in the background."""
    threads = report.threads
    has_waits = report.HasField("transfer") or any(stream.waiting_for for stream in report.streams)
    return has_waits and bool(threads.blocked_count or threads.awaiting_count or threads.has_idle_event_loop)


def _needed(rank: int, report: RankReport, streams: _Streams, senders: set[int]) -> set[int]:
    """The ranks of which one must make a new call for this one to go on. Empty if it may go on without that."""
    transfers = report.unfinished_transfers
    running = [stream for stream in report.streams if stream.started > stream.finished]
    ends_ns = [call.end_ns for stream in report.streams for call in stream.calls]
    ends_ns += [transfer.end_ns for transfer in report.ended_transfers]
    ages_s = [(report.time_ns - max(ends_ns, default=0)) / 1e9]
    ages_s += [stream.waited for stream in running] + [transfer.waited for transfer in transfers]
    if (
        not (report.threads.blocked_count or report.threads.awaiting_count)
        or min(ages_s) < _STUCK_S_MIN
        or len(transfers) < report.unfinished_transfer_count
        or not all(transfer.needs_match for transfer in transfers)
    ):
        return set()
    needs = [set(transfer.waiting_for) or senders - {rank} for transfer in transfers]
    needs += [_absent_from(stream, streams) for stream in running]
    return set().union(*needs) if all(needs) else set()


def _absent_from(call: StreamReport, streams: _Streams) -> set[int]:
    """Follows the waits within a running collective to a rank that has not begun it. Empty if they lead to none."""
    stream, seen = call, set()
    while stream.waiting_for and (peer := stream.waiting_for[0]) not in seen:
        seen.add(peer)
        stream = streams.get((peer, call.name), StreamReport())
        if stream.started < call.started:
            return {peer}
        if stream.finished >= call.started:
            break
    return set()
