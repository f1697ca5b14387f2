"""Turns a call and its schedule into a program for the executor."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hcomm_proto.collective.call import Call
from hcomm_proto.collective.staging import Geometry, floor_power_of_two
from hcomm_proto.dtypes import FLOATING_DTYPES, WIDE, WIDE_NAME, DType
from hcomm_proto.ops import REDUCING_OPS, SINGLE_PART_OPS, Op, part_counts
from hcomm_proto.session import Explanation
from hcomm_service.algorithms.batches import stages_of
from hcomm_service.algorithms.choice import Layout, build_schedule, choose_algorithm
from hcomm_service.algorithms.schedule import (
    SLOTS_PER_RANK,
    Block,
    Copy,
    Fold,
    Identity,
    Receive,
    ReceiveReduce,
    Reduce,
    Send,
    Space,
    Step,
)
from hcomm_service.engine.kernel import Kernel
from hcomm_service.engine.program import SMALL_FRAME_BYTES, Action, Program, Routine
from hcomm_service.links.link import Mode

_ROUTINES_MAX = 256
_UNKNOWN_PART_BYTES = 1 << 62
# As in program.pxd.
_NO_BLOCK = _SCRATCH = _LONGEST_PART = -1

_kernel_for = lru_cache(Kernel)


def scratch_bytes(geometry: Geometry) -> int:
    return SLOTS_PER_RANK * geometry.size * geometry.batch_rounds_max * geometry.frame_bytes_max


class Location(NamedTuple):
    """A block lies in `part`, or in scratch `slot`. It is as long as piece `piece` of `measured_part`'s window."""

    part: int
    measured_part: int
    piece: int
    slot: int


class Operand(NamedTuple):
    """What an instruction reads from or sends to: a peer or a block."""

    is_peer: bool
    number: int  # A rank, or a block.


class Instruction(NamedTuple):
    """One step of a schedule, in the form that the executor runs. program.pxd explains each action."""

    action: Action
    block: int
    operands: list[Operand]
    mode: Mode = Mode.CAPTURE
    starts_stage: bool = False


