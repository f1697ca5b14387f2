"""What a seed stands for: a scenario, the job's size and its liveness_timeout. The seed then decides the events too."""

import random
from collections.abc import Callable
from typing import NamedTuple

from simulation import agreement_scenarios as agreement
from simulation import liveness_scenarios as liveness
from simulation.world import simulate

# Each scenario, with its share of the seeds and its smallest job.
SCENARIOS = {
    liveness.harmless_events: (18, 2),
    liveness.faults: (12, 2),
    liveness.departures: (14, 2),
    liveness.everybody_leaves: (3, 2),
    liveness.fault_among_departures: (5, 3),
    agreement.deaths: (4, 3),
    agreement.partition: (3, 3),
    agreement.shrink_as_others_leave: (12, 2),
    agreement.leave_after_grow: (5, 2),
    agreement.disturbed_grow: (4, 2),
    agreement.newcomers_die: (2, 3),
    agreement.earlier_members_die: (2, 3),
    agreement.split_after_grow: (9, 3),
    agreement.confirmation_while_leaving: (1, 4),
    agreement.cut_at_the_decision: (3, 3),
    agreement.anything: (3, 3),
}
# The cost of a run grows faster than its size, and most races need only a few ranks.
_SIZE_SHARES = {2: 22, 3: 34, 4: 20, 5: 16, 6: 4, 7: 2, 8: 1, 9: 0.6, 12: 0.3, 17: 0.1}
_LIVENESS_TIMEOUT_SHARES = {1.5: 92, 4.0: 5, 10.0: 3}


class Run(NamedTuple):
    scenario: Callable
    size: int
    seed: int
    liveness_timeout_s: float

    def __str__(self):
        setting = f"{self.size} ranks, liveness_timeout {self.liveness_timeout_s:g} s"
        return f"seed {self.seed} ({self.scenario.__name__}, {setting})"

    def simulate(self):
        return simulate(*self)


def run_of(seed):
    choices = random.Random(f"run {seed}").choices

    def pick(shares):
        return choices(list(shares), list(shares.values()))[0]

    scenario = pick({scenario: share for scenario, (share, _) in SCENARIOS.items()})
    return Run(scenario, max(pick(_SIZE_SHARES), SCENARIOS[scenario][1]), seed, pick(_LIVENESS_TIMEOUT_SHARES))
