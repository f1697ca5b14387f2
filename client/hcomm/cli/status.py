"""`hcomm status`: shows what each rank is doing, and which ranks it is waiting for."""

import collections
import dataclasses
import json
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import click
from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from hcomm.cli.survey import Target, ask, target_options
from hcomm_proto.errors import name_ranks, printable
from hcomm_proto.v1.peer_pb2 import StreamReport
from hcomm_proto.v1.status_pb2 import RankStatus

STRAGGLER_CALLS = 64
_STRAGGLER_CALLS_MIN = 3
_STRAGGLER_DELAY_S_MIN = 0.001
# No rank can finish one of these before all have begun it.
_SYNCHRONISING_PREFIXES = ("all_", "barrier", "reduce_scatter")
_ABSENT_STATES = {RankStatus.SILENT: "silent", RankStatus.LEFT: "left", RankStatus.LOST: "lost"}


@dataclass
class Activity:
    """What one stream of a rank is doing. If `stream` is None, it is the rank's oldest unfinished send or receive."""

    stream: str | None
    started: int | None
    finished: int | None
    call: str | None
    waiting_for: list[int]
    waited_s: float


@dataclass
class Rank:
    rank: int
    host: str
    pid: int
    state: str
    reason: str | None
    activities: list[Activity]


@dataclass
class Straggler:
    """The rank that was last to arrive in `last_in_calls` of `of_calls` recent calls."""

    rank: int
    last_in_calls: int
    of_calls: int
    mean_delay_s: float


@dataclass
class Communicator:
    name: str
    size: int
    ranks: list[Rank]
    # Ranks that others wait for, and that wait for nobody.
    held_up_by: list[int]
    straggler: Straggler | None


@click.command()
@target_options
@click.option("--watch", is_flag=True, help="Keep it up to date until Ctrl-C.")
@click.option("--interval", type=click.FloatRange(0.1, 3600), default=1.0, help="Seconds between updates.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, one line for each update.")
def status(daemon: str | None, pid: int | None, name: str | None, watch: bool, interval: float, as_json: bool) -> None:
    """Show every rank's state, who waits for whom, and the usual straggler."""
    console = Console()
    if not console.is_terminal:
        console.width = 200
    redraws = watch and console.is_terminal and not as_json
    with suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False) if redraws else nullcontext() as live:
        while True:
            comms = [summarise(ranks) for ranks in ask(Target(daemon, pid, name), STRAGGLER_CALLS)]
            if as_json:
                click.echo(json.dumps({"communicators": comms}, default=dataclasses.asdict))
            elif live:
                live.update(_render(comms), refresh=True)
            else:
                console.print(_render(comms))
            if not watch:
                return
            time.sleep(interval)


def summarise(statuses: Sequence[RankStatus]) -> Communicator:
    ranks = [_rank(each) for each in statuses]
    awaited = {peer for rank in ranks for activity in rank.activities for peer in activity.waiting_for}
    held_up_by = [rank.rank for rank in ranks if rank.rank in awaited and rank.state != "waiting"]
    return Communicator(statuses[0].comm_name, len(ranks), ranks, held_up_by, find_straggler(statuses))


def find_straggler(statuses: Sequence[RankStatus]) -> Straggler | None:
    """The rank that usually arrives last at collectives, if there is one.

    The last rank to arrive spends the least time in the call, so comparing durations needs no common clock.
    """
    present = [each for each in statuses if each.presence == RankStatus.PRESENT]
    durations_ns: dict[tuple[str, int], collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for each in present:
        for stream in each.report.streams:
            for call in stream.calls:
                if call.end_ns and call.algorithm and call.description.startswith(_SYNCHRONISING_PREFIXES):
                    durations_ns[stream.name, call.sequence][each.rank] += call.end_ns - call.start_ns
    shared = [by_rank.most_common() for by_rank in durations_ns.values() if len(by_rank) == len(present) > 1]
    delays_s: dict[int, list[float]] = collections.defaultdict(list)
    for *_, (_, runner_up_ns), (last_rank, shortest_ns) in shared:
        if (delay_s := (runner_up_ns - shortest_ns) / 1e9) >= _STRAGGLER_DELAY_S_MIN:
            delays_s[last_rank].append(delay_s)
    for rank, own in delays_s.items():
        if len(own) >= _STRAGGLER_CALLS_MIN and 2 * len(own) > sum(map(len, delays_s.values())):
            return Straggler(rank, len(own), len(shared), sum(own) / len(own))
    return None


def _rank(status: RankStatus) -> Rank:
    report = status.report
    activities = [_activity(stream) for stream in report.streams]
    if report.HasField("transfer"):
        wait = report.transfer
        activities.append(Activity(None, None, None, wait.description, list(wait.waiting_for), wait.waited))
    if status.presence in _ABSENT_STATES:
        state = _ABSENT_STATES[status.presence]
    elif report.error:
        state = "broken"
    elif report.HasField("transfer") or any(activity.waiting_for for activity in activities):
        state = "waiting"
    else:
        state = "running" if any(activity.call for activity in activities) else "idle"
    reason = status.reason or (report.error if state == "broken" else None)
    return Rank(status.rank, status.host_name, status.pid, state, reason, activities)


def _activity(stream: StreamReport) -> Activity:
    call = stream.calls[-1].description if stream.calls and not stream.calls[-1].end_ns else None
    return Activity(stream.name, stream.started, stream.finished, call, list(stream.waiting_for), stream.waited)


def _render(comms: Sequence[Communicator]) -> Group:
    if not comms:
        return Group(Text("No communicator is open here. For one elsewhere, give --daemon."))
    return Group(*(Group(_table(comm), *map(_text, _remarks(comm))) for comm in comms))


def _table(comm: Communicator) -> Table:
    headings = ("rank", "host", "pid", "state", "stream", "done", "call", "waits for", "for")
    table = Table(*headings, title=_text(f"{comm.name}: {comm.size} ranks"), title_justify="left", box=box.SIMPLE_HEAD)
    for rank in comm.ranks:
        who = [str(rank.rank), rank.host, str(rank.pid), rank.state]
        for cells in [_cells(activity, rank.state) for activity in rank.activities] or [[]]:
            table.add_row(*map(_text, who + cells))
            who = [""] * len(who)
    return table


def _cells(activity: Activity, state: str) -> list[str]:
    return [
        activity.stream or "",
        "" if activity.finished is None else str(activity.finished),
        activity.call or "",
        name_ranks(activity.waiting_for) if activity.waiting_for else "",
        f"{activity.waited_s:.1f} s" if activity.call and state in ("waiting", "running") else "",
    ]


def _remarks(comm: Communicator) -> list[str]:
    remarks = [f"Rank {rank.rank} was lost: {rank.reason}" for rank in comm.ranks if rank.state == "lost"]
    errors = [rank.reason for rank in comm.ranks if rank.state == "broken" and rank.reason]
    if errors and not remarks:
        remarks += f"Broken: {errors[0]}".splitlines()
    if comm.held_up_by:
        remarks.append(f"Held up by {name_ranks(comm.held_up_by)}.")
    if slow := comm.straggler:
        remarks.append(
            f"Usual straggler: rank {slow.rank}, last to {slow.last_in_calls} of {slow.of_calls} recent calls, "
            f"by {slow.mean_delay_s * 1000:.1f} ms on average."
        )
    return [*remarks, ""]


def _text(words: str) -> Text:
    """Text to show as it is. It may come from another rank, so markup and terminal codes in it have no effect."""
    return Text(printable(words))
