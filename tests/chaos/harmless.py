"""Harmless events: after them, no rank may see any error, and the epoch must be the same."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from chaos import ChaosError
from chaos.job import Job, Slot
from chaos.rank import HANDLED_SIGNAL

GROUP = "harmless events"
_DRAWS = 16
# Of `liveness_timeout`. The rest is left for the machine's own delays.
_SILENCE_SHARE_MAX = 0.6
_STARVED_RUN_S = 0.05
# Time for a timer that expired during an event to do its harm.
_AFTERMATH_S = 0.5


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
        process.signal(signal.SIGCONT)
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


class Harmless(NamedTuple):
    name: str
    weight: float
    # Two events that use the same thing never meet at one slot in one volley. Silences would add up to a fault.
    uses: str
    # Brings it about, and returns when it is over.
    happen: Callable[[Job, list[Slot]], Awaitable[None]]
    # The slots that it touches if it is aimed at one.
    reach: Callable[[Job, Slot], list[Slot]] = lambda job, slot: [slot]


EVENTS = (
    Harmless("whole job paused", 4, "silence", _pause_job, lambda job, slot: job.slots),
    Harmless("frozen briefly", 3, "silence", _freeze_briefly),
    Harmless("starved", 2, "silence", _starve),
    Harmless("GIL held", 1.5, "GIL", _hold_gil),
    Harmless("forked", 1.5, "child", _fork),
    Harmless("signalled", 1.5, "handler", _send_signals),
)


async def volley(job: Job) -> None:
    """Harmless events that overlap one another and the ranks' calls."""
    dice, epoch = job.dice, job.epoch
    used: set[tuple[str, Slot]] = set()
    async with asyncio.TaskGroup() as events:
        for event in dice.choices(EVENTS, [event.weight for event in EVENTS], k=_DRAWS):
            slots = event.reach(job, dice.choice(job.slots))
            if used.isdisjoint(uses := {(event.uses, slot) for slot in slots}):
                used |= uses
                job.work()
                await asyncio.sleep(dice.uniform(0, 0.005))
                job.count(GROUP, event.name, slots)
                events.create_task(event.happen(job, slots))
    await asyncio.sleep(_AFTERMATH_S)
    await job.settle()
    if job.epoch != epoch:
        raise ChaosError(f"harmless events took the job from epoch {epoch} to {job.epoch}")
