"""Finds the rank that the others usually wait for. It is the one that waits least, so no common clock is needed."""

import collections
import itertools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hcomm_proto.limits import RECORDS_MAX
from hcomm_proto.v1.peer_pb2 import RankReport
from hcomm_proto.v1.status_pb2 import RankStatus

STRAGGLER_CALLS = 64
_CALLS_MIN = 3
_DELAY_NS_MIN = 1_000_000
# No rank can finish one of these before all have begun it.
_SYNCHRONISING_PREFIXES = ("all_", "barrier", "reduce_scatter")
# Without such calls: into how many periods a rank's history is cut, and by how much its share of waiting must differ.
_PERIODS = 5
_SHARE_GAP_MIN = 0.2

# The start and the end of a call or a transfer, in nanoseconds.
_Span = tuple[int, int]


@dataclass
class Straggler:
    """The rank that was last to arrive in `last_in_calls` of `of_calls` recent calls."""

    rank: int
    last_in_calls: int
    of_calls: int
    mean_delay_s: float


def find_straggler(statuses: Sequence[RankStatus]) -> Straggler | None:
    """The rank that usually arrives last, if there is one."""
    reports = {each.rank: each.report for each in statuses if each.presence == RankStatus.PRESENT}
    waits_ns: dict[tuple[str, int], collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for rank, report in reports.items():
        for step, waited_ns in _waits_by_step(report):
            waits_ns[step][rank] += waited_ns
    shared = [by_rank.most_common() for by_rank in waits_ns.values() if len(by_rank) == len(reports) > 1]
    delays_s: dict[int, list[float]] = collections.defaultdict(list)
    for *_, (_, runner_up_ns), (last_rank, shortest_ns) in shared:
        if runner_up_ns - shortest_ns >= _DELAY_NS_MIN:
            delays_s[last_rank].append((runner_up_ns - shortest_ns) / 1e9)
    if sum(map(len, delays_s.values())) < _CALLS_MIN:
        return _find_by_transfers(reports)
    for rank, own in delays_s.items():
        if len(own) >= _CALLS_MIN and 2 * len(own) > sum(map(len, delays_s.values())):
            return Straggler(rank, len(own), len(shared), sum(own) / len(own))
    return None


def _waits_by_step(report: RankReport) -> Iterable[tuple[tuple[str, int], int]]:
    """How long the rank spent in calls and transfers in each step, by the stream and number of the step's last call.

    A step runs from the end of one synchronising collective to the end of the next, so it is as long on every rank.
    """
    transfers = _transfer_spans(report)
    # Earlier transfers than these may have been dropped from the recorder.
    known_since_ns = transfers[0][1] if len(transfers) >= RECORDS_MAX else 0
    for stream in report.streams:
        calls = [call for call in stream.calls if call.end_ns and call.algorithm]
        spans, begin_ns = transfers + [(call.start_ns, call.end_ns) for call in calls], 0
        for call in calls:
            if call.description.startswith(_SYNCHRONISING_PREFIXES):
                if begin_ns >= known_since_ns:
                    within = [span for span in spans if begin_ns <= span[0] <= call.end_ns]
                    yield (stream.name, call.sequence), _covered_ns(within, begin_ns, call.end_ns)
                begin_ns = call.end_ns


def _find_by_transfers(reports: dict[int, RankReport]) -> Straggler | None:
    """For a job with no steps to compare: the rank that spends much the smallest share of its time waiting."""
    spans = {rank: _transfer_spans(report) for rank, report in reports.items() if report.ended_transfers}
    shares = sorted((_waiting_share(own, reports[rank]), rank) for rank, own in spans.items())
    if len(shares) < 2 or (gap := shares[1][0] - shares[0][0]) < _SHARE_GAP_MIN:
        return None
    own = sorted(spans[rank := shares[0][1]])
    work_count = sum(later[0] - earlier[1] >= _DELAY_NS_MIN for earlier, later in itertools.pairwise(own))
    if work_count < _CALLS_MIN:
        return None
    prompt_count = sum(end_ns - start_ns < _DELAY_NS_MIN for start_ns, end_ns in own)
    return Straggler(rank, prompt_count, len(own), gap * (own[-1][1] - own[0][0]) / work_count / 1e9)


def _waiting_share(transfers: list[_Span], report: RankReport) -> float:
    """The median over periods with equally many transfers, so that one long wait does not count for much."""
    spans = transfers + [(call.start_ns, call.end_ns) for stream in report.streams for call in stream.calls]
    cuts_ns = [transfers[(len(transfers) - 1) * index // _PERIODS][1] for index in range(_PERIODS + 1)]
    return statistics.median(
        _covered_ns(spans, begin_ns, end_ns) / max(end_ns - begin_ns, 1)
        for begin_ns, end_ns in itertools.pairwise(cuts_ns)
    )


def _transfer_spans(report: RankReport) -> list[_Span]:
    return [(transfer.start_ns, transfer.end_ns) for transfer in report.ended_transfers]


def _covered_ns(spans: Iterable[_Span], begin_ns: int, end_ns: int) -> int:
    """How much of the time from `begin_ns` to `end_ns` lies within at least one of the spans."""
    covered_ns = 0
    for start_ns, stop_ns in sorted(spans):
        if (more_ns := min(stop_ns, end_ns) - max(start_ns, begin_ns)) > 0:
            covered_ns, begin_ns = covered_ns + more_ns, stop_ns
    return covered_ns
