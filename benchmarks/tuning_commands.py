"""The commands for tuning the engine: the targets, their tables for the manual, and the choice of algorithm."""

import time
from pathlib import Path

import click

from benchmarks import algorithms, contenders, floors, job, speed, target_tables, targets
from benchmarks.contenders import GROUPS, MAIN_GROUPS, OVERLAP_SIZES, OVERLAP_TARGETS, PATHS, Cell
from benchmarks.options import CommaList, list_option, refuse_wrong, require_installed
from benchmarks.targets import OVERLAP_GROUP
from hcomm.cli.bench import ByteSize
from hcomm_proto.limits import BUFFER_BYTES_MIN
from hcomm_proto.ops import Op

_GROUP_NAMES = [*GROUPS, OVERLAP_GROUP]
_USUAL_GROUPS = [*MAIN_GROUPS, OVERLAP_GROUP]
_HCOMM_PATHS = [name for name, path in PATHS.items() if path.library == "hcomm"]
_ALGORITHM_SIZES = ["8", "1K", "8K", "64K", "256K", "1M", "4M", "16M"]
_USUAL_TURNS = f"[default: {targets.TURNS}, or {targets.LONG_TURNS} long ones]"
_SECONDS = click.FloatRange(0.001)


@click.command("targets")
@list_option("--group", "groups", click.Choice(_GROUP_NAMES), _USUAL_GROUPS, f"Of {', '.join(_GROUP_NAMES)}.")
@click.option("--path", "paths", type=CommaList(click.Choice(list(PATHS))), help="Only the cells of these paths.")
@click.option("--ranks", "rank_counts", type=CommaList(click.INT), help="Only the cells of these numbers of ranks.")
@click.option("--size", "sizes", type=CommaList(ByteSize()), help="Only the cells of these sizes. A barrier's is 0.")
@click.option("--turns", type=click.IntRange(1), help=f"Turns of each contender in each cell.  {_USUAL_TURNS}")
@click.option("--turn-seconds", type=_SECONDS, default=0.02, help="Time to fill with calls in a turn.")
@click.option("--save", type=click.Path(dir_okay=False, path_type=Path), help="[default: build/bench/TIME.json]")
def targets_command(
    groups: list[str],
    paths: list[str] | None,
    rank_counts: list[int] | None,
    sizes: list[int] | None,
    turns: int | None,
    turn_seconds: float,
    save: Path | None,
) -> None:
    """Measure the cells that have targets, give a verdict on each, and save them as JSON.

    A cell reads: the peer's time / ours = the ratio, the verdict, the target.
    """

    def is_wanted(path: str, ranks: int, nbytes: int) -> bool:
        return path in (paths or [path]) and ranks in (rank_counts or [ranks]) and nbytes in (sizes or [nbytes])

    chosen: dict[int, dict[str, list[contenders.Target]]] = {}  # By ranks first, so that each job starts only once.
    for group in groups:
        for each in GROUPS.get(group, []):
            if is_wanted(each.path, each.cell.ranks, each.cell.nbytes):
                chosen.setdefault(each.cell.ranks, {}).setdefault(group, []).append(each)
    needed = {ranks: targets.contenders_for(t for each in chosen[ranks].values() for t in each) for ranks in chosen}
    overlap_cells = [(path, nbytes) for path in OVERLAP_TARGETS for nbytes in OVERLAP_SIZES]
    overlap_cells = [cell for cell in overlap_cells if OVERLAP_GROUP in groups and is_wanted(cell[0], 2, cell[1])]
    if overlap_cells:
        needed[2] = list(dict.fromkeys([*needed.get(2, []), *(PATHS[path] for path, _ in overlap_cells)]))
    if not needed:
        raise click.UsageError("No cell of those groups has that path, number of ranks and size.")
    require_installed((each for some in needed.values() for each in some), "Use `make bench-targets`.")

    run, versions, start_s = targets.Run(), set(), time.monotonic()
    save = save or Path("build", "bench", f"{time.strftime('%Y%m%d-%H%M%S')}.json")
    with floors.built() as program:
        for ranks in sorted(needed):
            with speed.joined_jobs(needed[ranks], ranks, versions) as jobs:
                for group, each in chosen.get(ranks, {}).items():
                    outcomes = list(targets.measure(group, each, jobs, program, turns, turn_seconds))
                    click.echo(target_tables.verdict_table(outcomes))
                    run.outcomes += outcomes
                if ranks == 2 and overlap_cells:
                    job_of = {each.contender.name: each for each in jobs}
                    run.overlaps = [targets.measure_overlap(job_of[path], size, turns) for path, size in overlap_cells]
                    click.echo(target_tables.overlap_verdict_table(run.overlaps))
            run.libraries = sorted(versions)
            run.save(save)
    judged = [*run.outcomes, *(each for each in run.overlaps if each.target)]
    click.echo("; ".join([run.machine, *run.libraries]))
    click.echo(
        f"{sum(each.is_met for each in judged)} of {len(judged)} targets met, in {time.monotonic() - start_s:.0f} s. "
        f"Saved in {save}"
    )
    refuse_wrong([str(each) for each in (*run.outcomes, *run.overlaps) if not each.correct])


