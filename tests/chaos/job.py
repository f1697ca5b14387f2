"""The processes of one job, and what they have reported."""

import asyncio
import collections
import contextlib
import json
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import certificates
from benchmarks.hosts import Host, Switch
from chaos import ChaosError, blame
from chaos.connections import Connection, Connections
from chaos.processes import DUMP_STACKS, Child
from chaos.rank import Rank
from hcomm.cli.daemon import daemon

HOSTS = 4
# Slots 0 and 4 share a host, and so use shm. Other pairs use tcp, unless one of them asks for grpc.
RANKS_DEFAULT = 5
# The fewest that have every hosting, and a minority to lose.
RANKS_MIN = 3
UNIX_DAEMON_SLOT, TCP_DAEMON_SLOT = 1, 2
# The first client of this slot, or else of the last, asks for grpc. Only some later ones do, since it costs most.
_GRPC_SLOT, _GRPC_SHARE = 3, 0.2
# The share of clients that ask for their tcp links to be striped.
_STRIPED_SHARE = 0.25
# Never killed, so that a leak has the whole run to show in. No daemon is killed either.
LASTING_SLOTS = (0, 1)
_DAEMON_PORT = 7800
# With `liveness_timeout` added ten times. Nothing in a healthy run comes near it.
_HANG_S = 40.0
# How often the ranks do a round while the run waits for them to notice something.
_ROUND_PAUSE_S = 0.4
# Time for newcomers to come, so that one `grow` admits them all.
_JOIN_PAUSE_S = 0.7


@dataclass(frozen=True)
class Shape:
    """What a job is like."""

    ranks: int
    liveness_timeout_s: float
    has_tls: bool
    has_daemons: bool


@dataclass(eq=False)
class Slot:
    """A place for one rank. Its separate daemon, if it has one, outlasts its clients."""

    number: int
    host: Host
    variables: dict[str, str]
    daemon: Child | None = None
    client: Child = field(init=False)
    # Whether the client waits to be told to join.
    is_out: bool = True
    # Whether it has been told, and has yet to be admitted.
    is_joining: bool = False
    # An epoch, and how many rounds the client has done in it.
    progress: tuple[int, int] = -1, 0
    # How often the client has reported each action as done.
    did: collections.Counter[str] = field(default_factory=collections.Counter)
    # An epoch, and how many connections of each kind the client has reported as replaced in it.
    retries: tuple[int, dict[str, int]] = -1, {}
    unread: bytes = b""

    @property
    def processes(self) -> list[Child]:
        return [self.client, self.daemon] if self.daemon else [self.client]

    def order(self, *words: object) -> None:
        with contextlib.suppress(ConnectionError):  # The reader of its reports finds that it has crashed.
            self.client.connection.sendall(json.dumps(words).encode() + b"\n")


