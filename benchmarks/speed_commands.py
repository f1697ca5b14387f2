"""The commands that time collectives."""

import dataclasses
import json
import os
import platform
from pathlib import Path

import click

from benchmarks import contenders, floors, job, overlap, report, speed, sweep
from benchmarks.contenders import OPERATIONS, PATHS, PEERS, Cell
from benchmarks.options import choose, json_option, list_option, paths_option, refuse_wrong
from hcomm.cli.bench import ByteSize


@click.command("speed")
@paths_option(PATHS)
@list_option("--peer", "peers", click.Choice([*PEERS, "none"]), PEERS, "Of these, those that a path is compared with.")
@list_option("--op", "ops", click.Choice([*OPERATIONS, "all"]), ["all_reduce"], f"Of {', '.join(OPERATIONS)}; or all.")
@list_option("--ranks", "rank_counts", click.IntRange(2), [2, 4], "Numbers of ranks.")
@list_option("--size", "sizes", ByteSize(), contenders.SIZES, "Sizes of a rank's largest array, such as 8,64K,1M.")
@click.option("--dtype", type=click.Choice(contenders.DTYPES), default="float32", help="Open MPI has no 16-bit floats.")
@click.option("--turns", type=click.IntRange(1), default=3, help="Turns of each contender in each cell.")
@click.option("--turn-seconds", type=click.FloatRange(0.001), default=0.06, help="Time to fill with calls in a turn.")
@json_option
def speed_command(
    paths: list[str],
    peers: list[str],
    ops: list[str],
    rank_counts: list[int],
    sizes: list[int],
    dtype: str,
    turns: int,
    turn_seconds: float,
    as_json: bool,
) -> None:
    """Time hcomm, Gloo and Open MPI in turns, and print the ratios."""
    chosen = choose(paths, peers)
    versions: set[str] = set()
    results: list[speed.Result] = []
    for ranks in rank_counts:
        with speed.joined_jobs(chosen, ranks, versions) as jobs:
            for op in OPERATIONS if "all" in ops else ops:
                cells = [Cell(op, dtype, ranks, nbytes) for nbytes in ([0] if op == "barrier" else sizes)]
                results += [speed.measure(jobs, cell, turns, turn_seconds) for cell in cells]
                if not as_json:
                    report.print_tables(results[-len(cells) :])
    machine = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores, Python {platform.python_version()}"
    if as_json:
        document = {"machine": machine, "libraries": sorted(versions), "results": results}
        click.echo(json.dumps(document, default=dataclasses.asdict, indent=2))
    else:
        click.echo("; ".join([machine, *sorted(versions)]))
        if targets := [ratio for result in results for ratio in result.ratios if ratio.target is not None]:
            click.echo(f"{sum(not ratio.missed for ratio in targets)} of {len(targets)} targets met")
    _refuse_wrong_results(results)


def _refuse_wrong_results(results: list[speed.Result]) -> None:
    refuse_wrong([f"{name} in {r.cell}" for r in results for name, each in r.figures.items() if not each.correct])


@click.command("sweep")
@paths_option(["shm", "tcp"])
@list_option("--peer", "peers", click.Choice([*PEERS, "none"]), PEERS, "What to draw beside them.")
@list_option("--ranks", "rank_counts", click.IntRange(2), [2, 4], "Numbers of ranks.")
@click.option("--up-to", "most_bytes", type=ByteSize(), default="1G", help="The largest size.")
@click.option("--turns", type=click.IntRange(1), default=5, help="Passes over all the sizes.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw the times into this file.")
def sweep_command(
    paths: list[str], peers: list[str], rank_counts: list[int], most_bytes: int, turns: int, plot: Path | None
) -> None:
    """Time all-reduce at every power of two from 8 B, and look for cliffs. HCOMM_ALGORITHM tries one algorithm."""
    sweeps = []
    for ranks in rank_counts:
        with speed.joined_jobs(choose(paths, peers), ranks, set()) as jobs:
            results = sweep.measure(jobs, ranks, most_bytes, turns)
        _refuse_wrong_results(results)
        sweeps.append(results)
        for path in paths:
            click.echo(f"{path}, {ranks} ranks: {results[0].figures[path].median_us:,.1f} µs at 8 B")
            for result, (nbytes, step) in zip(results[1:], sweep.steps(results, path), strict=True):
                cliff = ": CLIFF" * (not sweep.STEP_MIN <= step <= sweep.STEP_MAX)
                time_us = result.figures[path].median_us
                click.echo(f"  {report.size_text(nbytes):>8} {time_us:12,.1f} µs, {step:.2f} times the last{cliff}")
    if plot:
        sweep.draw(sweeps, plot)


@click.command("overlap")
@paths_option(["shm", "daemons", "daemons-empty"])
@list_option("--size", "sizes", ByteSize(), ["16M", "128M"], "Sizes of a rank's array.")
@click.option("--turns", type=click.IntRange(1), default=9, help="Calls of each kind.")
def overlap_command(paths: list[str], sizes: list[int], turns: int) -> None:
    """Measure how much of a queued all-reduce on 2 ranks is done while both callers run Python code."""
    for path in paths:
        with job.started(PATHS[path], 2) as started:
            for nbytes in sizes:
                ranks = started.call(overlap.measure, Cell("all_reduce", "float32", 2, nbytes), turns)
                refuse_wrong([path for rank in ranks if not rank.correct])
                worst = min(ranks, key=lambda rank: rank.share)
                click.echo(
                    f"{path}, {report.size_text(nbytes)}: {worst.alone_s * 1000:.1f} ms alone, and "
                    f"{worst.left_s * 1000:.1f} ms left after being busy: {worst.share:.0%} overlaps"
                )


@click.command("floors")
def floors_command() -> None:
    """Time bare loops of Python, NumPy and sockets, which hcomm cannot beat."""
    click.echo(f"2 ranks swap and add 8 B: {floors.swap_and_add_us():.1f} µs")
    click.echo(f"2 ranks add and copy 16 MiB of shared arrays: {floors.add_and_copy_us(16 << 20):,.0f} µs")
    for nbytes in contenders.SIZES[:4]:
        times = ", ".join(f"{floors.socket_lap_us(ranks, nbytes):,.0f} µs round {ranks}" for ranks in (2, 3, 4))
        click.echo(f"{report.size_text(nbytes)} over sockets: {times}")
