"""All-reduce at every power of two: where the time jumps, and a plot."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import report, speed
from benchmarks.contenders import MIB, PATHS, Cell
from benchmarks.job import Job
from benchmarks.speed import Result

# What doubling the size may do to the time. Medians of neighbouring sizes differ by a fifth for no reason.
STEP_MIN, STEP_MAX = 0.8, 3.0
# The peers take most of a run's time, and show nothing new beyond this.
PEER_BYTES_MAX = 128 * MIB
_TURN_S = 0.02
_LINES = {
    "shm": ("hcomm, shared memory", "#0b6bcb", "-"),
    "tcp": ("hcomm, TCP", "#0b6bcb", "--"),
    "mpi-shm": ("Open MPI, shared memory", "#d97706", "-"),
    "mpi-tcp": ("Open MPI, TCP", "#d97706", "--"),
    "intel-mpi": ("Intel MPI", "#15803d", "-"),
    "mpich": ("MPICH", "#9333ea", "-"),
    "gloo": ("Gloo (TCP)", "#555555", "--"),
}


def measure(jobs: Sequence[Job], ranks: int, most_bytes: int, turns: int) -> list[Result]:
    """Each turn is a pass over all sizes, so that a slow minute of the machine does not look like a cliff."""
    cells = [Cell("all_reduce", "float32", ranks, 1 << power) for power in range(3, max(most_bytes.bit_length(), 5))]
    entries = {
        cell: [speed.Entry(job, cell) for job in jobs if job.contender.name in PATHS or cell.nbytes <= PEER_BYTES_MAX]
        for cell in cells
    }
    for turn, cell in itertools.product(range(turns), cells):
        for entry in entries[cell]:
            if turn == 0:
                entry.calibrate(_TURN_S)
            entry.take_turn()
            entry.free_arrays()
    return [Result(cell, {each.job.contender.name: each.figures() for each in entries[cell]}, []) for cell in cells]


def steps(results: Sequence[Result], path: str) -> Iterator[tuple[int, float]]:
    """Each size but the first, with its time over that of half the size. `results` are of one number of ranks."""
    for smaller, larger in itertools.pairwise(results):
        yield larger.cell.nbytes, larger.figures[path].median_us / smaller.figures[path].median_us


def draw(sweeps: Sequence[Sequence[Result]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.8 * len(sweeps), 3.8), layout="constrained")
    panels = figure.subplots(1, len(sweeps), sharey=True, squeeze=False)[0]
    for panel, results in zip(panels, sweeps, strict=True):
        for name in results[0].figures:
            label, colour, style = _LINES.get(name, (f"hcomm, {name}", None, ":"))
            points = [(each.cell.nbytes, each.figures[name].median_us) for each in results if name in each.figures]
            panel.loglog(*zip(*points, strict=True), style, color=colour, label=label)
        ticks = [each.cell.nbytes for each in results[2::5]]
        panel.set_xticks(ticks, map(report.size_text, ticks))
        panel.minorticks_off()
        panel.grid(alpha=0.3)
        panel.set_title(f"All-reduce of float32, {results[0].cell.ranks} ranks")
    panels[0].set_ylabel("Median time in µs (lower is better)")
    panels[0].legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "hcomm"}):
        figure.savefig(path, metadata={"Date": None})
