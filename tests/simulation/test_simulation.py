"""A sample of the seeds that `make simulate` runs, and the runner itself."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from hcomm_service.health.view import LivenessView
from simulation.__main__ import main
from simulation.seeds import SCENARIOS, run_of
from simulation.world import simulate

SEEDS = 300


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_the_first_seeds_pass(scenario):
    runs = [run for run in map(run_of, range(SEEDS)) if run.scenario is scenario]
    assert runs
    for run in runs:
        print(run)
        run.simulate()


RARE_RACES = {
    2624: "a newcomer is reset twice",
    14019: "news goes past a rank",
    32625: "news goes past two ranks",
    86324: "a rank that is cut off catches up with another",
}


@pytest.mark.parametrize("seed", RARE_RACES, ids=RARE_RACES.get)
def test_seeds_with_rare_races_pass(seed):
    run_of(seed).simulate()


def fingerprints(seeds):
    """Where each run ends: the time, the counts of tasks, and the next random number."""

    def fingerprint(seed):
        def scenario(world):
            run.scenario(world)
            return world.scheduler.now_s, [len(node.loop.tasks) for node in world.nodes], world.random.random()

        run = run_of(seed)
        return simulate(scenario, *run[1:])

    return [fingerprint(seed) for seed in seeds]


def test_a_seed_decides_the_run_in_any_process():
    code = "from simulation.test_simulation import *; print(fingerprints(range(29, -1, -1))[::-1])"
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    there = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=100)
    here = fingerprints(range(30))
    assert there.stdout.strip() == str(here), there.stderr
    assert len(set(map(str, here))) == 30


def test_the_runner_says_how_to_repeat_a_seed_that_fails(monkeypatch, capsys):
    assert main(["--first", "7", "--seeds", "2"]) == 0
    assert "2 seeds, 0 failed" in capsys.readouterr().out
    monkeypatch.setattr(LivenessView, "to_watch", lambda view: 1 / 0)
    assert main(["--first", "7", "--seeds", "2"]) == 1
    output = capsys.readouterr().out
    assert "--first 8 --seeds 1" in output and "2 seeds, 2 failed" in output
