"""Tables of the speed benchmark's results, in Markdown."""

from collections.abc import Sequence

from benchmarks.contenders import BEST_MPI, KIB, MIB
from benchmarks.speed import Ratio, Result, best_mpi

OTHER_MEASURES = {"p99_us": "99th percentile µs", "cpu_us": "CPU µs, all processes"}


def size_text(nbytes: int) -> str:
    for unit_bytes, unit in ((KIB * MIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if nbytes and nbytes % unit_bytes == 0:
            return f"{nbytes // unit_bytes} {unit}"
    return f"{nbytes} B"


def time_text(time_us: float) -> str:
    return f"{time_us:,.{2 if time_us < 10 else 1 if time_us < 100 else 0}f}"


def markdown_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Its columns are padded, so that it reads as well in a terminal. The first is set left and the others right."""
    widths = [max(3, *map(len, column)) for column in zip(headings, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    padded = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in (headings, rule, *rows))
    return "".join(f"| {' | '.join(row)} |\n" for row in padded)


def print_tables(results: Sequence[Result]) -> None:
    """Print `results`, which differ only in size."""
    first, cell = results[0], results[0].cell
    sizes = [size_text(result.cell.nbytes) for result in results]
    average = "mean" if cell.busy else "median"
    print(f"## {cell.op}, {cell.dtype}, {cell.ranks} ranks{', a busy process on each core' * cell.busy}\n")
    for measure, title in {f"{average}_us": f"{average} µs", **OTHER_MEASURES}.items():
        rows = [[name, *(_time_text(result, name, measure) for result in results)] for name in first.figures]
        if measure not in OTHER_MEASURES and best_mpi(cell, first.figures):
            rows.append([BEST_MPI, *(_best_mpi_text(result, measure) for result in results)])
        print(markdown_table([title, *sizes], rows))
    rows = [
        [f"{ratios[0].peer} / {ratios[0].path}", *map(_ratio_text, ratios)]
        for ratios in zip(*(result.ratios for result in results), strict=True)
    ]
    if rows:
        rows.sort(key=lambda row: row[0].split()[0])
        print(markdown_table([f"ratio of {average}s (target)", *sizes], rows))


def _time_text(result: Result, name: str, measure: str) -> str:
    return time_text(getattr(result.figures[name], measure)) if result.figures[name].correct else "WRONG"


def _best_mpi_text(result: Result, measure: str) -> str:
    name = best_mpi(result.cell, result.figures)
    return f"{_time_text(result, name, measure)} ({name})"


def _ratio_text(ratio: Ratio) -> str:
    if ratio.target is None:
        return f"{ratio.ratio:.2f}"
    return f"{ratio.ratio:.2f} ({'MISSED ' if ratio.missed else ''}{ratio.target:g})"
