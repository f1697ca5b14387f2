"""With any one mechanism broken, a scenario fails. So its checks can fail, and the mechanism is needed."""

import asyncio
from functools import partial

import pytest

from hcomm_proto.errors import NotFoundError, PeerLostError
from hcomm_service.health.liveness import LAST_NEWS_S_MAX, Liveness
from hcomm_service.health.view import LivenessView
from hcomm_service.health.watch import Absence, Finding, Watch
from hcomm_service.reconfiguration.participant import Participant
from hcomm_service.reconfiguration.paxos import Proposer, Voter
from hcomm_service.reconfiguration.quorum import Quorum
from simulation import agreement_scenarios as agreement
from simulation import events
from simulation import liveness_scenarios as liveness
from simulation.node import Node
from simulation.world import simulate


def never_relinks(view, to_watch=LivenessView.to_watch):
    return to_watch(view) & to_watch(LivenessView(view._rank, view._size))


def watches_everyone(view):
    return {rank for rank in range(view._size) if rank != view._rank and not view.is_gone(rank)}


def keeps_losses_to_itself(view, notice, hear=LivenessView.hear):
    is_news = hear(view, notice)
    if is_news and notice.HasField("loss"):
        view.notices.pop()
    return is_news


def confirms_after_leaving(view, notice, hear=LivenessView.hear):
    if notice.HasField("confirmation"):
        notice.confirmation = view._size
    return hear(view, notice)


async def never_hands_over(liveness, timeout_s):
    pass


async def takes_any_watcher_for_busy(liveness, watcher):
    await asyncio.sleep(LAST_NEWS_S_MAX)


async def never_asks_again(watch, patience_s):
    return Finding(Absence.SILENT, "no answer")


def reports_ranks_that_grew_first(liveness, is_growing):
    pass


def never_abstains(participant):
    return False


def seems_dead_once_it_abstains(participant, request, vote=Participant.vote):
    if participant._abstains:
        raise NotFoundError("that rank has left")
    return vote(participant, request)


async def decides_without_a_vote(proposer, proposal, *rest):
    return proposal


def takes_a_refusal_for_death(quorum, ranks):
    """Earlier members may go on if no call has finished and the newcomers refuse connections. Any majority may too."""
    voters = quorum.voters
    others = voters - ranks
    if 2 * len(others) < len(voters):
        return True
    earlier_members = {rank for rank in voters if quorum._old.members[rank].HasField("past")}
    is_unused = not any(any(request.info.past.completed.values()) for request in quorum.requests.values())
    others_cannot_go_on = 2 * len(others) == len(voters) or (is_unused and others <= quorum.dead)
    return bool(earlier_members) and earlier_members <= ranks and others_cannot_go_on


def leave_during_an_outage(world):
    """Rank 0 leaves while rank 1 is out of reach, and rank 1 shrinks."""
    world.join()
    leaver, stayer = world.nodes
    calls = world.start([stayer], Node.shrink, within_s=0) if world.random.random() < 0.5 else None
    world.run(0.02)
    cut_off(world, stayer, 0.49 * world.liveness_timeout_s)
    world.start([leaver], Node.leave, within_s=0)
    if not calls:
        # If it shrinks just as the network is back, its calls overtake the news on its stalled watch.
        world.run(0.49 * world.liveness_timeout_s) if world.random.random() < 0.5 else world.settle()
        liveness.assert_blamed([stayer], [])
        calls = world.start([stayer], Node.shrink)
    agreement.assert_go_on_together(world.finish(calls), [stayer])


def cut_off(world, node, length_s):
    world.partition([node])
    world.after(length_s, world.partition, [])


def grow_with_a_slow_member(world):
    """The last member asks to grow, and is then cut off until the others have gone on."""
    world.join(world.size - 1)
    slow, coordinating = world.nodes[-1], world.nodes[0].participant
    calls = world.start_growing(1)
    assert world.run(1, lambda: coordinating._voter.has_accepted)
    cut_off(world, slow, 0.9 * world.liveness_timeout_s)
    agreement.assert_go_on_together(world.finish(calls), world.nodes)
    liveness.assert_blamed(world.nodes, [])


