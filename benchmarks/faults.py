"""What the other ranks get when one of four fails, and how soon."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks import hosts
from benchmarks.contenders import Contender
from benchmarks.fault_rank import CULPRIT, LIVENESS_TIMEOUT_S, TIMEOUT_S
from benchmarks.job import CHECKOUT, START_TIMEOUT_S
from hcomm.cli.launcher import HCOMM_COMMAND

RANKS = 4
_GIVE_UP_S = TIMEOUT_S + 10

# The most seconds that hcomm may take.
TARGETS_S = {
    "killed": 0.25,
    "raises": 0.25,
    "aborts": 0.25,
    "frozen": LIVENESS_TIMEOUT_S + 1,
    "cut off": LIVENESS_TIMEOUT_S + 1,
    "late": TIMEOUT_S + 1,
    "other dtype": 2,
    "other count": 2,
    "Ctrl-C": 1,
    "daemon killed": 0.25,
}
WAITING_CORE_SHARE_TARGET = 0.02


@dataclass
class Outcome:
    """Of the slowest rank to find out."""

    delay_s: float
    events: list[str]
    names_culprit: bool
    core_share: float | None


def applies(fault: str, contender: Contender) -> bool:
    return contender.daemons or fault != "daemon killed"


def measure(contender: Contender, fault: str) -> Outcome:
    with hosts.two_hosts() as (main_host, other_host), _started(contender, fault, main_host, other_host) as job:
        ranks, daemons = job
        start_s = _next_event(ranks[CULPRIT], time.monotonic() + START_TIMEOUT_S)["time_s"]
        actions = {
            "killed": ranks[CULPRIT].kill,
            "frozen": lambda: (daemons or ranks)[CULPRIT].send_signal(signal.SIGSTOP),
            "cut off": other_host.unplug,
            "Ctrl-C": lambda: ranks[CULPRIT].send_signal(signal.SIGINT),
            "daemon killed": lambda: daemons[CULPRIT].kill(),
        }
        if fault in actions:
            start_s = time.monotonic()
            actions[fault]()
        others = [_next_event(rank, start_s + _GIVE_UP_S) for rank in ranks[:CULPRIT]]
        own = [_next_event(ranks[CULPRIT], start_s + _GIVE_UP_S)] if fault == "daemon killed" else []
    return Outcome(
        delay_s=max(event["time_s"] for event in others + own) - start_s,
        events=sorted({event["event"] for event in others + own}),
        names_culprit=all(event.get("ranks") == [CULPRIT] for event in others),
        core_share=max((event["core_share"] for event in others if event.get("core_share")), default=None),
    )


def _next_event(process: subprocess.Popen, deadline_s: float) -> dict:
    if not select.select([process.stdout], [], [], max(deadline_s - time.monotonic(), 0))[0]:
        return {"time_s": deadline_s, "event": "STILL HUNG"}
    line = process.stdout.readline()
    return json.loads(line) if line else {"time_s": time.monotonic(), "event": "CRASH"}


@contextlib.contextmanager
def _started(contender: Contender, fault: str, main_host: hosts.Host, other_host: hosts.Host) -> Iterator[tuple]:
    """With no launcher, which would stop the survivors. The culprit has its own host only to be cut off."""
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as running:
        shared = {name: value for name, value in os.environ.items() if not name.startswith("HCOMM_")} | {
            **main_host.job_variables(RANKS),
            "HCOMM_LINK": "tcp" if fault == "cut off" else contender.link,
            "GLOO_STORE_FILE": os.path.join(directory, "store"),
            "OMP_NUM_THREADS": "1",
        }

        def spawn(host: hosts.Host, command: list[str], environment: dict[str, str]) -> subprocess.Popen:
            process = subprocess.Popen(
                [*host.prefix, *command],
                env=environment,
                cwd=CHECKOUT,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
            )
            running.enter_context(process)
            running.callback(process.kill)
            return process

        ranks, daemons = [], []
        for rank in range(RANKS):
            host = other_host if (fault, rank) == ("cut off", CULPRIT) else main_host
            environment = shared | {"HCOMM_RANK": str(rank)}
            if contender.daemons:
                path = os.path.join(directory, f"{rank}.sock")
                daemons.append(spawn(host, [*HCOMM_COMMAND, "daemon", "--socket", path], shared))
                daemons[-1].stdout.readline()
                environment |= {"HCOMM_DAEMON": f"unix:{path}", "DAEMON_PID": str(daemons[-1].pid)}
            command = [sys.executable, "-m", "benchmarks.fault_rank", contender.library, fault]
            ranks.append(spawn(host, command, environment))
        yield ranks, daemons
