"""Markdown tables of how the targets fared: in one run for the terminal, and over several runs for the manual."""

import datetime
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from benchmarks.contenders import BEST_MPI, GROUPS, OWN_FLOAT32, PATHS
from benchmarks.report import markdown_table, size_text, time_text
from benchmarks.targets import Outcome, OverlapOutcome, Run

# A figure is fit to publish only if it holds in this many runs, this far apart: a machine's speed drifts for minutes.
RUNS_MIN, MINUTES_APART_MIN = 3, 10

_OPS = {"send_recv": "`send` and `recv`", "halo": "Halo exchange"}
_PATHS = {"daemons": "separate daemons", "daemons-empty": "separate daemons, `empty()` arrays"}
_PEERS = {
    "gloo": "Gloo",
    "mpi-shm": "Open MPI",
    "mpi-tcp": "Open MPI on TCP",
    BEST_MPI: "the best MPI",
    OWN_FLOAT32: "our float32",
}

Measured = TypeVar("Measured", Outcome, OverlapOutcome)


def verdict_table(outcomes: Sequence[Outcome]) -> str:
    """`outcomes` are of one group, one number of ranks and one run."""

    def place(each: Outcome) -> tuple[str, int]:
        cell = each.target.cell
        return f"{each.target.peer} / {each.target.path}{f' {cell.dtype}' * (cell.dtype != 'float32')}", cell.nbytes

    def text(found: Sequence[Outcome]) -> str:
        [each] = found
        times = f"{time_text(min(each.peers_us.values()))}/{time_text(each.ours_us)}"
        return f"{times} = {_ratio_text(each.ratio)} {_verdict(each)} {each.target.ratio:g}"

    round_trips_ns = {each.target.cell.nbytes: each.cache_line_round_trip_ns for each in outcomes}
    last_row = ["cache line, round trip", *(f"{time_ns:.0f} ns" for _, time_ns in sorted(round_trips_ns.items()))]
    corner = f"{outcomes[0].group}, {outcomes[0].target.cell.ranks} ranks: µs"
    return _table(corner, outcomes, place, text, [last_row])


def overlap_verdict_table(overlaps: Sequence[OverlapOutcome]) -> str:
    def text(found: Sequence[OverlapOutcome]) -> str:
        [each] = found
        return _share_text(each.share) + (f" {_verdict(each)} {each.target:.0%}" if each.target else "")

    return _table("overlap, 2 ranks", overlaps, lambda each: (each.path, each.nbytes), text)


def merged_tables(runs: Sequence[Run]) -> str:
    outcomes = [each for run in runs for each in run.outcomes]
    overlaps = [each for run in runs for each in run.overlaps]

    def marked(worst: str, found: Sequence[Measured], target: str) -> str:
        if not all(each.correct for each in found):
            return "**WRONG**"
        text = worst if all(each.is_met for each in found) else f"**{worst}** (target {target})"
        return text + f" in {len(found)} of {len(runs)} runs" * (len(found) < len(runs))

    def text(found: Sequence[Outcome]) -> str:
        ratio = marked(_ratio_text(min(each.ratio for each in found)), found, f"{found[0].target.ratio:g}")
        return f"{ratio}; {_range_text((each.ours_us for each in found), time_text)} µs"

    def overlap_text(found: Sequence[OverlapOutcome]) -> str:
        return marked(_share_text(min(each.share for each in found)), found, f"{found[0].target or 0:.0%}")

    parts = [_preface(runs, outcomes)]
    for group in GROUPS:
        if found := [each for each in outcomes if each.group == group]:
            found.sort(key=lambda each: (list(PATHS).index(each.target.path), each.target.cell.dtype))
            cell = found[0].target.cell
            corner = _OPS.get(cell.op, f"`{cell.op}`") + ", beside busy processes (means)" * cell.busy
            parts.append(_table(corner, found, _place_in_manual, text))
    if overlaps:
        corner = "Share of a queued all-reduce hidden behind Python"
        parts.append(_table(corner, overlaps, lambda each: (_path_text(each.path), each.nbytes), overlap_text))
    return "\n".join(parts)


def _preface(runs: Sequence[Run], outcomes: Sequence[Outcome]) -> str:
    setup = sorted({run.machine for run in runs}) + sorted({library for run in runs for library in run.libraries})
    lines = [
        f"{'; '.join(setup)}.",
        f"Each cell has the worst ratio of {len(runs)} runs, which is the peer's time over ours, and our time's range.",
        "A **bold** figure missed its target in at least one run.",
    ]
    if outcomes:
        round_trips = _range_text((each.cache_line_round_trip_ns for each in outcomes), "{:.0f}".format)
        lines.append(f"A cache line's round trip between the cores took {round_trips} ns.")
    starts = sorted(datetime.datetime.fromisoformat(run.started) for run in runs)
    gaps_minutes = [(later - earlier).total_seconds() / 60 for earlier, later in itertools.pairwise(starts)]
    if len(runs) < RUNS_MIN or min(gaps_minutes) < MINUTES_APART_MIN:
        lines.append(f"**Not fit to publish:** that takes {RUNS_MIN} runs, at least {MINUTES_APART_MIN} minutes apart.")
    return "\n".join(lines) + "\n"


def _place_in_manual(each: Outcome) -> tuple[str, int]:
    target, cell = each.target, each.target.cell
    dtype = f", {cell.dtype}" * (cell.dtype != "float32")
    return f"{cell.ranks} ranks, {_path_text(target.path)}{dtype}, against {_PEERS[target.peer]}", cell.nbytes


def _table(
    corner: str,
    measured: Sequence[Measured],
    place: Callable[[Measured], tuple[str, int]],
    text: Callable[[Sequence[Measured]], str],
    last_rows: Sequence[Sequence[str]] = (),
) -> str:
    """`place` gives a measurement's row and size, and `text` words all those that have one place."""
    rows: dict[str, dict[int, list[Measured]]] = {}
    for each in measured:
        label, nbytes = place(each)
        rows.setdefault(label, {}).setdefault(nbytes, []).append(each)
    sizes = sorted({nbytes for row in rows.values() for nbytes in row})
    body = [[label, *(text(row[nbytes]) if nbytes in row else "" for nbytes in sizes)] for label, row in rows.items()]
    return markdown_table([corner, *map(size_text, sizes)], [*body, *last_rows])


def _path_text(path: str) -> str:
    return _PATHS.get(path, f"`{path}`")


def _verdict(each: Outcome | OverlapOutcome) -> str:
    return "WRONG" if not each.correct else "meets" if each.is_met else "MISSES"


def _ratio_text(ratio: float) -> str:
    return f"{_rounded_down(ratio):.2f}"


def _share_text(share: float) -> str:
    return f"{_rounded_down(share):.0%}"


def _rounded_down(value: float) -> float:
    """To hundredths, so that a figure that just misses its target does not print as the target."""
    return math.floor(round(value * 100, 6)) / 100


def _range_text(values: Iterable[float], text: Callable[[float], str]) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys([text(ordered[0]), text(ordered[-1])]))
