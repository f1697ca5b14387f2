"""The chaos run's checks can fail: its rules, on made-up reports."""

import random

import pytest

from chaos import ChaosError, blame, growth
from chaos.blame import Complaint, Fate, Strike

OBSERVER, NAMED, OTHER = 10, 11, 12
DIED = "was lost: its process exited or was killed, or its network is cut (Connection refused)"
SILENT = "was lost: it was silent for 3 s (liveness_timeout): it is frozen, or its network is cut"
CLIENT_DIED = "was lost: its client exited or was killed"
LEFT = "left before call 3 of stream 'default'"


def complaint(words, **changes):
    message = f"rank 1 (host a, pid {NAMED}) {words}"
    return Complaint(OBSERVER, 2.0, 7, "work", "PeerLostError", message, [NAMED])._replace(**changes)


def struck(fate, pid=NAMED, time_s=1.0):
    return Strike(fate, pid, time_s)


@pytest.mark.parametrize(
    ("words", "true_of"),
    [
        (DIED, {Fate.KILLED, Fate.CUT_OFF}),
        (SILENT, {Fate.FROZEN, Fate.CUT_OFF}),
        (CLIENT_DIED, {Fate.KILLED}),
        (LEFT, {Fate.LEFT}),
    ],
)
def test_the_stated_cause_must_fit_the_fault(words, true_of):
    for fate in true_of:
        blame.check([complaint(words)], [struck(fate)])
    for fate in set(Fate) - true_of:
        with pytest.raises(ChaosError, match="a wrong cause"):
            blame.check([complaint(words)], [struck(fate)])


@pytest.mark.parametrize(
    ("untrue", "strikes", "verdict"),
    [
        (complaint(DIED), [], "a false alarm"),
        (complaint(DIED), [struck(Fate.KILLED, time_s=3.0)], "a false alarm"),
        (complaint(DIED), [struck(Fate.KILLED, OTHER)], "a wrong name"),
        (complaint(DIED, blamed=[NAMED, OTHER]), [struck(Fate.KILLED)], "a wrong name"),
        (complaint(SILENT), [struck(Fate.LEFT, OBSERVER)], "a wrong name"),
        (complaint(CLIENT_DIED), [struck(Fate.FROZEN, OBSERVER)], "a wrong name"),
        (complaint(DIED, blamed=[]), [struck(Fate.KILLED)], "names no rank"),
        (complaint(DIED, call="shrink"), [struck(Fate.KILLED)], "kept out of the job"),
        (complaint(DIED, error="MismatchError"), [struck(Fate.KILLED)], "of this type"),
        (complaint(SILENT, error="DaemonLostError"), [struck(Fate.CUT_OFF, OBSERVER)], "of this type"),
        (complaint("is odd"), [struck(Fate.KILLED)], "lacks the cause"),
    ],
)
def test_an_untrue_error_fails_the_run(untrue, strikes, verdict):
    with pytest.raises(ChaosError, match=verdict):
        blame.check([untrue], strikes)


def test_each_rank_in_an_error_is_judged_by_its_own_line():
    both = complaint(f"{DIED}\nrank 2 (host a, pid {OTHER}) {SILENT}", blamed=[NAMED, OTHER])
    blame.check([both], [struck(Fate.KILLED), struck(Fate.FROZEN, OTHER)])
    with pytest.raises(ChaosError, match="a wrong cause"):
        blame.check([both], [struck(Fate.KILLED), struck(Fate.KILLED, OTHER)])


@pytest.mark.parametrize("fate", [Fate.FROZEN, Fate.CUT_OFF])
def test_an_isolated_rank_may_take_others_for_lost_but_not_convince_a_third(fate):
    blame.check([complaint(SILENT)], [struck(fate, OBSERVER)])
    with pytest.raises(ChaosError, match="a wrong name"):
        blame.check([complaint(SILENT), complaint(SILENT, pid=OTHER)], [struck(fate, OBSERVER)])


def test_a_healthy_rank_has_left_only_the_epoch_in_which_it_had_an_error():
    own, strikes = complaint(LEFT, pid=NAMED, blamed=[OTHER], time_s=1.5), [struck(Fate.LEFT, OTHER)]
    blame.check([own, complaint(LEFT)], strikes)
    for untrue in (complaint(DIED), complaint(LEFT, epoch=8), complaint(LEFT, time_s=1.2)):
        with pytest.raises(ChaosError, match="a wrong name"):
            blame.check([own, untrue], strikes)


def samples(measure=None, rise_per_epoch=0.0):
    """Of 900 epochs, with noise, and with a warm-up that adds 10 to every measure."""
    dice = random.Random(1)

    def level(name, epoch):
        return 40 + min(epoch / 5, 10) + dice.uniform(-2, 2) + epoch * rise_per_epoch * (name == measure)

    return [growth.Sample(epoch, {name: level(name, epoch) for name in growth.LIMITS}) for epoch in range(0, 900, 2)]


@pytest.mark.parametrize(("measure", "rise_per_epoch"), [("MiB", 5 / 1024), ("descriptors", 0.01), ("threads", 0.01)])
def test_slow_growth_fails_the_run_but_noise_and_warming_up_do_not(measure, rise_per_epoch):
    assert "the trend over" in growth.check("a rank", samples())
    with pytest.raises(ChaosError, match=f"growth in {measure} of a rank"):
        growth.check("a rank", samples(measure, rise_per_epoch))


def test_fast_growth_fails_even_a_short_run():
    with pytest.raises(ChaosError, match="growth in descriptors"):
        growth.check("a rank", samples("descriptors", 4)[:20])
