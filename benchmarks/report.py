"""Tables of the speed benchmark's results, in Markdown."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from benchmarks.contenders import KIB, MIB
from benchmarks.speed import Ratio, Result

MEASURES = {"median_us": "median µs", "p99_us": "99th percentile µs", "cpu_us": "CPU µs, all processes"}


def size_text(nbytes: int) -> str:
    for unit_bytes, unit in ((KIB * MIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if nbytes and nbytes % unit_bytes == 0:
            return f"{nbytes // unit_bytes} {unit}"
    return f"{nbytes} B"


def print_tables(results: Sequence[Result]) -> None:
    """Print `results`, which differ only in size."""
    first = results[0]
    sizes = [size_text(result.cell.nbytes) for result in results]
    print(f"\n## {first.cell.op}, {first.cell.dtype}, {first.cell.ranks} ranks")
    for measure, title in MEASURES.items():
        rows = [[name, *(_time_text(result, name, measure) for result in results)] for name in first.figures]
        _print_table(title, sizes, rows)
    rows = [
        [f"{ratios[0].peer} / {ratios[0].path}", *map(_ratio_text, ratios)]
        for ratios in zip(*(result.ratios for result in results), strict=True)
    ]
    if rows:
        _print_table("ratio of medians (target)", sizes, sorted(rows, key=lambda row: row[0].split()[0]))


def _time_text(result: Result, name: str, measure: str) -> str:
    if not result.figures[name].correct:
        return "WRONG"
    time_us = getattr(result.figures[name], measure)
    return f"{time_us:,.{1 if time_us < 100 else 0}f}"


def _ratio_text(ratio: Ratio) -> str:
    if ratio.target is None:
        return f"{ratio.ratio:.2f}"
    return f"{ratio.ratio:.2f} ({'MISSED ' if ratio.missed else ''}{ratio.target:g})"


def _print_table(title: str, sizes: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(title, *(Column(size, justify="right") for size in sizes), box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    Console(width=1000).print(table)
