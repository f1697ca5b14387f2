"""Strikes running jobs with faults and harmless events, and checks every result and every error. It needs root."""

import collections
import math
import multiprocessing
import multiprocessing.connection
import signal
import time

import click

from benchmarks.options import list_option
from chaos import faults, harmless
from chaos.job import RANKS_DEFAULT, RANKS_MIN, Shape
from chaos.run import FAILURES, Goal, Run, cpu_key

_DEFAULT_S = 1800
_REPORT_PAUSE_S = 60
_OTHER_GROUPS = "connections destroyed", "connections replaced", "right results", "links seen", "also"


def report(counts: collections.Counter[str], elapsed_s: float) -> None:
    """Counts are named "group" or "group: kind"."""
    click.echo(f"After {elapsed_s:,.0f} s: {counts['epochs']:,} epochs, and {counts[FAILURES]} failures")
    for group in (faults.GROUP, harmless.GROUP, *_OTHER_GROUPS):
        kinds = [f"{n:,} {key.partition(': ')[2]}" for key, n in sorted(counts.items()) if key.startswith(f"{group}: ")]
        total = f"{counts[group]:,} " if counts[group] else ""
        cost = f" at {counts[cpu_key(group)] / counts[group]:.3f} CPU-s each" if counts[cpu_key(group)] else ""
        if kinds:
            click.echo(f"  {total}{group}{cost}: {', '.join(kinds)}")


def run_jobs(shape: Shape, goal: Goal, seeds: range) -> bool:
    """Runs each job from a process of its own. Returns whether all passed."""
    context, start_s = multiprocessing.get_context("fork"), time.monotonic()
    running, counts = {}, {}

    def stop(*_: object) -> None:
        for process in running.values():
            process.terminate()

    for seed in seeds:
        ours, theirs = context.Pipe(duplex=False)
        running[ours] = context.Process(target=Run(shape, goal.share(len(seeds)), seed, theirs).main)
        running[ours].start()
        theirs.close()
    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    report_s, has_failed = start_s + _REPORT_PAUSE_S, False
    while running:
        for connection in multiprocessing.connection.wait(list(running), report_s - time.monotonic()):
            try:
                message = connection.recv()
            except EOFError:
                (process := running.pop(connection)).join()
                has_failed |= bool(process.exitcode)
            else:
                if isinstance(message, str):
                    click.echo(message)
                else:
                    counts[connection] = message
                    has_failed |= bool(message[FAILURES])
            if has_failed and not goal.keeps_going:
                stop()
        if time.monotonic() >= report_s or not running:
            report(sum(counts.values(), collections.Counter()), time.monotonic() - start_s)
            report_s += _REPORT_PAUSE_S
    return not has_failed


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--faults", "fault_count", type=click.IntRange(1), help="Run until this many faults, in all jobs.")
@click.option("--harmless", "harmless_count", type=click.IntRange(1), help="And until this many harmless events.")
@list_option("--only", "kinds", click.Choice(harmless.KINDS), harmless.KINDS, "The kinds of harmless event to use.")
@click.option("--seconds", type=click.FloatRange(1, 86400), help=f"Stop by then.  [with no count: {_DEFAULT_S}]")
@click.option("--jobs", type=click.IntRange(1, 64), default=1, help="How many independent jobs run at once.")
@click.option("--ranks", type=click.IntRange(RANKS_MIN, 32), default=RANKS_DEFAULT, help="The size of each job.")
@click.option(
    "--liveness-timeout",
    type=click.FloatRange(1, 60),
    default=3.0,
    help="In seconds. The machine must never keep a process waiting for more than a third of it.",
)
@click.option("--embedded", is_flag=True, help="Use no separate daemons, which costs less.")
@click.option("--tls", "has_tls", is_flag=True, help="Encrypt all that crosses the network. It needs `openssl`.")
@click.option("--seed", type=int, default=1, help="The first job's. It decides the events, though not their races.")
@click.option("--keep-going", is_flag=True, help="Replace a job that fails, and do not stop the others.")
def main(
    fault_count: int | None,
    harmless_count: int | None,
    kinds: list[str],
    seconds: float | None,
    jobs: int,
    ranks: int,
    liveness_timeout: float,
    embedded: bool,
    has_tls: bool,
    seed: int,
    keep_going: bool,
) -> None:
    counts = {group: n for group, n in ((faults.GROUP, fault_count), (harmless.GROUP, harmless_count)) if n}
    goal = Goal(counts, time.monotonic() + (seconds or (math.inf if counts else _DEFAULT_S)), keep_going, kinds)
    if not run_jobs(Shape(ranks, liveness_timeout, has_tls, has_daemons=not embedded), goal, range(seed, seed + jobs)):
        raise click.ClickException("the run failed, as shown above")
    click.echo("No hang, wrong result, wrong name, false alarm or growth")


if __name__ == "__main__":
    main()
