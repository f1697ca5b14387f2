"""The benchmarks' command line."""

import json
import math
import statistics

import click

from benchmarks import contenders, ddp, extras, faults, footprint, job, recovery, rendezvous, report, tables
from benchmarks.between_hosts import hosts_command
from benchmarks.contenders import MIB, PATHS, Cell, Contender
from benchmarks.everyday import everyday_command
from benchmarks.options import choose, json_option, list_option, paths_option, refuse_wrong, verdict
from benchmarks.speed_commands import compare_command, floors_command, overlap_command, speed_command, sweep_command
from benchmarks.tuning_commands import algorithms_command, merge_command, targets_command
from hcomm.cli.bench import ByteSize


@click.group(
    commands=[
        speed_command,
        compare_command,
        sweep_command,
        overlap_command,
        floors_command,
        hosts_command,
        everyday_command,
        targets_command,
        merge_command,
        algorithms_command,
    ],
    context_settings={"show_default": True, "max_content_width": 120},
)
def main() -> None:
    """Benchmarks of hcomm. A LIST is separated by commas. A wrong result gives exit code 1."""


@main.command("join")
@paths_option(["shm", "daemons"])
@click.option("--ranks", type=click.IntRange(1), default=4, help="The number of ranks.")
@click.option("--turns", type=click.IntRange(1), default=5, help="Jobs to start for each path.")
@json_option
def join_command(paths: list[str], ranks: int, turns: int, as_json: bool) -> None:
    """Time hcomm.init() in new processes that have imported hcomm, from the first rank in to the last rank out."""
    rows = []
    for path in paths:
        join_s, first_barrier_s = [], []
        for _ in range(turns):
            with job.started(PATHS[path], ranks) as started:
                starts, joins, barriers = zip(*started.call(footprint.time_join), strict=True)
            join_s.append(max(joins) - min(starts))
            first_barrier_s.append(max(barriers) - min(starts))
        rows.append({"path": path, "ranks": ranks, "join_s": join_s, "first_barrier_s": first_barrier_s})
        if not as_json:
            median_s = statistics.median(join_s)
            met = verdict(median_s < contenders.JOIN_TARGET_S, f"{contenders.JOIN_TARGET_S:g} s")
            click.echo(
                f"{path}: {ranks} ranks join in {median_s:.3f} s{met if ranks == 4 else ''}, at worst "
                f"{max(join_s):.3f} s, and pass a first barrier at {statistics.median(first_barrier_s):.3f} s"
            )
    if as_json:
        click.echo(json.dumps(rows, indent=2))


@main.command("rendezvous")
@list_option("--ranks", "sizes", click.IntRange(1, 4096), [64, 128, 256, 512, 1024], "Numbers of members.")
@click.option("--turns", type=click.IntRange(1), default=3, help="Rendezvous of each size.")
def rendezvous_command(sizes: list[int], turns: int) -> None:
    """Time a rendezvous of simulated members, over real gRPC."""
    for each in rendezvous.measure(sizes, turns):
        click.echo(
            f"{each.size} members: {each.wall_s:.3f} s, which is {each.wall_s / each.size * 1000:.2f} ms for each; "
            f"the host's CPU time is {each.host_cpu_s / each.size * 1000:.2f} ms for each"
        )


@main.command("memory")
@paths_option(["shm", "tcp", "grpc", "daemons"])
@click.option("--ranks", type=click.IntRange(1), default=2, help="The number of ranks.")
@click.option("--size", "nbytes", type=ByteSize(), default="2112M", help="The size of each rank's array.")
@json_option
def memory_command(paths: list[str], ranks: int, nbytes: int, as_json: bool) -> None:
    """Measure the most memory that one large all-reduce adds to any process."""
    rows = []
    for path in paths:
        with job.started(PATHS[path], ranks) as started:
            growths = started.call(footprint.measure_growth, Cell("all_reduce", "float32", ranks, nbytes))
        added_bytes = max(max(growth.added_bytes) for growth in growths)
        correct = all(growth.correct for growth in growths)
        rows.append({"path": path, "ranks": ranks, "nbytes": nbytes, "added_bytes": added_bytes, "correct": correct})
        if not as_json:
            target_bytes = contenders.ADDED_MEMORY_TARGET_BYTES
            click.echo(
                f"{path}: an all-reduce of {report.size_text(nbytes)} is {'right' if correct else 'WRONG'}, and adds "
                f"{added_bytes / MIB:.1f} MiB{verdict(added_bytes < target_bytes, report.size_text(target_bytes))}"
            )
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    refuse_wrong([row["path"] for row in rows if not row["correct"]])