class Job:
    def __init__(
        self, shape: Shape, switch: Switch, directory: Path, dice: random.Random, counts: collections.Counter[str]
    ) -> None:
        self.liveness_timeout_s, self.switch, self.dice, self.counts = shape.liveness_timeout_s, switch, dice, counts
        variables = switch.hosts[0].job_variables(shape.ranks) | {
            "HCOMM_LIVENESS_TIMEOUT": str(self.liveness_timeout_s)
        }
        if shape.has_tls:
            variables["HCOMM_TLS"] = str(certificates.make(directory / "tls"))
        self.connections = {host: Connections(host) for host in switch.hosts}
        self.slots = [Slot(number, switch.hosts[number % HOSTS], dict(variables)) for number in range(shape.ranks)]
        self.epoch = -1
        self._has_daemons = shape.has_daemons
        # Both since the job last settled.
        self.strikes: list[blame.Strike] = []
        self.complaints: list[blame.Complaint] = []
        self._memberships: dict[int, list[int]] = {}
        self._control_ends: set[tuple[str, int]] = set()
        self._goal = -1, 0
        self._next_round_s = 0.0
        self._root_info: str | None = None
        self._directory = directory
        self._log = os.open(directory / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._children: set[Child] = set()
        self._failure: ChaosError | None = None
        self._changed = asyncio.Event()

    async def start(self) -> None:
        for slot in self.slots:
            if slot.number == UNIX_DAEMON_SLOT and self._has_daemons:
                self._start_daemon(slot, "--socket", f"unix:{self._directory / 'daemon.sock'}")
            if slot.number == TCP_DAEMON_SLOT and self._has_daemons:
                self._start_daemon(slot, "--listen", f"{slot.host.address}:{_DAEMON_PORT}")
            slot.variables["HCOMM_RANK"] = str(slot.number)
            self._start_client(slot)
        await self.settle()

    def close(self) -> None:
        for child in list(self._children):
            self._end(child)
        for table in self.connections.values():
            table.close()
        os.close(self._log)

    @property
    def members(self) -> list[Slot]:
        """Those of the latest epoch that are still running, in rank order."""
        by_pid = {slot.client.pid: slot for slot in self.slots}
        return [by_pid[pid] for pid in self._memberships.get(self.epoch, []) if pid in by_pid]

    def is_member(self, pid: int) -> bool:
        return pid in self._memberships[self.epoch]

    def neighbours(self, slot: Slot) -> list[Slot]:
        """The slots on its host, including itself."""
        return [each for each in self.slots if each.host is slot.host]

    def may_be_reset(self, connection: Connection) -> bool:
        """Whether it is surely between ranks. One to a daemon from that daemon's own host may be its client's."""
        near, far = connection.near, connection.far
        return near.address != far.address or _DAEMON_PORT not in (near.port, far.port)

    def port_kind(self, connection: Connection) -> str:
        """A grpc link goes to a control port too."""
        return (
            "to data ports" if self._control_ends.isdisjoint([connection.near, connection.far]) else "to control ports"
        )

    def cpu_s(self) -> float:
        """What this process and all that it has started have used."""
        return sum(os.times()[:4]) + sum(sum(child.process.cpu_times()[:4]) for child in self._children)

    def note(self, text: str) -> None:
        os.write(self._log, f"{time.monotonic():.3f} {text}\n".encode())

    def count(self, group: str, kind: str, slots: list[Slot]) -> None:
        """Records an event that is about to happen."""
        self.note(f"{kind}: {', '.join(f'slot {slot.number}, pid {slot.client.pid}' for slot in slots)}")
        self.counts.update([group, f"{group}: {kind}"])
        self.counts[f"also: {group} in mid-round"] += any(slot.progress < self._goal for slot in self.members)

    def replace(self, slot: Slot) -> None:
        """Kills the client, and starts another, which waits to be let in."""
        self._end(slot.client)
        self._start_client(slot)

    def let_in(self, slot: Slot) -> None:
        if slot.is_out:
            slot.is_out, slot.is_joining = False, True
            self._next_round_s = time.monotonic() + _JOIN_PAUSE_S
            slot.order("join", self._root_info)

    def work(self) -> None:
        """Has the ranks do one round more than the furthest of them has done."""
        goal = self.epoch, 1 + max((s.progress[1] for s in self.slots if s.progress[0] == self.epoch), default=0)
        if goal > self._goal:
            self._goal = goal
            for slot in self.slots:
                slot.order("work", *goal)

    async def until(self, condition: Callable[[], bool], meanwhile: Callable[[], None] = lambda: None) -> None:
        """Waits for reports to make `condition` true, and calls `meanwhile` after each pause."""
        hang_s = _HANG_S + 10 * self.liveness_timeout_s
        deadline_s, next_s = time.monotonic() + hang_s, time.monotonic() + _ROUND_PAUSE_S
        while not self._failure and not condition():
            if time.monotonic() > deadline_s:
                await self._dump_stacks()
                blame.check(self.complaints, self.strikes)
                raise ChaosError(f"the job made no headway for {hang_s:g} s")
            if time.monotonic() >= next_s:
                meanwhile()
                next_s = time.monotonic() + _ROUND_PAUSE_S
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(next_s - time.monotonic()):
                    await self._changed.wait()
        if self._failure:
            raise self._failure

    async def settle(self) -> None:
        """Waits until every slot is in one epoch and has done a new round there, and then judges the errors so far."""
        earlier_goal = self._goal

        def is_whole() -> bool:
            return len(self.members) == len(self.slots) and not any(slot.is_out for slot in self.slots)

        def is_settled() -> bool:
            if all(slot.is_out or slot.is_joining or slot in self.members for slot in self.slots):
                for slot in self.slots:
                    self.let_in(slot)
            # These cannot wait, or a rank that is unable to join would try for ever.
            blame.check([each for each in self.complaints if each.call == "join"], self.strikes)
            if not is_whole():
                return False
            if self._goal == earlier_goal or self._goal[0] < self.epoch:
                self.work()
            return self._goal > earlier_goal and all(slot.progress >= self._goal for slot in self.slots)

        def admit() -> None:
            if not is_whole() and time.monotonic() >= self._next_round_s:
                self.work()

        await self.until(is_settled, admit)
        blame.check(self.complaints, self.strikes)
        self.counts["also: errors checked"] += len(self.complaints)
        self.strikes, self.complaints = [], []

    async def count_retries(self) -> None:
        """Adds what the ranks have replaced in this epoch to the counts. The job must have settled."""
        before = {slot: slot.did["retries"] for slot in self.slots}
        for slot in self.slots:
            slot.order("retries")
        await self.until(lambda: all(slot.did["retries"] > count for slot, count in before.items()))

    def _start_daemon(self, slot: Slot, flag: str, address: str) -> None:
        slot.daemon = self._fork(partial(daemon.main, [flag, address]), slot)
        if not slot.daemon.connection.recv(1000):
            raise ChaosError(f"the daemon of slot {slot.number} did not start")
        slot.variables["HCOMM_DAEMON"] = address

    def _start_client(self, slot: Slot) -> None:
        may_use_grpc = slot is self.slots[: _GRPC_SLOT + 1][-1]
        uses_grpc = may_use_grpc and (self.epoch < 0 or self.dice.random() < _GRPC_SHARE)
        slot.variables["HCOMM_LINK"] = "grpc" if uses_grpc else "auto"
        is_striped = self.dice.random() < _STRIPED_SHARE
        slot.variables["HCOMM_CONNECTIONS"] = str(self.dice.randint(2, 3) if is_striped else 1)
        self.counts["also: clients with striped links"] += is_striped and not uses_grpc
        slot.client = self._fork(lambda: Rank().run(), slot)
        slot.is_out, slot.progress, slot.unread = True, (-1, 0), b""
        slot.order("work", *self._goal)
        asyncio.get_running_loop().add_reader(slot.client.connection, self._read, slot)

    def _fork(self, main: Callable[[], None], slot: Slot) -> Child:
        self._children.add(child := Child(main, slot.host, slot.variables, self._log))
        return child

    def _end(self, child: Child) -> None:
        child.kill()
        self._children.remove(child)
        for slot in self.slots:
            while getattr(slot, "client", None) is child and (data := _receive(child)):
                self._take(slot, data)
        asyncio.get_running_loop().remove_reader(child.connection)
        child.connection.close()

    def _read(self, slot: Slot) -> None:
        if data := _receive(slot.client):
            self._take(slot, data)
        else:
            asyncio.get_running_loop().remove_reader(slot.client.connection)
            self._fail(f"the rank in slot {slot.number} crashed")

    def _take(self, slot: Slot, data: bytes) -> None:
        *lines, slot.unread = (slot.unread + data).split(b"\n")
        for line in lines:
            self._take_report(slot, **json.loads(line))
        self._changed.set()

    def _take_report(self, slot: Slot, event: str, root_info: str = "", **report: Any) -> None:
        if event != "worked":
            self.note(f"slot {slot.number}, pid {slot.client.pid}: {event} {report}")
        match event:
            case "worked":
                slot.progress = report["epoch"], report["rounds"]
                self.counts["right results"] += sum(report["checked"].values())
                self.counts.update({f"right results: {name}": count for name, count in report["checked"].items()})
                self.counts.update(f"links seen: {kind}" for kind in report["links"])
            case "member":
                slot.is_joining = False
                self._note_membership(report["epoch"], report["pids"], report["ends"], root_info)
            case "retries":
                earlier = slot.retries[1] if slot.retries[0] == report["epoch"] else {}
                for kind, count in report["counts"].items():
                    self.counts[f"connections replaced: {kind}"] += count - earlier.get(kind, 0)
                slot.retries = report["epoch"], report["counts"]
                slot.did["retries"] += 1
            case "error":
                self.complaints.append(blame.Complaint(**report))
            case "did":
                slot.did[report["what"]] += 1
            case "out":
                slot.is_out = True
            case "wrong":
                self._fail(f"slot {slot.number} got a wrong result: {report}")

    def _note_membership(self, epoch: int, pids: list[int], ends: list[Any], root_info: str) -> None:
        if epoch > self.epoch:
            self.counts["epochs"] += epoch - self.epoch
            self.counts["also: ranks added"] += len(set(pids) - set(self._memberships.get(self.epoch, pids)))
            self.epoch, self._root_info, self._control_ends = epoch, root_info, set(map(tuple, ends))
        if self._memberships.setdefault(epoch, pids) != pids:
            self._fail(f"epoch {epoch} has two memberships: {self._memberships[epoch]} and {pids}")

    def _fail(self, reason: str) -> None:
        self._failure = self._failure or ChaosError(reason)
        self._changed.set()

    async def _dump_stacks(self) -> None:
        for slot in self.slots:
            for child in slot.processes:
                self.note(f"the stacks of pid {child.pid}, in slot {slot.number}, at {slot.progress} of {self._goal}")
                child.signal(DUMP_STACKS)
                await asyncio.sleep(0.2)


def _receive(child: Child) -> bytes:
    try:
        return child.connection.recv(1 << 16)
    except ConnectionResetError:  # It ended with orders unread.
        return b""
