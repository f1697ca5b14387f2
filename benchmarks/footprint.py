"""What runs in the ranks to measure the time to join, and the memory that one large call adds."""

import re
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import arrays, libraries, timing
from benchmarks.contenders import KIB, Cell, Contender


def time_join(contender: Contender) -> tuple[float, float, float]:
    """The machine's monotonic clock before joining, after it, and after a first barrier, which builds links."""
    start = time.monotonic()
    library = libraries.joined(contender)
    joined = time.monotonic()
    library.barrier()
    return start, joined, time.monotonic()


@dataclass(frozen=True)
class Growth:
    added_bytes: list[int]  # For the rank, and then for its daemon if it has one.
    correct: bool


def measure_growth(contender: Contender, cell: Cell) -> Growth:
    """How far the peak resident size rises, shared pages included, in a communicator's first call."""
    library = libraries.joined(contender)
    data = arrays.for_cell(library, cell)
    loop, inputs = timing.compile_loop(library, cell.op, data.names), data.fill(seed=0, calls=1)
    folders = [Path(f"/proc/{process.pid}") for process in timing.own_processes()]
    for folder in folders:
        (folder / "clear_refs").write_text("5")  # Resets the peak to the present size.
    before = [_peak_bytes(folder) for folder in folders]
    loop([inputs])
    added = [_peak_bytes(folder) - start for folder, start in zip(folders, before, strict=True)]
    return Growth(added, data.is_correct())


def _peak_bytes(folder: Path) -> int:
    [peak_kib] = re.findall(r"VmHWM:\s*(\d+)", (folder / "status").read_text())
    return int(peak_kib) * KIB