class Compiler:
    """Compiles the calls of one lane, and caches the routines that calls of different sizes share."""

    def __init__(self, layout: Layout, geometry: Geometry) -> None:
        self._layout = layout
        self._geometry = geometry
        self._routines: dict[tuple[Op, str, int, bool, bool], Routine] = {}

    def compile(self, call: Call, lane: object = None) -> Program:
        layout, geometry = self._layout, self._geometry
        floating = call.op in REDUCING_OPS and call.dtype in FLOATING_DTYPES
        algorithm = self._choose(call, floating)
        # The call that follows confirms the edges, so this one need not spend a round trip on that.
        is_one_way = bool(call.preamble_of) and call.op in (Op.GATHER, Op.SCATTER)
        key = call.op, algorithm, call.root, floating and layout.strict, is_one_way
        if key not in self._routines:
            if len(self._routines) == _ROUTINES_MAX:
                del self._routines[next(iter(self._routines))]
            self._routines[key] = self._translate(*key)
        routine = self._routines[key]
        frame_bytes = geometry.frame_bytes_max
        # In these algorithms, the order of a sum does not depend on where a call is cut.
        if layout.small_frames and (algorithm == "two_shot" or (call.op, algorithm) == (Op.REDUCE_SCATTER, "mesh")):
            frame_bytes = min(frame_bytes, SMALL_FRAME_BYTES)
        element, element_name = (WIDE, WIDE_NAME) if call.reduces_wide else (call.wire_dtype, call.wire_dtype.name)
        return Program(
            call,
            lane,
            geometry,
            routine,
            algorithm=algorithm,
            kernel=_kernel_for(element_name, call.reduction) if call.op in REDUCING_OPS else None,
            window_bytes=min(floor_power_of_two(frame_bytes * routine.schedule.pieces), geometry.round_bytes_max),
            identity=_identity(element, call.reduction) if call.op is Op.EXCLUSIVE_SCAN else b"",
        )

    def explain(self, call: Call) -> Explanation:
        call.check_own_counts(self._geometry.rank, self._geometry.size)
        program = self.compile(call)
        full_rounds, rest_bytes = divmod(program.length_bytes, program.window_bytes)
        last_bytes = program.sent_bytes(full_rounds * program.window_bytes)
        return Explanation(
            algorithm=program.algorithm,
            steps=sum(map(_count_steps, program.routine.schedule.steps)),
            rounds=max(full_rounds + bool(rest_bytes), 1),
            sent_bytes=full_rounds * program.sent_bytes(0) + last_bytes,
        )

    def _choose(self, call: Call, floating: bool) -> str:
        if call.has_own_counts and call.op is not Op.ALL_TO_ALL:
            return "mesh"  # In a tree, a rank would pass on parts whose sizes it does not know.
        row_bytes = WIDE.itemsize if call.reduces_wide else call.count * call.item_bytes
        agreed_bytes = _UNKNOWN_PART_BYTES if call.has_own_counts else row_bytes * max(call.counts, default=1)
        averages = call.reduction == "avg"
        return choose_algorithm(call.op, agreed_bytes, self._layout, floating=floating, averages=averages)

    def _translate(self, op: Op, algorithm: str, root: int, is_strict: bool, is_one_way: bool) -> Routine:
        rank, size = self._geometry.rank, self._geometry.size
        schedule = build_schedule(op, algorithm, rank, root, self._layout)
        if is_one_way:
            schedule = replace(schedule, steps=tuple(step for step in schedule.steps if None not in step))
        blocks = dict.fromkeys(block for step in schedule.steps for block in _blocks_of(step))
        numbers = {block: number for number, block in enumerate(blocks)}
        # A lone rank only copies, but `strict` promises the same NaN whatever the input's was.
        copy_action = Action.REDUCE if is_strict and size == 1 else Action.COPY

        def operands(*sources: Block | int) -> list[Operand]:
            return [Operand(True, each) if isinstance(each, int) else Operand(False, numbers[each]) for each in sources]

        def translate(step: Step) -> Instruction:
            match step:
                case Send(peers, source):
                    lends = schedule.lends and source and source.space is not Space.SCRATCH
                    block = numbers[source] if source else _NO_BLOCK
                    return Instruction(Action.SEND, block, operands(*peers), Mode.LEND if lends else Mode.CAPTURE)
                case Receive(peer, target):
                    return Instruction(Action.RECEIVE, numbers[target] if target else _NO_BLOCK, operands(peer))
                case ReceiveReduce(peer, target, local, received_first):
                    sources = operands(peer, local) if received_first else operands(local, peer)
                    return Instruction(Action.REDUCE, numbers[target], sources)
                case Fold(target, own, ranks):
                    sources = operands(*(own if each == rank else each for each in ranks))
                    return Instruction(Action.REDUCE, numbers[target], sources)
                case Reduce(target, left, right):
                    return Instruction(Action.REDUCE, numbers[target], operands(left, right))
                case Copy(target, source):
                    return Instruction(copy_action, numbers[target], operands(source))
                case Identity(target):
                    return Instruction(Action.FILL, numbers[target], [])

        input_count = part_counts(op, rank, size, root)[0]
        locations = [_locate(block, op, input_count) for block in blocks]
        instructions = [
            translate(step)._replace(starts_stage=index == 0)
            for stage in stages_of(schedule.steps)
            for index, step in enumerate(stage)
        ]
        return Routine(schedule, locations, instructions, self._geometry.batch_rounds_max)


def _identity(dtype: DType, reduction: str) -> bytes:
    """The element that `reduction` combines with any other to give that other."""
    if dtype == WIDE:
        return np.array((reduction == "prod", 0), WIDE).tobytes()
    least: float
    most: float
    if dtype.kind == "b":
        least, most = False, True
    elif dtype.kind in "iu":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        least, most = -np.inf, np.inf
    all_ones = -1 if dtype.kind == "i" else most
    return np.array({"prod": 1, "min": most, "max": least, "band": all_ones}.get(reduction, 0), dtype).tobytes()


def _locate(block: Block, op: Op, input_count: int) -> Location:
    first_part = input_count if block.space is Space.OUTPUT else 0
    is_scratch = block.space is Space.SCRATCH
    if op in SINGLE_PART_OPS:
        return Location(_SCRATCH if is_scratch else first_part, _LONGEST_PART, block.index, block.slot)
    part = first_part + block.index
    measured_part = _LONGEST_PART if is_scratch and op is not Op.REDUCE_SCATTER else part
    return Location(_SCRATCH if is_scratch else part, measured_part, 0, block.slot)


def _blocks_of(step: Step) -> Iterator[Block]:
    return (field for field in step if isinstance(field, Block))


def _count_steps(step: Step) -> int:
    """Counts steps as users do: one for each frame, and one for each local copy or reduction."""
    if isinstance(step, Send):
        return len(step.peers)
    return len(step.ranks) - 1 if isinstance(step, Fold) else 1
