"""Times the algorithms of an op, and its round sizes, beside `auto`. The choice of algorithm is tuned from this."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks import arrays, libraries, speed
from benchmarks.contenders import Cell, Contender
from benchmarks.job import Job
from benchmarks.report import markdown_table, size_text, time_text
from hcomm_proto.ops import Op
from hcomm_service.algorithms.compose import BUILDERS

AUTO = "auto"


@dataclass(frozen=True)
class Timed:
    """One communicator in one cell. `algorithm` and `rounds` are what it says that it ran."""

    time_us: float
    algorithm: str
    rounds: int
    correct: bool


def algorithms_of(op: str) -> list[str]:
    return list(BUILDERS[Op(op)])


def by_algorithm(path: Contender, op: str, algorithms: Sequence[str]) -> list[Contender]:
    """The setting names the op, so the barriers round each turn are the same for all."""
    forced = (dataclasses.replace(path, name=name, algorithm=f"{op}={name}") for name in algorithms)
    return [dataclasses.replace(path, name=AUTO, algorithm=AUTO), *forced]


def by_buffer_size(contender: Contender, buffer_sizes: Sequence[int]) -> list[Contender]:
    """A round has to fit a stream's buffer, so a smaller `buffer_size` gives smaller rounds."""
    return [
        dataclasses.replace(contender, name=f"{contender.name}, buffer of {size_text(nbytes)}", buffer_bytes=nbytes)
        for nbytes in buffer_sizes
    ]


def measure(job: Job, variants: Sequence[Contender], cell: Cell, turns: int, turn_s: float) -> dict[str, Timed]:
    """Each variant is a communicator of the same ranks, and all work on the same arrays."""
    entries = [speed.Entry(job.playing(variant), cell) for variant in variants]
    speed.take_turns(entries, turns, turn_s)
    timed = {}
    for entry in entries:
        figures, (algorithm, rounds) = entry.figures(), max(entry.job.call(_explain, cell))
        timed[entry.job.contender.name] = Timed(figures.compared_us(cell), algorithm, rounds, figures.correct)
    return timed


def table(corner: str, columns: dict[int, dict[str, Timed]]) -> str:
    """`columns` has each size's times. The rounds of a call follow its time, if there are several."""
    sizes = list(columns.values())
    fastest = [min(column, key=lambda name: column[name].time_us) for column in sizes]
    behind = [column[AUTO].time_us / column[name].time_us - 1 for column, name in zip(sizes, fastest, strict=True)]
    rows = [[name, *(_text(name, column[name]) for column in sizes)] for name in sizes[0]]
    rows += [
        ["The fastest", *fastest],
        ["auto chooses", *(column[AUTO].algorithm for column in sizes)],
        ["auto is behind by", *(f"{share:.0%}" for share in behind)],
    ]
    return markdown_table([corner, *map(size_text, columns)], rows)


def _text(name: str, timed: Timed) -> str:
    if not timed.correct:
        return "WRONG"
    # hcomm sets aside an algorithm that does not suit the call, and the time is then another algorithm's.
    stand_in = f" as {timed.algorithm}" * (name.partition(",")[0] not in (AUTO, timed.algorithm))
    return time_text(timed.time_us) + f" ({timed.rounds})" * (timed.rounds > 1) + stand_in


def _explain(contender: Contender, cell: Cell) -> tuple[str, int]:
    library = libraries.joined(contender)
    work = arrays.make_workload(library, cell)
    explanation = library.comm.explain(cell.op, work.part_bytes, work.dtype)
    return explanation.algorithm, explanation.rounds
