"""Harmless events: after them, no rank may see any error, and the epoch must be the same."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from benchmarks.hosts import Host
from benchmarks.timing import cpu_s_of
from chaos import ChaosError
from chaos.connections import Connection, Connections
from chaos.job import Job, Slot
from chaos.rank import HANDLED_SIGNAL

GROUP = "harmless events"
_DRAWS = 16
# Of `liveness_timeout`. The rest is left for the machine's own delays.
_SILENCE_SHARE_MAX = 0.6
_STARVED_RUN_S = 0.05
# Time for a timer that expired during an event to do its harm.
_AFTERMATH_S = 0.5
_MID_CALL_SHARE = 0.7
# An outage holds up every call, so only the other volleys have resets of idle links and of flowing data.
_OUTAGE_VOLLEY_SHARE = 0.5
_STARVE, _RESET, _OUTAGE = "starve", "reset", "outage"

# A connection, and the host's table through which to destroy it.
Aim = tuple[Connections, Connection]


def _beyond_timeout_s(job: Job) -> float:
    return job.dice.uniform(1.1, 1.6) * job.liveness_timeout_s


async def _pause_job(job: Job, slots: list[Slot]) -> None:
    processes = [process for slot in slots for process in slot.processes]
    for number, duration_s in ((signal.SIGSTOP, _beyond_timeout_s(job)), (signal.SIGCONT, 0)):
        spread_s = job.dice.choice([0, 0.02, 0.2]) * job.liveness_timeout_s
        for process in job.dice.sample(processes, len(processes)):
            process.signal(number)
            await asyncio.sleep(job.dice.uniform(0, spread_s / len(processes)))
        await asyncio.sleep(duration_s)


async def _freeze_briefly(job: Job, slots: list[Slot]) -> None:
    process = job.dice.choice(slots[0].processes)
    process.signal(signal.SIGSTOP)
    await asyncio.sleep(job.dice.uniform(0.1, _SILENCE_SHARE_MAX) * job.liveness_timeout_s)
    process.signal(signal.SIGCONT)


async def _starve(job: Job, slots: list[Slot]) -> None:
    """Lets a process run only in short turns, as a tight CPU quota does. Unlike a busy neighbour, it costs nothing."""
    process, end_s = job.dice.choice(slots[0].processes), time.monotonic() + _beyond_timeout_s(job)
    while time.monotonic() < end_s:
        process.signal(signal.SIGSTOP)
        await asyncio.sleep(job.dice.uniform(0.05, 0.25) * job.liveness_timeout_s)
        turn_end_cpu_s = cpu_s_of(process.pid) + _STARVED_RUN_S
        process.signal(signal.SIGCONT)
        await asyncio.sleep(_STARVED_RUN_S)
        # On a busy machine it may not have had its turn yet, and would in effect be frozen for good.
        while cpu_s_of(process.pid) < turn_end_cpu_s and process.wants_core():
            await asyncio.sleep(_STARVED_RUN_S)


async def _have_client(job: Job, slot: Slot, action: str, duration_s: float) -> None:
    before = slot.did[action]
    slot.order(action, duration_s)
    await job.until(lambda: slot.did[action] > before)


async def _hold_gil(job: Job, slots: list[Slot]) -> None:
    await _have_client(job, slots[0], "hold_gil", _beyond_timeout_s(job))


async def _fork(job: Job, slots: list[Slot]) -> None:
    await _have_client(job, slots[0], "fork", job.dice.choice([0, 0.1, 1]))


async def _send_signals(job: Job, slots: list[Slot]) -> None:
    (slot,) = slots
    before = slot.did["handle_signal"]
    for _ in range(job.dice.randint(1, 5)):
        slot.client.signal(HANDLED_SIGNAL)
        await asyncio.sleep(job.dice.uniform(0, 0.01))
    await job.until(lambda: slot.did["handle_signal"] > before)


async def _reset(job: Job, slots: list[Slot], choose: Callable[[Job, Slot], list[Aim]], name: str) -> None:
    """It comes with the volley's other events, or as the ranks dial again after those, or when all is quiet."""
    dice = job.dice
    await asyncio.sleep(dice.choice([0, 0.03, 0.5]) * dice.random())
    aims = choose(job, slots[0])
    if dice.random() < _MID_CALL_SHARE:
        job.work()
        await asyncio.sleep(dice.uniform(0, 0.003))
    if destroyed := [connection for table, connection in aims if table.destroy(connection)]:
        job.count(GROUP, name, slots)
        job.counts.update(f"connections destroyed: {job.port_kind(connection)}" for connection in destroyed)
        job.note(", ".join(f"{near.address}:{near.port} to {far.address}:{far.port}" for near, far, *_ in destroyed))


def _all_of_host(job: Job, host: Host) -> list[Aim]:
    table = job.connections[host]
    return [(table, connection) for connection in table.established() if job.may_be_reset(connection)]


