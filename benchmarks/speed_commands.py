"""The commands that time collectives."""

import dataclasses
import itertools
import json
from pathlib import Path

import click

from benchmarks import contenders, floors, job, overlap, report, speed, sweep
from benchmarks.contenders import OPERATIONS, PATHS, PEERS, Cell
from benchmarks.options import choose, json_option, list_option, paths_option, refuse_wrong
from hcomm.cli.bench import ByteSize

_USUAL_OPS = ["all_reduce", "send_recv"]
_BUSY_TURNS = f"A turn then lasts at least {speed.BUSY_TURN_MIN_S} s."


@click.command("speed")
@paths_option(PATHS)
@list_option("--peer", "peers", click.Choice([*PEERS, "none"]), PEERS, "Of these, those that a path is compared with.")
@list_option("--op", "ops", click.Choice([*OPERATIONS, "all"]), _USUAL_OPS, f"Of {', '.join(OPERATIONS)}; or all.")
@list_option("--ranks", "rank_counts", click.IntRange(2), [2, 4], "Numbers of ranks.")
@list_option("--size", "sizes", ByteSize(), contenders.SIZES, "Sizes of a rank's largest array, such as 8,64K,1M.")
@click.option("--dtype", type=click.Choice(contenders.DTYPES), default="float32", help="MPI has no 16-bit floats.")
@click.option("--turns", type=click.IntRange(1), default=3, help="Turns of each contender in each cell.")
@click.option("--turn-seconds", type=click.FloatRange(0.001), default=0.06, help="Time to fill with calls in a turn.")
@click.option("--busy", is_flag=True, help=f"Run a busy process on each core, and compare means. {_BUSY_TURNS}")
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
    busy: bool,
    as_json: bool,
) -> None:
    """Time hcomm, Gloo and the MPIs in turns, and print the ratios. Intel MPI and MPICH need a core for each rank."""
    chosen = choose(paths, peers)
    versions: set[str] = set()
    results: list[speed.Result] = []
    for ranks in rank_counts:
        with speed.joined_jobs(chosen, ranks, versions) as jobs:
            for op in OPERATIONS if "all" in ops else ops:
                cells = [Cell(op, dtype, ranks, nbytes, busy) for nbytes in ([0] if op == "barrier" else sizes)]
                results += [speed.measure(jobs, cell, turns, turn_seconds) for cell in cells]
                if not as_json:
                    report.print_tables(results[-len(cells) :])
    machine = speed.machine_text()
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


@click.command("compare")
@click.argument("checkout", type=click.Path(exists=True, file_okay=False, resolve_path=True))
@paths_option(["shm", "tcp"])
@list_option("--op", "ops", click.Choice(OPERATIONS), _USUAL_OPS, f"Of {', '.join(OPERATIONS)}.")
@list_option("--ranks", "rank_counts", click.IntRange(2), [2], "Numbers of ranks.")
@list_option("--size", "sizes", ByteSize(), contenders.SIZES, "Sizes of a rank's largest array, such as 8,64K,1M.")
@click.option("--turns", type=click.IntRange(1), default=9, help="Turns of each checkout in each cell.")
def compare_command(
    checkout: str, paths: list[str], ops: list[str], rank_counts: list[int], sizes: list[int], turns: int
) -> None:
    """Time this checkout and another in turns, to see what a change costs. Build the other's modules in place first."""
    for path, ranks in itertools.product(paths, rank_counts):
        pair = PATHS[path], dataclasses.replace(PATHS[path], name="other", checkout=checkout)
        with speed.joined_jobs(pair, ranks, set()) as jobs:
            for op, nbytes in itertools.product(ops, sizes):
                result = speed.measure(jobs, Cell(op, "float32", ranks, nbytes), turns, turn_s=0.06)
                _refuse_wrong_results([result])
                ours_us, theirs_us = (result.figures[each.name].median_us for each in pair)
                click.echo(
                    f"{path}, {ranks} ranks, {op}, {report.size_text(nbytes)}: {ours_us:,.1f} µs here, "
                    f"{theirs_us:,.1f} µs there: {ours_us / theirs_us - 1:+.0%}"
                )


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
@paths_option(contenders.OVERLAP_TARGETS)
@list_option("--size", "sizes", ByteSize(), contenders.OVERLAP_SIZES, "Sizes of a rank's array.")
@click.option("--turns", type=click.IntRange(1), default=9, help="Calls of each kind.")
def overlap_command(paths: list[str], sizes: list[int], turns: int) -> None:
    """Measure how much of a queued all-reduce on 2 ranks is done while both callers run Python code."""
    for path in paths:
        with job.started(PATHS[path], 2) as started:
            for nbytes in sizes:
                worst = overlap.measure(started, nbytes, turns)
                refuse_wrong([] if worst.correct else [path])
                click.echo(
                    f"{path}, {report.size_text(nbytes)}: {worst.alone_s * 1000:.1f} ms alone, and "
                    f"{worst.left_s * 1000:.1f} ms left after being busy: {worst.share:.0%} overlaps"
                )


@click.command("floors")
@json_option
def floors_command(as_json: bool) -> None:
    """Measure what no library can beat here: a cache line's round trip, copies, context switches and bare TCP."""
    with floors.built() as program:
        measured = floors.measure(program)
    if as_json:
        click.echo(json.dumps(measured, default=dataclasses.asdict, indent=2))
        return
    rows = [
        [
            f"{each.name}, {report.size_text(each.nbytes)}" if each.nbytes else each.name,
            f"{each.time_ns / 1000:,.3f}",
            f"{each.nbytes / each.time_ns:.1f}" if each.nbytes >= contenders.KIB else "",
        ]
        for each in measured
    ]
    click.echo(report.markdown_table(["Floor", "median µs", "GB/s"], rows))
