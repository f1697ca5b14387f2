"""One process of the chaos run. It works in the job for as long as it may, and then waits to be told to join again."""

import itertools
import json
import sys
import time

import numpy as np

import hcomm

COUNTS = (1, 1000, 40_000, 300_000)
STEPS_BETWEEN_GROWS = 2
REPORTED_STEP = 2 * len(COUNTS)
PAUSE_S = 0.02


def say(event: str, **fields: object) -> None:
    print(json.dumps({"event": event, **fields}), flush=True)


def values(pids: list[int], epoch: int, step: int) -> np.ndarray:
    """The sum of those processes' inputs. Data of another member, epoch, step or position would change it."""
    positions = np.arange(1, COUNTS[step % len(COUNTS)] + 1)
    return sum(pids) * positions + len(pids) * ((epoch << 40) + (step << 20))


def work(comm: hcomm.Communicator) -> hcomm.Communicator:
    """Through one epoch. Gives the next."""
    description = comm.describe()
    epoch, pids = description["epoch"], [rank["pid"] for rank in description["ranks"]]
    say("member", epoch=epoch, pids=pids, root_info=str(comm.root_info))
    step = 0
    try:
        for step in itertools.count():
            result = comm.all_reduce(values([pids[comm.rank]], epoch, step))
            if not np.array_equal(result, values(pids, epoch, step)):
                say("wrong", epoch=epoch, step=step)
            if step % REPORTED_STEP == len(COUNTS):
                say("working", epoch=epoch)
            if step % STEPS_BETWEEN_GROWS and (grown := comm.grow()) is not comm:
                return grown
            time.sleep(PAUSE_S)
    except (hcomm.PeerLostError, hcomm.ConnectError):
        return comm.shrink()
    finally:
        say("checked", count=step)
    raise AssertionError


def take_part(root_info: str) -> None:
    try:
        with hcomm.init() if root_info == "first" else hcomm.join(root_info) as comm:
            while True:
                comm = work(comm)
    except hcomm.HcommError as error:
        say("out", error=type(error).__name__, message=str(error))


if __name__ == "__main__":
    say("out", error="", message="it has just started")
    for line in sys.stdin:
        take_part(line.strip())