@main.command("faults")
@paths_option(["shm", "daemons"])
@list_option("--peer", "peers", click.Choice(["gloo", "none"]), ["gloo"], "What to compare with.")
@list_option("--fault", "names", click.Choice(list(faults.TARGETS_S)), faults.TARGETS_S, "What befalls one rank.")
@click.option("--turns", type=click.IntRange(1), default=3, help="Jobs for each cell. The slowest is reported.")
def faults_command(paths: list[str], peers: list[str], names: list[str], turns: int) -> None:
    """Time how soon the other ranks learn that one of four has failed. It needs root, for network namespaces."""
    for name in names:
        for contender in filter(lambda each: faults.applies(name, each), choose(paths, peers)):
            outcomes = [faults.measure(contender, name) for _ in range(turns)]
            delay_s, target_s = max(outcome.delay_s for outcome in outcomes), faults.TARGETS_S[name]
            events = " or ".join(sorted({event for outcome in outcomes for event in outcome.events}))
            named = "naming it" if all(outcome.names_culprit for outcome in outcomes) else "not naming it"
            is_ours = contender.library == "hcomm"
            line = f"{name}, {contender.name}: {events} in {delay_s:.3f} s"
            line += f"{verdict(delay_s < target_s, f'{target_s:g} s') * is_ours}, {named}"
            if shares := [outcome.core_share for outcome in outcomes if outcome.core_share]:
                target = faults.WAITING_CORE_SHARE_TARGET
                line += f"; waiting takes {max(shares):.1%} of a core"
                line += verdict(max(shares) < target, f"{target:.0%}") * is_ours
            click.echo(line)


@main.command("recovery")
@paths_option(["shm", "tcp", "daemons", "torch"])
@list_option("--peer", "peers", click.Choice(["gloo", "none"]), ["gloo"], "What to compare with.")
@click.option("--turns", type=click.IntRange(1), default=3, help="Jobs for each contender. The first loses rank 0.")
def recovery_command(paths: list[str], peers: list[str], turns: int) -> None:
    """Time from SIGKILL of one rank in eight to the survivors' first good all-reduce.

    On the torch path it is one DistributedDataParallel rank in four, and the time to their next finished step.
    """
    times_s: dict[Contender, list[float]] = {contender: [] for contender in choose(paths, peers)}
    for turn in range(turns):
        for contender, each in times_s.items():
            each.append(recovery.measure_s(contender, turn))
    for contender, each in times_s.items():
        target_s = recovery.TARGETS_S.get(contender.library)
        met = verdict(max(each) < target_s, f"{target_s:g} s") if target_s else ""
        name = "torch, to the next training step" if contender.library == "torch" else contender.name
        click.echo(f"{name}: {statistics.median(each):.3f} s, and at worst {max(each):.3f} s{met}")


@main.command("tables")
def tables_command() -> None:
    """Time loading rank tables of growing size."""
    for version in ("1.0", "2.0"):
        for ranks in (4096, 16384, 65536):
            load_s = tables.load_s(version, ranks)
            click.echo(f"version {version}, {ranks} ranks: {load_s:.2f} s{verdict(load_s < tables.TARGET_S, '5 s')}")


@main.command("ddp")
@list_option("--ranks", "rank_counts", click.IntRange(2), [2, 4], "Numbers of ranks.")
@click.option("--turns", type=click.IntRange(1), default=3, help="Turns of each backend.")
def ddp_command(rank_counts: list[int], turns: int) -> None:
    """Time a DistributedDataParallel step on 25 million parameters, over hcomm and over Gloo."""
    for ranks in rank_counts:
        times_s, losses = ddp.median_steps_s(choose(["torch"], ["gloo"]), ranks, turns)
        ratio = times_s["gloo"] / times_s["torch"]
        click.echo(
            f"{ranks} ranks: hcomm {times_s['torch'] * 1000:.0f} ms, Gloo {times_s['gloo'] * 1000:.0f} ms, "
            f"ratio {ratio:.2f} ({'target' if ratio >= ddp.RATIO_TARGET else 'MISSED'}: {ddp.RATIO_TARGET})"
        )
        refuse_wrong([] if math.isclose(*losses.values(), rel_tol=1e-3) else [f"training, with losses {losses}"])


@main.command("extras")
@paths_option(["shm", "tcp", "daemons"])
@click.option("--turns", type=click.IntRange(1), default=15, help="Turns of each thing that is compared.")
def extras_command(paths: list[str], turns: int) -> None:
    """Time a plan beside eager calls, and one-sided access beside memcpy or send and recv, on 2 ranks."""
    for path in paths:
        with job.started(PATHS[path], 2) as started:
            for measure in (extras.plan_times_s, extras.access_times_s):
                (baseline, baseline_s), *others = next(filter(None, started.call(measure, turns))).items()
                for name, time_s in others:
                    ratio, target = baseline_s / time_s, extras.TARGETS[baseline]
                    click.echo(
                        f"{path}: {name} {time_s * 1e6:,.0f} µs, {baseline} {baseline_s * 1e6:,.0f} µs, "
                        f"ratio {ratio:.2f} ({'target' if ratio >= target else 'MISSED'}: {target})"
                    )


if __name__ == "__main__":
    main()
