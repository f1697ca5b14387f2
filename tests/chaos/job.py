"""The processes of the chaos run, and what they have reported."""

import collections
import contextlib
import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.hosts import Host, Switch
from benchmarks.job import CHECKOUT
from hcomm.cli.launcher import HCOMM_COMMAND

SLOTS = 8
SLOTS_WITH_DAEMONS = (1, 6)
LINKS = {3: "grpc", 4: "tcp"}
LIVENESS_TIMEOUT_S = 1.0
# Nothing in a healthy run comes near it.
HANG_S = 60.0
_REJOIN_PAUSE_S = 0.1


class ChaosError(Exception):
    """hcomm broke a promise."""


@dataclass(eq=False)
class Slot:
    """A place for one rank. Its separate daemon, if it has one, outlasts its clients."""

    number: int
    host: Host
    daemon: subprocess.Popen | None = None
    client: subprocess.Popen | None = None
    unread: bytes = b""
    out_since_s: float | None = None
    is_held_back: bool = False
    working_in: tuple[int, float] = -1, 0.0  # An epoch, and when it last said so.

    @property
    def on_the_network(self) -> subprocess.Popen:
        return self.daemon or self.client


class Job:
    def __init__(self, switch: Switch, directory: Path, running: contextlib.ExitStack) -> None:
        self.slots = [Slot(number, switch.hosts[number % len(switch.hosts)]) for number in range(SLOTS)]
        self.memberships: dict[int, list[int]] = {}
        self.counts: collections.Counter[str] = collections.Counter()
        self._root_info = "first"
        self._directory = directory
        self._log = running.enter_context((directory / "log").open("ab", buffering=0))
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("HCOMM_")} | {
            **switch.hosts[0].job_variables(SLOTS),
            "HCOMM_LIVENESS_TIMEOUT": str(LIVENESS_TIMEOUT_S),
            "OMP_NUM_THREADS": "1",
        }
        running.callback(self._stop)
        for slot in self.slots:
            if slot.number in SLOTS_WITH_DAEMONS:
                slot.daemon = self._spawn(slot, [*HCOMM_COMMAND, "daemon", "--socket", self._socket_path(slot)], {})
                slot.daemon.stdout.readline()
            self.start(slot)

    @property
    def members(self) -> list[Slot]:
        """Those of the latest epoch that are still running, in rank order."""
        by_pid = {slot.client.pid: slot for slot in self.slots if slot.client}
        return [by_pid[pid] for pid in self.memberships[max(self.memberships)] if pid in by_pid]

    def start(self, slot: Slot) -> None:
        variables = {"HCOMM_RANK": str(slot.number), "HCOMM_LINK": LINKS.get(slot.number, "auto")}
        if slot.daemon:
            variables["HCOMM_DAEMON"] = f"unix:{self._socket_path(slot)}"
        slot.client = self._spawn(slot, [sys.executable, "-m", "chaos.rank"], variables)

    def kill(self, slot: Slot) -> None:
        slot.client.kill()
        rest, _ = slot.client.communicate()
        self._take(slot, rest)
        slot.client, slot.unread, slot.out_since_s, slot.is_held_back = None, b"", None, False

    def note(self, text: str) -> None:
        self._log.write(f"{time.monotonic():.3f} {text}\n".encode())

    def is_settled(self, since_s: float) -> bool:
        """Whether every process that may is in the latest epoch, and has lately got right results there."""
        epoch, taking_part = (
            max(self.memberships, default=0),
            [s for s in self.slots if s.client and not s.is_held_back],
        )
        if not all(slot.working_in[0] == epoch and slot.working_in[1] > since_s for slot in taking_part):
            return False
        return sorted(self.memberships[epoch]) == sorted(slot.client.pid for slot in taking_part)

    def follow_for(self, duration_s: float) -> None:
        end_s = time.monotonic() + duration_s
        self.follow_until(lambda: time.monotonic() >= end_s)

    def follow_until(self, condition: Callable[[], bool]) -> None:
        deadline_s = time.monotonic() + HANG_S
        while not condition():
            if time.monotonic() > deadline_s:
                raise ChaosError(f"the job made no headway for {HANG_S:g} s")
            pipes = {slot.client.stdout: slot for slot in self.slots if slot.client}
            for pipe in select.select(list(pipes), [], [], 0.01)[0]:
                if not (data := os.read(pipe.fileno(), 1 << 16)):
                    raise ChaosError(f"the rank in slot {pipes[pipe].number} crashed")
                self._take(pipes[pipe], data)
            for slot in pipes.values():
                if slot.out_since_s and time.monotonic() > slot.out_since_s + _REJOIN_PAUSE_S and not slot.is_held_back:
                    slot.out_since_s = None
                    slot.client.stdin.write(f"{self._root_info}\n".encode())

    def _take(self, slot: Slot, data: bytes) -> None:
        *lines, slot.unread = (slot.unread + data).split(b"\n")
        for report in map(json.loads, lines):
            event, root_info = report.pop("event"), report.pop("root_info", None)
            if event == "working":
                slot.working_in = report["epoch"], time.monotonic()
            elif event == "checked":
                self.counts["results checked"] += report["count"]
            else:
                self.note(f"slot {slot.number}, pid {slot.client.pid}: {event} {report}")
            if event == "wrong":
                raise ChaosError(f"slot {slot.number} got a wrong result: {report}")
            if event == "out":
                slot.out_since_s = time.monotonic()
            if event == "member":
                self._note_membership(report["epoch"], report["pids"], root_info)

    def _note_membership(self, epoch: int, pids: list[int], root_info: str) -> None:
        if epoch > max(self.memberships, default=-1):
            self.counts["ranks added"] += len(set(pids) - set(self.memberships.get(epoch - 1, pids)))
            self._root_info = root_info
        if self.memberships.setdefault(epoch, pids) != pids:
            raise ChaosError(f"epoch {epoch} has two memberships: {self.memberships[epoch]} and {pids}")

    def _socket_path(self, slot: Slot) -> str:
        return str(self._directory / f"{slot.number}.sock")

    def _spawn(self, slot: Slot, command: list[str], variables: dict[str, str]) -> subprocess.Popen:
        return subprocess.Popen(
            [*slot.host.prefix, *command],
            env=self._environment | variables,
            cwd=CHECKOUT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
        )

    def _stop(self) -> None:
        for process in [process for slot in self.slots for process in (slot.client, slot.daemon) if process]:
            process.kill()
            process.communicate()