@click.command("merge")
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
def merge_command(files: tuple[Path, ...]) -> None:
    """Print tables for the manual from the FILES that `targets` saved, with the worst ratio of each cell."""
    runs = []
    for file in files:
        try:
            runs.append(targets.Run.load(file))
        except (ValueError, TypeError, KeyError) as error:
            raise click.UsageError(f"{file} is not a run that `targets` saved: {error}") from None
    click.echo(target_tables.merged_tables(runs), nl=False)


@click.command("algorithms")
@click.option("--op", type=click.Choice([op.value for op in Op]), default="all_reduce", help="The collective.")
@click.option("--link", "--path", "path", type=click.Choice(_HCOMM_PATHS), default="shm", help="How data moves.")
@list_option("--ranks", "rank_counts", click.IntRange(2), [2, 4], "Numbers of ranks.")
@list_option("--size", "sizes", ByteSize(), _ALGORITHM_SIZES, "Sizes of a rank's largest array.")
@click.option("--algorithm", "names", type=CommaList(click.STRING), help="Only these, or auto.  [default: all]")
@list_option(
    "--buffer-size",
    "buffer_sizes",
    ByteSize(),
    ["512K", "2M", "8M", "128M"],
    "Values of buffer_size, which bounds a round, to try with auto and with each --algorithm. 0 tries none.",
)
@click.option("--dtype", type=click.Choice(contenders.DTYPES), default="float32", help="The arrays' dtype.")
@click.option("--busy", is_flag=True, help="Run a busy process on each core, and compare means.")
@click.option("--turns", type=click.IntRange(1), default=3, help="Turns of each communicator at each size.")
@click.option("--turn-seconds", type=_SECONDS, default=0.008, help="Time to fill with calls in a turn.")
def algorithms_command(
    op: str,
    path: str,
    rank_counts: list[int],
    sizes: list[int],
    names: list[str] | None,
    buffer_sizes: list[int],
    dtype: str,
    busy: bool,
    turns: int,
    turn_seconds: float,
) -> None:
    """Time every algorithm of a collective, and several round sizes, in turns with `auto`."""
    known = algorithms.algorithms_of(op)
    forced = [name for name in names or known if name != algorithms.AUTO]
    if unknown := [name for name in forced if name not in known]:
        raise click.UsageError(f"{op} has no {', '.join(unknown)}. It has {', '.join(known)}.")
    buffer_sizes = [nbytes for nbytes in buffer_sizes if nbytes and op != Op.BARRIER]
    if any(nbytes < BUFFER_BYTES_MIN for nbytes in buffer_sizes):
        raise click.UsageError(f"A --buffer-size must be at least {BUFFER_BYTES_MIN} bytes.")
    variants = algorithms.by_algorithm(PATHS[path], op, forced)
    swept = variants if names else variants[:1]
    variants = variants + [each for variant in swept for each in algorithms.by_buffer_size(variant, buffer_sizes)]
    wrong = []
    for ranks in rank_counts:
        cells = [Cell(op, dtype, ranks, nbytes, busy) for nbytes in ([0] if op == Op.BARRIER else sizes)]
        with job.started(PATHS[path], ranks) as started:
            columns = {cell.nbytes: algorithms.measure(started, variants, cell, turns, turn_seconds) for cell in cells}
        click.echo(algorithms.table(f"{op}, {path}, {ranks} ranks: µs (rounds)", columns))
        wrong += [f"{name} in {c}" for c in cells for name, each in columns[c.nbytes].items() if not each.correct]
    refuse_wrong(wrong)
