"""Measures the cells that have targets, and keeps the outcomes of a run in a JSON file."""

import dataclasses
import datetime
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from benchmarks import floors, mpi, overlap, speed
from benchmarks.contenders import (
    BEST_MPI,
    OVERLAP_TARGETS,
    OWN_FLOAT32,
    PATHS,
    PEERS,
    SHM_MPIS,
    SIZES,
    Cell,
    Contender,
    Target,
)
from benchmarks.job import Job

OVERLAP_GROUP = "overlap"
# A turn is long at the largest size and beside busy processes, so those cells take fewer.
TURNS, LONG_TURNS = 5, 3


@dataclass(frozen=True)
class Outcome:
    group: str
    target: Target
    ours_us: float
    peers_us: dict[str, float]  # More than one, if the target is set against the best MPI.
    correct: bool  # Ours and the peers' alike.
    cache_line_round_trip_ns: float  # Measured just before.

    @property
    def ratio(self) -> float:
        return min(self.peers_us.values()) / self.ours_us

    @property
    def is_met(self) -> bool:
        return self.correct and self.ratio >= self.target.ratio


@dataclass(frozen=True)
class OverlapOutcome:
    path: str
    nbytes: int
    share: float
    target: float | None
    correct: bool

    @property
    def is_met(self) -> bool:
        return self.correct and self.share >= (self.target or 0)


@dataclass
class Run:
    started: str = field(default_factory=lambda: datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"))
    machine: str = field(default_factory=speed.machine_text)
    libraries: list[str] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    overlaps: list[OverlapOutcome] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1))

    @classmethod
    def load(cls, path: Path) -> Self:
        run = cls(**json.loads(path.read_text()))
        for each in run.outcomes:
            each["target"] = Target(**each["target"] | {"cell": Cell(**each["target"]["cell"])})
        run.outcomes = [Outcome(**each) for each in run.outcomes]
        run.overlaps = [OverlapOutcome(**each) for each in run.overlaps]
        return run


def contenders_for(targets: Iterable[Target]) -> list[Contender]:
    return list(dict.fromkeys(each for target in targets for each, _ in (_ours(target), *_peers(target))))


def measure(
    group: str, targets: Sequence[Target], jobs: Sequence[Job], floors_program: Path, turns: int | None, turn_s: float
) -> Iterator[Outcome]:
    """`targets` have one op and one number of ranks. Those of one size take turns together, and share their peers."""
    job_of = {each.contender: each for each in jobs}
    for nbytes in sorted({target.cell.nbytes for target in targets}):
        together = [target for target in targets if target.cell.nbytes == nbytes]
        sides = (side for target in together for side in (_ours(target), *_peers(target)))
        entries = {(contender, cell): speed.Entry(job_of[contender], cell) for contender, cell in sides}
        round_trip_ns = floors.cache_line_round_trip_ns(floors_program)
        is_long = nbytes >= SIZES[-1] or together[0].cell.busy
        speed.take_turns(list(entries.values()), turns or (LONG_TURNS if is_long else TURNS), turn_s)
        for target in together:
            ours = entries[_ours(target)].figures()
            peers = {contender.name: entries[contender, cell].figures() for contender, cell in _peers(target)}
            peers_us = {name: figures.compared_us(target.cell) for name, figures in peers.items()}
            correct = all(figures.correct for figures in (ours, *peers.values()))
            yield Outcome(group, target, ours.compared_us(target.cell), peers_us, correct, round_trip_ns)


def measure_overlap(job: Job, nbytes: int, turns: int | None) -> OverlapOutcome:
    path, measured = job.contender.name, overlap.measure(job, nbytes, turns or TURNS)
    return OverlapOutcome(path, nbytes, measured.share, OVERLAP_TARGETS[path], measured.correct)


def _ours(target: Target) -> tuple[Contender, Cell]:
    return PATHS[target.path], target.cell


def _peers(target: Target) -> list[tuple[Contender, Cell]]:
    if target.peer == OWN_FLOAT32:
        return [(PATHS[target.path], dataclasses.replace(target.cell, dtype="float32"))]
    if target.peer == BEST_MPI:
        return [(peer, target.cell) for peer in SHM_MPIS if mpi.can_run(peer, target.cell.ranks)]
    return [(PEERS[target.peer], target.cell)]
