"""One rank of the chaos run. It takes orders on stdin and reports on stdout, as lines of JSON.

It works only when told to, so that it costs nothing while the run waits for a timeout.
"""

import collections
import ctypes
import itertools
import json
import logging
import os
import queue
import signal
import socket
import threading
import time

import hcomm
from chaos import work

HANDLED_SIGNAL = signal.SIGUSR1


def say(event: str, **fields: object) -> None:
    """One write, so that any thread and a signal handler may call it."""
    os.write(1, json.dumps({"event": event, **fields}).encode() + b"\n")


def hold_gil(duration_s: float) -> None:
    libc, end_s = ctypes.PyDLL(None), time.monotonic() + duration_s
    while (left_s := end_s - time.monotonic()) > 0:
        libc.usleep(int(left_s * 1e6))
    say("did", what="hold_gil")


def fork(lifetime_s: float) -> None:
    if not (pid := os.fork()):
        time.sleep(lifetime_s)
        os._exit(0)
    say("did" if os.waitpid(pid, 0)[1] == 0 else "wrong", what="fork")


class Rank:
    def __init__(self) -> None:
        self._root_infos: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._ordered = threading.Condition()
        # An epoch, and how many rounds to have done in it. A rank of an earlier epoch works until it is stopped.
        self._goal = -1, 0
        self._must_leave = self._must_count = False
        self._epoch: int | None = None
        self._pids: list[int] = []
        self._checked: collections.Counter[str] = collections.Counter()

    def run(self) -> None:
        logging.basicConfig(format=f"pid {os.getpid()} logs: %(message)s")
        signal.signal(HANDLED_SIGNAL, lambda *_: say("did", what="handle_signal"))
        if os.getpid() % 2:
            socket.setdefaulttimeout(600)  # It changes what every later `socket.socket` does to its descriptor.
        threading.Thread(target=self._take_orders, daemon=True).start()
        while True:
            self._take_part(self._root_infos.get())
            self._must_leave, self._epoch, self._pids = False, None, []
            say("out")

    def _take_orders(self) -> None:
        for line in open(0, closefd=False):  # noqa: SIM115
            match json.loads(line):
                case ["join", root_info]:
                    self._root_infos.put(root_info)
                case ["work", epoch, rounds]:
                    self._goal = epoch, rounds
                case ["leave"]:
                    self._must_leave = True
                case ["retries"]:
                    self._must_count = True
                case [action, duration_s]:
                    threading.Thread(target={"hold_gil": hold_gil, "fork": fork}[action], args=[duration_s]).start()
            with self._ordered:
                self._ordered.notify()
        os.write(2, b"its orders ended: has a forked child made the socket non-blocking?\n")
        os._exit(1)

    def _take_part(self, root_info: str | None) -> None:
        call = "join"
        try:
            with hcomm.join(root_info) if root_info else hcomm.init() as comm:
                while comm:
                    try:
                        call = "work"
                        comm = self._work_through_epoch(comm)
                    except (hcomm.PeerLostError, hcomm.ConnectError) as error:
                        self._complain(call, error)
                        call = "shrink"
                        comm = None if self._must_leave else comm.shrink()
        except hcomm.HcommError as error:
            self._complain(call, error)

    def _work_through_epoch(self, comm: hcomm.Communicator) -> hcomm.Communicator | None:
        """Gives the communicator of the next epoch, or None to leave."""
        description = comm.describe()
        self._epoch, self._pids = epoch, pids = description["epoch"], [rank["pid"] for rank in description["ranks"]]
        ends = [(rank["address"], rank["port"]) for rank in description["ranks"]]
        say("member", epoch=epoch, pids=pids, ends=ends, root_info=str(comm.root_info))
        for done in itertools.count():
            self._await_work(comm, epoch, done)
            if self._must_leave:
                return None
            work.run_round(comm, pids, epoch, done, self._note_result)
            if (grown := comm.grow()) is not comm:
                return grown
            links = [] if done or os.environ.get("HCOMM_DAEMON") else list(comm.describe()["links"].values())
            say("worked", epoch=epoch, rounds=done + 1, checked=self._checked, links=links)
            self._checked.clear()
        raise AssertionError

    def _await_work(self, comm: hcomm.Communicator, epoch: int, done: int) -> None:
        while True:
            with self._ordered:
                self._ordered.wait_for(lambda: self._must_leave or self._must_count or (epoch, done) < self._goal)
            if not self._must_count:
                return
            self._must_count = False
            say("retries", epoch=epoch, counts=comm.describe()["retries"])

    def _note_result(self, operation: str, is_right: bool) -> None:
        self._checked[operation] += 1
        if not is_right:
            say("wrong", what=operation, epoch=self._epoch)

    def _complain(self, call: str, error: hcomm.HcommError) -> None:
        say(
            "error",
            pid=os.getpid(),
            time_s=time.monotonic(),
            epoch=self._epoch,
            call=call,
            error=type(error).__name__,
            message=str(error),
            blamed=[self._pids[rank] for rank in error.ranks] if self._pids else [],
        )
