"""Fits a linear model while one rank dies and another takes its place.

hcomm run -n 4 --max-failures 1 examples/elastic_training.py
"""

import hashlib
import os
import signal
import subprocess
import sys

import numpy as np

import hcomm

STEPS, FATAL_STEP, FEATURES, BATCH, RATE = 200, 50, 16, 32, 0.05
TRUTH = np.linspace(-1, 1, FEATURES)


def gradient(weights, step, rank):
    x = np.random.default_rng([step, rank]).normal(size=(BATCH, FEATURES))
    return 2 * x.T @ (x @ (weights - TRUTH)) / BATCH


def catch_up(comm, step, weights):
    """A step may have finished on some ranks only, and a newcomer has done none. All take the furthest rank's state."""
    furthest = int(np.argmax(comm.all_gather(step)))
    return comm.broadcast_object((step, weights), root=furthest)


def start_replacement(comm):
    """This is a cluster manager's work. Root info holds a secret, so it stays off the command line."""
    environment = os.environ | {"JOIN": str(comm.root_info)}
    return subprocess.Popen([sys.executable, __file__], env=environment)


def train(comm, full_size, is_doomed):
    step, weights, children = 0, np.zeros(FEATURES), []
    while True:
        try:
            if missing := full_size - comm.size:
                children += [start_replacement(comm) for _ in range(missing) if comm.rank == 0]
                comm = comm.grow(missing)  # A job that need not wait calls `comm.grow()` every so many steps.
            step, weights = catch_up(comm, step, weights)
            while step < STEPS:
                if is_doomed and step == FATAL_STEP:
                    os.kill(os.getpid(), signal.SIGKILL)
                weights = weights - RATE * comm.all_reduce(gradient(weights, step, comm.rank), op="avg")
                step += 1
            digests = comm.all_gather_object(hashlib.sha256(weights.tobytes()).hexdigest())
            break
        except hcomm.PeerLostError as error:
            comm = comm.shrink()
            print(f"lost ranks {list(error.ranks)} in step {step}; {comm.size} go on")
    if comm.rank == 0:
        error = np.abs(weights - TRUTH).max()
        print(f"{comm.size} ranks, error {error:.0e}, same weights everywhere: {len(set(digests)) == 1}")
    comm.destroy()
    for child in children:
        child.wait()


if __name__ == "__main__":
    if root_info := os.environ.get("JOIN"):
        world = hcomm.join(root_info)
        train(world, world.size, is_doomed=False)
    else:
        world = hcomm.init()
        train(world, world.size, is_doomed=world.size > 2 and world.rank == 0)
