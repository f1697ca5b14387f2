"""Kills, freezes, cuts off and adds ranks at random, while the job checks every result. It needs root."""

import contextlib
import random
import re
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import psutil

from benchmarks import hosts
from chaos.job import LIVENESS_TIMEOUT_S, ChaosError, Job, Slot

HOSTS = 4
# Never killed, so that a leak has the whole run to show in.
LASTING_SLOTS = (0, 1)
# What a process holds depends on its rank and its peers, so this much is no growth.
SLACK = {"descriptors": 8, "threads": 3, "MiB": 16}
_STRAY_ERROR = re.compile("Traceback|Exception ignored|never retrieved|never awaited|Task was destroyed")


class Burst:
    """Faults that overlap one another, and the recovery from the earlier ones. They spare a majority."""

    def __init__(self, job: Job, switch: hosts.Switch, dice: random.Random) -> None:
        self._job, self._switch, self._dice = job, switch, dice
        self._victims_max = (len(job.members) - 1) // 2
        self._victims: set[Slot] = set()
        self._endings: list[tuple[float, Callable[[], None]]] = []

    def run(self) -> None:
        for _ in range(self._dice.randint(1, 4)):
            self._dice.choice([self._kill, self._kill, self._freeze, self._cut_off, self._fell_newcomer])()
            # As the others hear of a death, as they meet, and as they give up on a silent rank.
            self._follow_for(self._dice.choice([0, 0.04, 0.1, LIVENESS_TIMEOUT_S]) + self._dice.uniform(0, 0.1))
        self._follow_for(max((end_s for end_s, _ in self._endings), default=0) - time.monotonic() + 0.01)

    def _follow_for(self, duration_s: float) -> None:
        stop_s = time.monotonic() + duration_s
        self._endings.sort(key=lambda ending: ending[0])
        while self._endings and self._endings[0][0] <= stop_s:
            end_s, end = self._endings.pop(0)
            self._job.follow_for(end_s - time.monotonic())
            end()
        self._job.follow_for(stop_s - time.monotonic())

    def _choose(self) -> Slot:
        """Often the lowest rank that is left, which hosts the next rendezvous."""
        members = [slot for slot in self._job.members if slot not in self._victims]
        return members[0] if self._dice.random() < 0.35 else self._dice.choice(members)

    def _claim(self, fault: str, slots: list[Slot]) -> bool:
        if self._victims.intersection(slots) or len(self._victims) + len(slots) > self._victims_max:
            return False
        spared = [slot for slot in self._job.members if slot not in self._victims]
        self._job.counts.update([fault, "faults", *["faults on the rendezvous host"] * (spared[0] in slots)])
        self._job.note(f"{fault}: slots {[slot.number for slot in slots]}")
        self._victims.update(slots)
        return True

    def _later(self, end: Callable[[], None]) -> None:
        def note_and_end() -> None:
            self._job.note("a fault ends")
            end()

        self._endings.append((time.monotonic() + self._dice.uniform(0.5, 2.5) * LIVENESS_TIMEOUT_S, note_and_end))

    def _kill(self) -> None:
        if (slot := self._choose()).number not in LASTING_SLOTS and self._claim("killed", [slot]):
            self._job.kill(slot)

    def _freeze(self) -> None:
        if self._claim("frozen", [slot := self._choose()]):
            process = slot.on_the_network
            process.send_signal(signal.SIGSTOP)
            self._later(lambda: process.send_signal(signal.SIGCONT))

    def _cut_off(self) -> None:
        host = self._choose().host
        if self._claim("cut off", [slot for slot in self._job.slots if slot.host is host]):
            self._switch.cut_off(host)
            self._later(lambda: self._switch.connect(host))

    def _fell_newcomer(self) -> None:
        ready = [slot for slot in self._job.slots if slot.is_held_back and slot.out_since_s]
        if ready and self._claim("killed while joining", ready[:1]):
            ready[0].is_held_back = False
            self._follow_for(self._dice.uniform(0, 0.3))
            self._job.kill(ready[0])


def refill(job: Job, dice: random.Random) -> None:
    """Most empty slots get a process. Some of those wait, to be added in the middle of a burst."""
    for slot in job.slots:
        if slot.is_held_back and dice.random() < 0.5:
            slot.is_held_back = False
        elif not slot.client:
            job.start(slot)
            slot.is_held_back = dice.random() < 0.4 and sum(each.is_held_back for each in job.slots) < 3


def usage_of(pid: int) -> dict[str, float]:
    process = psutil.Process(pid)
    memory = process.memory_info()
    return {
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
        "MiB": (memory.rss - memory.shared) / 2**20,
    }


def check_growth(samples: dict[str, list[dict[str, float]]]) -> None:
    """The first third of a run is its warm-up."""
    for name, usages in samples.items():
        third = max(len(usages) // 3, 1)
        for measure, slack in SLACK.items():
            series = [usage[measure] for usage in usages]
            first, middle, last = map(
                statistics.median, (series[:third], series[third:-third] or series, series[-third:])
            )
            click.echo(f"{name}, {measure}: {first:.0f}, {middle:.0f}, {last:.0f} (medians, by thirds of the run)")
            if last > max(series[:-third] or series) + slack or (third > 20 and last > middle + slack):
                raise ChaosError(f"{name} grew in {measure}")


def run(job: Job, switch: hosts.Switch, seconds: float, dice: random.Random) -> None:
    job.follow_until(lambda: job.is_settled(0))
    embedded, client = (job.slots[number] for number in LASTING_SLOTS)
    watched = {"an embedded rank": embedded.client, "a client": client.client, "its daemon": client.daemon}
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in watched}
    end_s = time.monotonic() + seconds
    while time.monotonic() < end_s:
        Burst(job, switch, dice).run()
        refill(job, dice)
        calm_s = time.monotonic()
        job.follow_until(lambda: job.is_settled(calm_s))  # noqa: B023
        for name, process in watched.items():
            samples[name].append(usage_of(process.pid))
    click.echo(", ".join(f"{count:,} {what}" for what, count in sorted(job.counts.items())))
    click.echo(f"{len(job.memberships):,} epochs, each with one membership; no wrong result, and no hang")
    check_growth(samples)


@click.command(help=__doc__)
@click.option("--seconds", type=click.FloatRange(1, 86400), default=1800, show_default=True)
@click.option("--seed", type=int, default=1, show_default=True, help="It decides the faults, though not their races.")
def main(seconds: float, seed: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    directory = Path(tempfile.mkdtemp(prefix="hcomm-chaos-"))
    try:
        with hosts.switched_hosts(HOSTS) as switch, contextlib.ExitStack() as running:
            run(Job(switch, directory, running), switch, seconds, random.Random(seed))
        if _STRAY_ERROR.search((directory / "log").read_text(errors="replace")):
            raise ChaosError("a process printed an unexpected error")
    except ChaosError as error:
        raise click.ClickException(f"{error}; see {directory / 'log'}") from None
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
