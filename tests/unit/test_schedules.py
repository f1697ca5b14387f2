"""Every schedule is proved symbolically, and the checker is shown to reject each kind of mistake."""

import gc
import random
from dataclasses import replace
from itertools import product

import pytest

from hcomm_proto.ops import ALGORITHMS, REDUCING_OPS, ROOTED_OPS, SCAN_OPS, Op
from hcomm_proto.topology.table import group_by
from hcomm_service.algorithms.choice import MESH_MAX_RANKS, Layout, build_schedule, choose_algorithm
from hcomm_service.algorithms.compose import BUILDERS, STRICT_ALGORITHMS
from hcomm_service.algorithms.phases import INPUT, OUTPUT, input_block, output_block
from hcomm_service.algorithms.schedule import (
    Block,
    Copy,
    Fold,
    Receive,
    ReceiveReduce,
    Reduce,
    Schedule,
    Send,
    Space,
)
from unit.schedule_checker import Pair, ScheduleError, check, strict_fold, without_headers

FORMS = [(op, algorithm) for op, builders in BUILDERS.items() for algorithm in builders]
# A scan has one order whatever the form, which the checker always holds it to.
STRICT_OPS = REDUCING_OPS - SCAN_OPS
STRICT_FORMS = [(op, algorithm) for op, algorithm in FORMS if op in STRICT_OPS and algorithm in STRICT_ALGORITHMS]
SIZES = range(1, 34)
PART_BYTES = [0, *(4**power for power in range(1, 16)), 2**62]
SCRATCH = Block(Space.SCRATCH, 0)