def after(departure):
    return partial(liveness.fail_after_departures, fault=events.kill, departure=departure)


def harmless(event):
    return partial(liveness.harmless_events, event=event)


# What to replace and with what, the scenario and its size, and the complaint.
VARIANTS = [
    (LivenessView, "to_watch", never_relinks, after("two_in_three"), 24, "misinformed"),
    (LivenessView, "to_watch", watches_everyone, after("nobody"), 24, "connections"),
    (LivenessView, "hear", keeps_losses_to_itself, after("nobody"), 24, "misinformed"),
    (LivenessView, "hear", confirms_after_leaving, agreement.confirmation_while_leaving, 4, "two memberships"),
    (Liveness, "hand_over", never_hands_over, liveness.departures, 8, "has not heard of all|false alarm"),
    (Liveness, "_tell_watcher", takes_any_watcher_for_busy, leave_during_an_outage, 2, "false alarm|no majority"),
    (Watch, "_ask_again", never_asks_again, harmless(events.pause), 3, "false alarm"),
    (Watch, "_ask_again", never_asks_again, harmless(events.resets), 3, "false alarm"),
    (Participant, "abstain", never_abstains, agreement.shrink_as_others_leave, 3, "no majority"),
    (Participant, "vote", seems_dead_once_it_abstains, leave_during_an_outage, 2, "no majority"),
    (Voter, "has_voted", False, agreement.cut_at_the_decision, 5, "two memberships"),
    (Proposer, "propose", decides_without_a_vote, agreement.cut_at_the_decision, 3, "two memberships"),
]


def assert_caught(monkeypatch, replacements, scenario, size, complaint):
    """Some seed fails with the replacements, and the same seed passes without them."""
    with monkeypatch.context() as patch, pytest.raises(AssertionError, match=complaint):
        for replacement in replacements:
            patch.setattr(*replacement)
        for seed in range(200):
            simulate(scenario, size, seed)
    print(f"{seed=}")
    simulate(scenario, size, seed)


@pytest.mark.parametrize(
    "variant", VARIANTS, ids=[getattr(variant[2], "__name__", "abstains_after_voting") for variant in VARIANTS]
)
def test_a_broken_variant_is_caught(monkeypatch, variant):
    assert_caught(monkeypatch, [variant[:3]], *variant[3:])


def test_both_sides_of_a_firewall_would_go_on_if_a_refusal_proved_death(monkeypatch):
    def frozen(quorum, real_frozen=Quorum.frozen):
        result = real_frozen(quorum)
        result.dead = set(quorum.dead)
        return result

    def firewall_after_grow(world):
        world.join(1)
        world.finish(world.start_growing(2))
        world.partition(world.nodes[:1], is_rejecting=True)
        outcomes = world.finish(world.start(world.nodes, Node.shrink))
        assert [type(outcomes[node]) for node in world.nodes] == [list, PeerLostError, PeerLostError]

    replacements = [(Quorum, "is_quorum", takes_a_refusal_for_death), (Quorum, "frozen", frozen)]
    assert_caught(monkeypatch, replacements, firewall_after_grow, 3, "two memberships")
    assert_caught(monkeypatch, replacements, agreement.split_after_grow, 5, "two memberships")


def test_reporting_ranks_that_grew_first_is_caught(monkeypatch):
    # On this network the grow's result comes within the wait for a leaver's news. It must not depend on that.
    monkeypatch.setattr("hcomm_service.health.liveness._NEWS_AFTER_SILENCE_S", 0)
    variant = Liveness, "note_growing", reports_ranks_that_grew_first
    assert_caught(monkeypatch, [variant], grow_with_a_slow_member, 4, "false alarm")
