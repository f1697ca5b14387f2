"""Runs a test's functions as the ranks of a job, in real processes.

    def add_up(comm):                               # At module level: workers import it by name.
        return comm.all_reduce(comm.rank)

    @covering_setups
    def test_ranks_add_up(cluster, setup):
        assert cluster.run(add_up, setup) == [sum(range(setup.size))] * setup.size

To bring about a fault, start the job, and act when its ranks `tell` you that they are ready:

    job = cluster.start(wait_for_rank_0, Setup(3, "tcp", "unix"), rank_config={0: {"timeout": 5}})
    job.hear()
    job.daemons[0].signal(signal.SIGKILL)
    assert [type(error) for error in job.outcomes([1, 2])] == [hcomm.PeerLostError] * 2

Workers and daemons serve one test after another. Any that was signalled, was left busy or took part in a failed test is
replaced. New ones are forked from a process that has imported hcomm, so they cost little. It takes about a second of
CPU to start a new interpreter, which `cluster.python`, `cluster.scripts`, a `prefix`, and an `env` with variables other
than hcomm's own all do.
"""

from harness.arrays import LAYOUTS, assert_same, reduced, values
from harness.checker import Checker
from harness.cluster import TOKEN
from harness.processes import DEADLINE_S, wait_until
from harness.ranks import hear, in_threads, raises, tell
from harness.setups import HOSTINGS, LINKS, Setup, covering_setups, each_hosting, each_path, every_setup, setups

__all__ = [
    "DEADLINE_S",
    "HOSTINGS",
    "LAYOUTS",
    "LINKS",
    "TOKEN",
    "Checker",
    "Setup",
    "assert_same",
    "covering_setups",
    "each_hosting",
    "each_path",
    "every_setup",
    "hear",
    "in_threads",
    "raises",
    "reduced",
    "setups",
    "tell",
    "values",
    "wait_until",
]
