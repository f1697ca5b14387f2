"""What long links change in a schedule: batches cannot deadlock or reorder frames, and no sum changes its order."""

from collections import Counter, defaultdict, deque
from dataclasses import replace
from itertools import product

import pytest

from hcomm_proto.collective.staging import Geometry
from hcomm_proto.ops import REDUCING_OPS, Op
from hcomm_service.algorithms.batches import stages_of
from hcomm_service.algorithms.choice import LONG_MESH_MAX_RANKS, Layout, build_schedule, choose_algorithm
from hcomm_service.algorithms.compose import DIRECT_BUILDERS
from hcomm_service.algorithms.phases import INPUT, OUTPUT
from hcomm_service.algorithms.schedule import LINK_WINDOW_FRAMES, Fold, Receive, ReceiveReduce, Schedule, Send
from unit.schedule_checker import ScheduleError, check, sums_of
from unit.test_schedules import FORMS, roots, schedules_of, ways_to_place

DIRECT_FORMS = [(op, algorithm) for op, builders in DIRECT_BUILDERS.items() for algorithm in builders]
SIZES = (*range(2, 10), 12, 17)
MIB = 1 << 20


def layout_of(size, hosts=(), *, strict=False):
    return Layout(size, shared_memory=False, algorithm=None, strict=strict, hosts=hosts)


def far_apart(size, **options):
    return replace(layout_of(size, tuple((rank,) for rank in range(size)), **options), has_long_links=True)


def schedules_in(layout, op, algorithm, root=0):
    return [build_schedule(op, algorithm, rank, root, layout) for rank in range(layout.size)]


def links_of(rank, step):
    if isinstance(step, Send):
        return [(rank, peer) for peer in step.peers]
    if isinstance(step, Fold):
        return [(peer, rank) for peer in step.ranks if peer != rank]
    return [(step.peer, rank)] if isinstance(step, Receive | ReceiveReduce) else []


def run_in_batches(schedules, batch_rounds, window_frames):
    """Runs two batches. A frame is known by its round, and by how many came before it on its link in that round."""
    queues = defaultdict(deque)

    def run(rank):
        counts = Counter()
        for batch, stage in product(range(2), stages_of(schedules[rank].steps)):
            for number, step in product(range(batch * batch_rounds, (batch + 1) * batch_rounds), stage):
                if number and None in step:
                    continue
                links, is_send = links_of(rank, step), isinstance(step, Send)
                while not all(len(queues[link]) < window_frames if is_send else queues[link] for link in links):
                    yield False
                for link in links:
                    counts[link, number] += 1
                    if is_send:
                        queues[link].append((number, counts[link, number]))
                    elif queues[link].popleft() != (number, counts[link, number]):
                        raise ScheduleError(f"rank {rank} meets the wrong frame at {step}")
                yield True

    running = [run(rank) for rank in range(len(schedules))]
    while running:
        moves = [next(each, None) for each in running]
        if all(move is False for move in moves):
            raise ScheduleError("deadlock")
        running = [each for each, move in zip(running, moves, strict=True) if move is not None]
    assert not any(queues.values())


@pytest.mark.parametrize(("op", "algorithm"), FORMS + DIRECT_FORMS)
def test_batches_keep_frames_in_order_and_cannot_deadlock(op, algorithm):
    for size in SIZES:
        placements = ways_to_place(size) if algorithm.startswith("two_level") else [()]
        for hosts, root, batch_rounds in product(placements, roots(op, size)[-2:], (2, 4)):
            schedules = schedules_in(layout_of(size, hosts), op, algorithm, root)
            run_in_batches(schedules, batch_rounds, LINK_WINDOW_FRAMES * batch_rounds)


def test_a_batch_deadlocks_in_the_window_of_a_single_round():
    schedules = [Schedule((Send((1 - rank,), INPUT), ReceiveReduce(1 - rank, OUTPUT, INPUT))) for rank in range(2)]
    with pytest.raises(ScheduleError, match="deadlock"):
        run_in_batches(schedules, LINK_WINDOW_FRAMES + 1, LINK_WINDOW_FRAMES)


@pytest.mark.parametrize(("op", "algorithm"), DIRECT_FORMS)
def test_a_direct_form_is_right_and_makes_the_same_sums(op, algorithm):
    for size in (*SIZES, 33):
        direct, plain = (schedules_of(op, name, size) for name in (algorithm, algorithm.removeprefix("direct_")))
        check(op, direct)
        assert sums_of(op, direct) == sums_of(op, plain)


@pytest.mark.parametrize("op", sorted(REDUCING_OPS))
def test_long_links_never_change_the_order_of_a_sum(op):
    for size, strict in product((2, 3, 4, 6, 17), (False, True)):
        for hosts in ((), far_apart(size).hosts, (tuple(range(1, size)), (0,))):
            short = layout_of(size, hosts, strict=strict)
            pairs = {
                tuple(
                    choose_algorithm(op, 4**power, layout, floating=True, averages=averages)
                    for layout in (short, replace(short, has_long_links=True))
                )
                for power, averages in product(range(15), (False, True))
            }
            for pair in (pair for pair in pairs if pair[0] != pair[1]):
                first, second = (sums_of(op, schedules_in(short, op, algorithm)) for algorithm in pair)
                # Forms that cut the vector differently must each have one order for all of it.
                assert first == second or len({*first, *second}) == 1, (short, pair)


@pytest.mark.parametrize("op", [Op.ALL_REDUCE, Op.REDUCE_SCATTER, Op.ALL_GATHER, Op.ALL_TO_ALL, Op.BARRIER])
def test_a_batch_waits_for_a_long_link_at_most_twice(op):
    for size, part_bytes, floating in product((2, 4, 7, LONG_MESH_MAX_RANKS), (8, 100_000, 64 * MIB), (False, True)):
        layout = far_apart(size)
        schedule = build_schedule(op, choose_algorithm(op, part_bytes, layout, floating=floating), 1, 0, layout)
        wait_count = len(stages_of(schedule.steps)) - 1
        assert wait_count == 1 + (op is Op.ALL_REDUCE and schedule.pieces > 1)


def test_long_links_change_segments_but_not_rounds():
    for size, buffer_bytes in product((1, 2, 3, 4, 7, 100, 4096), (64 << 10, 3 * MIB, 32 * MIB, 1 << 30)):
        short, long = (Geometry.for_buffer(0, size, buffer_bytes, has_long_links=each) for each in (False, True))
        assert (long.frame_bytes_max, long.round_bytes_max) == (short.frame_bytes_max, short.segment_bytes)
        assert long.batch_rounds_max.bit_count() == 1
        assert long.staging_bytes <= max(buffer_bytes // 2, short.staging_bytes)