def _one(job: Job, slot: Slot) -> list[Aim]:
    """Most connections are to control ports, so the kind is drawn first."""
    aims = _all_of_host(job, slot.host)
    kind = job.dice.choice(sorted({job.port_kind(connection) for _, connection in aims}) or [""])
    aims = [aim for aim in aims if job.port_kind(aim[1]) == kind]
    return job.dice.sample(aims, min(len(aims), 1))


def _several(job: Job, slot: Slot) -> list[Aim]:
    aims = _all_of_host(job, slot.host)
    return job.dice.sample(aims, min(len(aims), job.dice.randint(2, 6)))


def _all(job: Job, slot: Slot) -> list[Aim]:
    """Those of the slot's host, or of the whole job. Where both ends are aimed at, the first resets the second."""
    hosts = job.dice.choice([[slot.host], job.switch.hosts])
    return [aim for host in hosts for aim in _all_of_host(job, host)]


async def _outage(job: Job, begin: Callable[[], None], end: Callable[[], None]) -> None:
    start_s = time.monotonic()
    begin()
    job.work()
    await asyncio.sleep(start_s + job.dice.uniform(0.1, _SILENCE_SHARE_MAX) * job.liveness_timeout_s - time.monotonic())
    end()
    # A rank that missed the end of the outage would raise its false alarm by then.
    await asyncio.sleep(start_s + job.liveness_timeout_s - time.monotonic())


async def _take_link_down(job: Job, slots: list[Slot]) -> None:
    await _outage(job, slots[0].host.unplug, slots[0].host.plug_in)


async def _drop_packets(job: Job, slots: list[Slot]) -> None:
    await _outage(job, partial(job.switch.cut_off, slots[0].host), partial(job.switch.connect, slots[0].host))


class Harmless(NamedTuple):
    name: str
    # What `--only` calls it.
    kind: str
    weight: float
    # Two events that use the same thing never meet at one slot in one volley. Silences would add up to a fault.
    uses: str
    # Brings it about, and returns when it is over.
    happen: Callable[[Job, list[Slot]], Awaitable[None]]
    # The slots that it touches if it is aimed at one.
    reach: Callable[[Job, Slot], list[Slot]] = lambda job, slot: [slot]


def _reset_event(name: str, weight: float, choose: Callable[[Job, Slot], list[Aim]]) -> Harmless:
    return Harmless(name, _RESET, weight, name, partial(_reset, choose=choose, name=name))


EVENTS = (
    Harmless("whole job paused", "pause", 6, "silence", _pause_job, lambda job, slot: job.slots),
    Harmless("frozen briefly", "freeze", 3, "silence", _freeze_briefly),
    Harmless("starved", _STARVE, 2, "silence", _starve),
    Harmless("GIL held", "gil", 1.5, "GIL", _hold_gil),
    Harmless("forked", "fork", 1.5, "child", _fork),
    Harmless("signalled", "signal", 1.5, "handler", _send_signals),
    _reset_event("one connection reset", 2, _one),
    _reset_event("several connections reset", 1, _several),
    _reset_event("all connections reset", 0.5, _all),
    Harmless("link down", _OUTAGE, 1.5, "silence", _take_link_down, Job.neighbours),
    Harmless("packets dropped", _OUTAGE, 1.5, "silence", _drop_packets, Job.neighbours),
)
KINDS = tuple(dict.fromkeys(event.kind for event in EVENTS))


async def volley(job: Job, kinds: Sequence[str]) -> None:
    """Harmless events of those kinds, which overlap one another and the ranks' calls."""
    dice, epoch, allowed = job.dice, job.epoch, [event for event in EVENTS if event.kind in kinds]
    if dice.random() >= _OUTAGE_VOLLEY_SHARE:
        allowed = [event for event in allowed if event.kind != _OUTAGE] or allowed
    used: set[tuple[str, Slot]] = set()
    begun: set[str] = set()
    async with asyncio.TaskGroup() as events:
        for event in dice.choices(allowed, [event.weight for event in allowed], k=_DRAWS):
            slots = event.reach(job, dice.choice(job.slots))
            # A starved rank's silence would add to that of an outage at any host.
            is_too_silent = begun | {event.kind} >= {_STARVE, _OUTAGE}
            if used.isdisjoint(uses := {(event.uses, slot) for slot in slots}) and not is_too_silent:
                used |= uses
                begun.add(event.kind)
                if event.kind != _RESET:  # A reset picks its own moment, and counts only if it hits.
                    job.work()
                    await asyncio.sleep(dice.uniform(0, 0.005))
                    job.count(GROUP, event.name, slots)
                events.create_task(event.happen(job, slots))
    await asyncio.sleep(_AFTERMATH_S)
    await job.settle()
    if job.epoch != epoch:
        raise ChaosError(f"harmless events took the job from epoch {epoch} to {job.epoch}")
    if begun & {_RESET, _OUTAGE}:
        await job.count_retries()