@pytest.fixture(autouse=True)
def rare_collections():
    """A proof makes millions of tuples, and the collector would look through them again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    yield
    gc.set_threshold(*thresholds)


def schedules_of(op, algorithm, size, root=0, strict=False):
    layout = Layout(size, shared_memory=True, algorithm=None, strict=strict)
    return [build_schedule(op, algorithm, rank, root, layout) for rank in range(size)]


def roots(op, size):
    return sorted({0, 1 % size, size // 2, size - 1}) if op in ROOTED_OPS else [0]


@pytest.mark.parametrize(("op", "algorithm"), FORMS)
def test_schedule_is_right(op, algorithm):
    for size in SIZES:
        for root in roots(op, size):
            plain, strict = (schedules_of(op, algorithm, size, root, strict) for strict in (False, True))
            check(op, strict, root, strict=(op, algorithm) in STRICT_FORMS)
            if plain != strict:
                check(op, plain, root)


@pytest.mark.parametrize("op", [Op.GATHER, Op.SCATTER])
def test_the_form_for_uneven_parts_passes_on_no_part_of_another_rank(op):
    for size in SIZES:
        steps = [step for schedule in schedules_of(op, "mesh", size, size // 2) for step in schedule.steps]
        assert {field.space for step in steps for field in step if isinstance(field, Block)} == {
            Space.INPUT,
            Space.OUTPUT,
        }


def ways_to_place(size):
    """Even, uneven and interleaved hosts; every rank alone; and seeded random ones."""
    generator = random.Random(size)
    labels = [[rank // per_host for rank in range(size)] for per_host in (1, 2, 3, size - 1)]
    labels += [[rank % 2 for rank in range(size)]]
    labels += [[generator.randrange(hosts) for _ in range(size)] for hosts in (3, 7)]
    return {tuple(map(tuple, group_by(each).values())) for each in labels}


@pytest.mark.parametrize(("op", "algorithm"), [form for form in FORMS if form[1].startswith("two_level")])
def test_two_level_schedule_is_right_and_crosses_the_network_no_more_than_it_must(op, algorithm):
    for size in SIZES[1:]:
        for hosts, root in product(ways_to_place(size), roots(op, size)):
            layout = Layout(size, shared_memory=False, algorithm=None, strict=False, hosts=hosts)
            schedules = [build_schedule(op, algorithm, rank, root, layout) for rank in range(size)]
            check(op, schedules, root)
            host_of = {rank: ranks for ranks in hosts for rank in ranks}
            crossings = sum(
                peer not in host_of[rank]
                for rank, schedule in enumerate(schedules)
                for step in without_headers(schedule.steps)
                if isinstance(step, Send)
                for peer in step.peers
            )
            units = {Op.ALL_REDUCE: 2 * schedules[0].pieces, Op.BROADCAST: 1, Op.REDUCE: 1}.get(op, size)
            assert crossings == units * (len(hosts) - 1)


def test_local_work_comes_between_a_send_to_another_host_and_its_answer():
    layout = Layout(4, shared_memory=False, algorithm=None, strict=False, hosts=((0, 1), (2, 3)))
    steps = build_schedule(Op.ALL_REDUCE, "two_level_ring", 0, 0, layout).steps
    peers = [step.peers[0] if isinstance(step, Send) else step.peer for step in steps]
    assert peers == [1, 1, 2, 1, 1, 2, 2, 1, 1, 2, 1, 1]


def test_the_strict_order_is_the_documented_one():
    assert strict_fold(range(3)) == Pair(Pair(0, 2), 1)
    assert strict_fold(range(4)) == Pair(Pair(0, 2), Pair(1, 3))
    assert strict_fold(range(5)) == Pair(Pair(Pair(0, 4), 2), Pair(1, 3))


def test_two_shot_copies_nothing_but_the_results():
    for schedule in schedules_of(Op.ALL_REDUCE, "two_shot", 8):
        assert [type(step) for step in schedule.steps] == [Send] * 7 + [Fold] + [Send] + [Receive] * 7
        assert schedule.lends


def test_nhr_sends_the_published_units():
    steps = schedules_of(Op.REDUCE_SCATTER, "nhr", 5)[0].steps
    sends = [(*step.peers, step.source.index) for step in steps if isinstance(step, Send)]
    assert sends == [(4, 4), (4, 2), (3, 3), (1, 1)]


def on_two_ranks(steps, **flags):
    return [Schedule(tuple(steps(1 - rank)), **flags) for rank in range(2)]


def edited(op, algorithm, size, rank, edit):
    schedules = schedules_of(op, algorithm, size)
    schedules[rank] = replace(schedules[rank], steps=tuple(edit(schedules[rank].steps)))
    return schedules


def flagged(schedules, **flags):
    return [replace(schedule, **flags) for schedule in schedules]


def root_doing(*steps):
    """A reduce on two ranks, with these steps on the root."""
    return edited(Op.REDUCE, "mesh", 2, 0, lambda _: [Send((1,), None), *steps])


BROKEN = {
    "a contribution twice": (
        Op.REDUCE,
        root_doing(ReceiveReduce(1, OUTPUT, INPUT), Reduce(OUTPUT, OUTPUT, INPUT)),
        "surplus",
    ),
    "a contribution missing": (Op.REDUCE, root_doing(Receive(1, OUTPUT)), "missing"),
    "an output left alone": (Op.REDUCE, root_doing(Receive(1, SCRATCH)), "never written"),
    "unwritten scratch": (Op.REDUCE, root_doing(ReceiveReduce(1, OUTPUT, SCRATCH)), "unwritten"),
    "unwritten output": (Op.REDUCE, root_doing(ReceiveReduce(1, OUTPUT, OUTPUT)), "unwritten"),
    "a written input": (Op.REDUCE, root_doing(ReceiveReduce(1, INPUT, INPUT), Copy(OUTPUT, INPUT)), "its input"),
    "wrong only in place": (Op.REDUCE, root_doing(Receive(1, OUTPUT), Reduce(OUTPUT, INPUT, OUTPUT)), "missing"),
    "too much scratch": (Op.REDUCE, root_doing(Receive(1, Block(Space.SCRATCH, 0, 4))), "too many scratch"),
    "an output off the root": (
        Op.REDUCE,
        edited(Op.REDUCE, "mesh", 2, 1, lambda steps: [Copy(OUTPUT, INPUT), *steps]),
        "has no",
    ),
    "an unmatched header": (
        Op.BARRIER,
        edited(Op.BARRIER, "recursive_doubling", 2, 0, lambda steps: [*steps, Send((1,), None)]),
        "unmatched send",
    ),
    "an unmatched send": (
        Op.ALL_GATHER,
        edited(Op.ALL_GATHER, "mesh", 2, 0, lambda steps: [*steps, Send((1,), INPUT)]),
        "unmatched send",
    ),
    "the wrong part": (
        Op.ALL_TO_ALL,
        on_two_ranks(lambda peer: [Send((peer,), input_block(1 - peer)), Receive(peer, output_block(peer))]),
        "different length",
    ),
    "both receive first": (
        Op.ALL_REDUCE,
        on_two_ranks(lambda peer: [ReceiveReduce(peer, OUTPUT, INPUT), Send((peer,), INPUT)]),
        "deadlock",
    ),
    "both overfill the window": (
        Op.ALL_REDUCE,
        on_two_ranks(lambda peer: [Send((peer,), INPUT)] * 3 + [ReceiveReduce(peer, OUTPUT, INPUT)] * 3),
        "deadlock",
    ),
    "an unsafe lend": (Op.ALL_REDUCE, flagged(schedules_of(Op.ALL_REDUCE, "one_shot", 3), lends=True), "unsafe lend"),
    "operands that differ by rank": (
        Op.ALL_REDUCE,
        on_two_ranks(lambda peer: [Send((peer,), INPUT), ReceiveReduce(peer, OUTPUT, INPUT)], redundant=True),
        "folded differently",
    ),
    "undeclared redundancy": (
        Op.ALL_REDUCE,
        flagged(schedules_of(Op.ALL_REDUCE, "recursive_doubling", 4), redundant=False),
        "redundant",
    ),
    "more pieces than ranks": (Op.ALL_REDUCE, flagged(schedules_of(Op.ALL_REDUCE, "ring", 2), pieces=3), "pieces"),
    "a one-way edge": (
        Op.BROADCAST,
        [Schedule(without_headers(each.steps)) for each in schedules_of(Op.BROADCAST, "tree", 4)],
        "unconfirmed",
    ),
    "a scan from right to left": (
        Op.SCAN,
        edited(Op.SCAN, "pipeline", 2, 1, lambda steps: [steps[0], ReceiveReduce(0, OUTPUT, INPUT)]),
        "left to right",
    ),
    "an inclusive scan for an exclusive one": (Op.EXCLUSIVE_SCAN, schedules_of(Op.SCAN, "pipeline", 3), "missing"),
    "a short barrier": (
        Op.BARRIER,
        [replace(each, steps=each.steps[:2]) for each in schedules_of(Op.BARRIER, "recursive_doubling", 3)],
        "before all have entered",
    ),
}


@pytest.mark.parametrize("mistake", BROKEN)
def test_checker_rejects(mistake):
    op, schedules, complaint = BROKEN[mistake]
    with pytest.raises(ScheduleError, match=complaint):
        check(op, schedules)


@pytest.mark.parametrize(
    ("op", "schedules"),
    [
        (Op.ALL_REDUCE, schedules_of(Op.ALL_REDUCE, "ring", 4)),
        (Op.REDUCE, root_doing(ReceiveReduce(1, OUTPUT, INPUT, received_first=True))),
    ],
    ids=["another tree", "swapped operands"],
)
def test_checker_rejects_a_wrong_order(op, schedules):
    check(op, schedules)
    with pytest.raises(ScheduleError, match="strict order"):
        check(op, schedules, strict=True)


@pytest.mark.parametrize("op", Op)
def test_every_choice_exists_and_strict_beats_the_override(op):
    for size, shared_memory, override, strict in product(
        (1, 2, 3, 5, 16, 17, 100), (False, True), (None, *ALGORITHMS), (False, True)
    ):
        layout = Layout(size, shared_memory, override, strict)
        for part_bytes, floating in product(PART_BYTES, (False, True)):
            chosen = choose_algorithm(op, part_bytes, layout, floating=floating)
            allowed = STRICT_FORMS if strict and floating and op in STRICT_OPS else FORMS
            assert (op, chosen) in allowed
            assert chosen == override or (op, override) not in allowed


@pytest.mark.parametrize(
    ("op", "override", "part_bytes", "expected"),
    [
        (Op.ALL_GATHER, "one_shot", 8, "mesh"),
        (Op.BROADCAST, "two_shot", 2**30, "mesh"),
        (Op.ALL_REDUCE, "mesh", 8, "one_shot"),
        (Op.ALL_REDUCE, "mesh", 2**30, "two_shot"),
    ],
)
def test_the_mesh_names_are_one_family(op, override, part_bytes, expected):
    layout = Layout(32, shared_memory=False, algorithm=override, strict=False)
    assert choose_algorithm(op, part_bytes, layout, floating=True) == expected


@pytest.mark.parametrize("op", [Op.ALL_REDUCE, Op.REDUCE_SCATTER, Op.ALL_GATHER, Op.BROADCAST])
def test_many_ranks_are_not_meshed(op):
    for strict, part_bytes in product((False, True), PART_BYTES):
        layout = Layout(MESH_MAX_RANKS + 1, shared_memory=True, algorithm=None, strict=strict)
        assert choose_algorithm(op, part_bytes, layout, floating=True) not in ("one_shot", "two_shot", "mesh")


def test_every_algorithm_name_has_a_schedule():
    assert {algorithm for _, algorithm in FORMS} == set(ALGORITHMS)
