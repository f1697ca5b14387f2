"""Runs many seeds of the simulation, and says how to repeat any that fails."""

import argparse
import collections
import gc
import sys
import time
import traceback

from simulation.seeds import run_of

_REPORT_EVERY_SEEDS = 5000


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=100_000, help="how many seeds to run (default: %(default)s)")
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: %(default)s)")
    arguments = parser.parse_args(argv)
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    counts, failures, start_s = collections.Counter(), 0, time.process_time()
    for done, seed in enumerate(range(arguments.first, arguments.first + arguments.seeds), 1):
        run = run_of(seed)
        counts[run.scenario.__name__] += 1
        try:
            run.simulate()
        except Exception as error:
            failures += 1
            if arguments.seeds == 1:
                traceback.print_exc()
            print(
                f'FAILED {run}: {error!r}\n  Repeat it with: make simulate ARGS="--first {seed} --seeds 1"', flush=True
            )
        if done % _REPORT_EVERY_SEEDS == 0 or done == arguments.seeds:
            cost_ms = 1000 * (time.process_time() - start_s) / done
            by_scenario = ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))
            print(f"{done} seeds, {failures} failed, {cost_ms:.1f} ms of CPU each: {by_scenario}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    gc.freeze()  # Or each collection would go through all that was imported.
    sys.exit(main())
