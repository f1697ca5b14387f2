"""`hcomm status`: shows what each rank is doing, and which ranks it is waiting for."""

import dataclasses
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import click
from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from hcomm.cli.stragglers import STRAGGLER_CALLS, Straggler, find_straggler
from hcomm.cli.survey import Target, ask, target_options
from hcomm.cli.waits import Deadlock, find_deadlock, find_holders
from hcomm_proto.errors import name_ranks, printable
from hcomm_proto.limits import RECORDS_MAX
from hcomm_proto.v1.peer_pb2 import StreamReport
from hcomm_proto.v1.status_pb2 import RankStatus, StatusRequest

_SHOWN_TRANSFERS_MAX = 4
_ABSENT_STATES = {RankStatus.SILENT: "silent", RankStatus.LEFT: "left", RankStatus.LOST: "lost"}
_NO_STACKS = {
    "silent": "it does not answer: it is frozen or cut off, or holds its GIL",
    "left": "it has left",
    "lost": "it was lost",
}


@dataclass
class Activity:
    """What one stream of a rank is doing. If `stream` is None, it is an unfinished send or receive."""

    stream: str | None
    started: int | None
    finished: int | None
    call: str | None
    waiting_for: list[int]
    waited_s: float


@dataclass
class Stack:
    """Where one thread is. Its innermost frame is last, and `omitted_frames` outer ones are left out."""

    thread: str
    frames: list[str]
    omitted_frames: int


@dataclass
class Rank:
    rank: int
    host: str
    pid: int
    state: str
    reason: str | None
    activities: list[Activity]
    # With --stacks: the stacks and the number left out, or why there are none.
    stacks: list[Stack] | None = None
    omitted_stacks: int = 0
    no_stacks_because: str | None = None


@dataclass
class Communicator:
    name: str
    size: int
    ranks: list[Rank]
    # Ranks that others wait for, and that wait for nobody.
    held_up_by: list[int]
    straggler: Straggler | None
    deadlock: Deadlock | None


@click.command()
@target_options
@click.option("--watch", is_flag=True, help="Keep it up to date until Ctrl-C.")
@click.option("--interval", type=click.FloatRange(0.1, 3600), default=1.0, help="Seconds between updates.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, one line for each update.")
@click.option("--stacks", is_flag=True, help="Show the Python stack of each thread of each rank.")
def status(
    daemon: str | None, pid: int | None, name: str | None, watch: bool, interval: float, as_json: bool, stacks: bool
) -> None:
    """Show every rank's state, who waits for whom, any deadlock, and the usual straggler."""
    question = StatusRequest(latest_calls=STRAGGLER_CALLS, latest_transfers=RECORDS_MAX, threads=True, stacks=stacks)
    console = Console()
    if not console.is_terminal:
        console.width = 200
    redraws = watch and console.is_terminal and not as_json
    with suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False) if redraws else nullcontext() as live:
        while True:
            comms = [summarise(ranks, with_stacks=stacks) for ranks in ask(Target(daemon, pid, name), question)]
            if as_json:
                click.echo(json.dumps({"communicators": comms}, default=dataclasses.asdict))
            elif live:
                live.update(_render(comms), refresh=True)
            else:
                console.print(_render(comms))
            if not watch:
                return
            time.sleep(interval)


def summarise(statuses: Sequence[RankStatus], *, with_stacks: bool = False) -> Communicator:
    ranks = [_with_stacks(_rank(each), each) if with_stacks else _rank(each) for each in statuses]
    findings = find_holders(statuses), find_straggler(statuses), find_deadlock(statuses)
    return Communicator(statuses[0].comm_name, len(ranks), ranks, *findings)


def _rank(status: RankStatus) -> Rank:
    report = status.report
    activities = [_activity(stream) for stream in report.streams]
    for wait in report.unfinished_transfers[:_SHOWN_TRANSFERS_MAX] or [report.transfer] * report.HasField("transfer"):
        activities.append(Activity(None, None, None, wait.description, list(wait.waiting_for), wait.waited))
    if status.presence in _ABSENT_STATES:
        state = _ABSENT_STATES[status.presence]
    elif report.error:
        state = "suspended" if report.is_suspended else "broken"
    elif report.HasField("transfer") or any(activity.waiting_for for activity in activities):
        state = "waiting"
    else:
        state = "running" if any(activity.call for activity in activities) else "idle"
    reason = status.reason or (report.error if state in ("broken", "suspended") else None)
    return Rank(status.rank, status.host_name, status.pid, state, reason, activities)


def _with_stacks(rank: Rank, status: RankStatus) -> Rank:
    threads = status.report.threads
    if status.presence != RankStatus.PRESENT or threads.unknown_because:
        return dataclasses.replace(rank, no_stacks_because=_NO_STACKS.get(rank.state, threads.unknown_because))
    stacks = [Stack(stack.thread, list(stack.frames), stack.omitted_count) for stack in threads.stacks]
    count = threads.blocked_count + threads.awaiting_count + threads.other_count
    return dataclasses.replace(rank, stacks=stacks, omitted_stacks=max(count - len(stacks), 0))


def _activity(stream: StreamReport) -> Activity:
    call = stream.calls[-1].description if stream.calls and not stream.calls[-1].end_ns else None
    return Activity(stream.name, stream.started, stream.finished, call, list(stream.waiting_for), stream.waited)


def _render(comms: Sequence[Communicator]) -> Group:
    if not comms:
        return Group(Text("No communicator is open here. For one elsewhere, give --daemon."))
    return Group(*(Group(_table(comm), *map(_text, [*_remarks(comm), *_stack_lines(comm)])) for comm in comms))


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
    elif not remarks:
        remarks += [f"Suspended: {rank.reason}" for rank in comm.ranks if rank.state == "suspended"][:1]
    if deadlock := comm.deadlock:
        cycle = f"{name_ranks(deadlock.ranks)} {'wait for each other' if deadlock.ranks[1:] else 'waits for itself'}"
        hopes = deadlock.ranks_with_other_threads
        unless = f", unless another thread of {name_ranks(hopes)} makes the missing call" if hopes else ""
        remarks.append(f"Deadlock{unless}: {cycle}.")
    if comm.held_up_by:
        remarks.append(f"Held up by {name_ranks(comm.held_up_by)}.")
    if slow := comm.straggler:
        remarks.append(
            f"Usual straggler: rank {slow.rank}, last to {slow.last_in_calls} of {slow.of_calls} recent calls, "
            f"by {slow.mean_delay_s * 1000:.1f} ms on average."
        )
    return [*remarks, ""]


def _stack_lines(comm: Communicator) -> Iterator[str]:
    for rank in comm.ranks:
        if rank.no_stacks_because:
            yield from (f"Rank {rank.rank} has no stack to show, since {rank.no_stacks_because}.", "")
        for stack in rank.stacks or ():
            yield f"Rank {rank.rank}, {stack.thread}:"
            if stack.omitted_frames:
                yield f"  ({stack.omitted_frames} outer frames)"
            yield from (*(f"  {frame}" for frame in stack.frames), "")
        if rank.omitted_stacks:
            yield from (f"Rank {rank.rank} has {rank.omitted_stacks} more threads.", "")


def _text(words: str) -> Text:
    """Text to show as it is. It may come from another rank, so markup and terminal codes in it have no effect."""
    return Text(printable(words))
