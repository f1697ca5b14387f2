"""Faults: events that cost the job a rank, and that the other ranks must name."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from chaos.blame import Fate, Strike
from chaos.job import LASTING_SLOTS, Job, Slot

GROUP = "faults"
_DRAWS = 20
# The share of bursts in which any number of ranks leave, and of those that also kill a rank as it joins.
_EXODUS_SHARE, _NEWCOMER_SHARE = 0.08, 0.3
# Newcomers are confirmed within 50 ms of their first collective. The rest is for the machine's own delays.
_CONFIRMATION_S = 0.5


async def _kill(job: Job, slots: list[Slot]) -> None:
    (slot,) = slots
    pid = slot.client.pid
    job.replace(slot)
    if job.dice.random() < 0.2:  # So that the burst's next fault may strike during `grow`.
        job.let_in(slot)
    await job.until(lambda: not job.is_member(pid), job.work)


async def _leave(job: Job, slots: list[Slot]) -> None:
    for slot in slots:
        slot.order("leave")
    await job.until(lambda: all(slot.is_out and slot not in job.members for slot in slots), job.work)


async def _freeze(job: Job, slots: list[Slot]) -> None:
    process = slots[0].daemon or slots[0].client
    process.signal(signal.SIGSTOP)
    await _outlast_detection(job, slots)
    process.signal(signal.SIGCONT)


async def _cut_off(job: Job, slots: list[Slot]) -> None:
    job.switch.cut_off(slots[0].host)
    await _outlast_detection(job, slots)
    job.switch.connect(slots[0].host)


async def _outlast_detection(job: Job, slots: list[Slot]) -> None:
    """Waits until the others have named or left out these ranks, and then some more.

    A fault that ended sooner might or might not break the job, and either would be right.
    """

    def is_noticed(slot: Slot) -> bool:
        struck = {strike.pid for strike in job.strikes}
        named = any(slot.client.pid in each.blamed and each.pid not in struck for each in job.complaints)
        return named or slot not in job.members

    await job.until(lambda: all(map(is_noticed, slots)), job.work)
    # The ranks come back as the others meet, after they have met, or after they have themselves given up.
    (longest_s,) = job.dice.choices([0.1, 0.8, 2.5 * job.liveness_timeout_s], [4, 5, 1])
    await asyncio.sleep(job.dice.uniform(0, longest_s))
    job.note(f"the fault of slots {[slot.number for slot in slots]} ends")


class Fault(NamedTuple):
    name: str
    fate: Fate
    weight: float
    # The slots that it strikes if it is aimed at one. Empty if it cannot be.
    reach: Callable[[Job, Slot], list[Slot]]
    # Brings it about, and returns when it is over.
    happen: Callable[[Job, list[Slot]], Awaitable[None]]


def _if_mortal(job: Job, slot: Slot) -> list[Slot]:
    return [] if slot.number in LASTING_SLOTS else [slot]


FAULTS = (
    Fault("killed", Fate.KILLED, 7, _if_mortal, _kill),
    Fault("frozen", Fate.FROZEN, 2, lambda job, slot: [slot], _freeze),
    Fault("cut off", Fate.CUT_OFF, 2, Job.neighbours, _cut_off),
    Fault("left", Fate.LEFT, 2, lambda job, slot: [slot], _leave),
)


async def burst(job: Job) -> None:
    """Faults that overlap one another and the recovery from the earlier ones, and then the job's return to health."""
    job.work()
    await asyncio.sleep(job.dice.uniform(0, 0.01))
    if is_exodus := job.dice.random() < _EXODUS_SHARE:
        # They may be a majority, since ranks that have left in good order do not count against one.
        slots = job.dice.sample(job.slots, job.dice.randint(2, len(job.slots) - 1))
        _record(job, "several left at once", Fate.LEFT, slots)
        await _leave(job, slots)
    else:
        await _strike_minority(job)
    if job.dice.random() < _NEWCOMER_SHARE:
        await _kill_newcomer(job)
    await job.settle()
    if is_exodus:
        # The next burst may strike all who stayed. The others can go on only if those have confirmed them by then.
        await asyncio.sleep(_CONFIRMATION_S)


async def _strike_minority(job: Job) -> None:
    dice, spared = job.dice, job.members
    majority = len(spared) // 2 + 1
    async with asyncio.TaskGroup() as faults:
        for _ in range(_DRAWS):
            (fault,) = dice.choices(FAULTS, [fault.weight for fault in FAULTS])
            reaches = [slots for slot in spared if (slots := fault.reach(job, slot))] or [[]]
            # Often the lowest rank that is left, which coordinates the next reconfiguration.
            slots = reaches[0] if dice.random() < 0.25 else dice.choice(reaches)
            if not slots or not set(slots) <= set(spared) or len(spared) - len(slots) < majority:
                continue
            job.counts["also: faults on the next coordinator"] += spared[0] in slots
            spared = [slot for slot in spared if slot not in slots]
            _record(job, fault.name, fault.fate, slots)
            faults.create_task(fault.happen(job, slots))
            if len(spared) == majority:
                break
            # At once, as the others hear of a death, as they meet, or as they give up on a silent rank.
            delays_s = [0, 0.03, 0.1, job.liveness_timeout_s]
            await asyncio.sleep(dice.choices(delays_s, [5, 3, 2, 1])[0] * dice.uniform(0.8, 1.5))


async def _kill_newcomer(job: Job) -> None:
    if newcomers := [slot for slot in job.slots if slot.is_out and _if_mortal(job, slot)]:
        for slot in job.slots:
            job.let_in(slot)
        await asyncio.sleep(job.dice.uniform(0, 0.3))
        job.work()
        await asyncio.sleep(job.dice.uniform(0, 0.1))
        _record(job, "killed while joining", Fate.KILLED, newcomers[:1])
        job.replace(newcomers[0])


def _record(job: Job, name: str, fate: Fate, slots: list[Slot]) -> None:
    job.count(GROUP, name, slots)
    job.strikes += [Strike(fate, slot.client.pid, time.monotonic()) for slot in slots]
