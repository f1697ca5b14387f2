"""Turns a call and its schedule into instructions, with every length and header worked out."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Final, NamedTuple

from hcomm_proto.call import Call
from hcomm_proto.dtypes import FLOATING_DTYPES, Array
from hcomm_proto.ops import REDUCING_OPS, SINGLE_PART_OPS, Op
from hcomm_proto.session import Explanation
from hcomm_proto.staging import Geometry, floor_power_of_two
from hcomm_service.algorithms.choice import Layout, build_schedule, choose_algorithm
from hcomm_service.algorithms.schedule import (
    SLOTS_PER_RANK,
    Block,
    Copy,
    Receive,
    ReceiveReduce,
    Reduce,
    Send,
    Space,
    Step,
)
from hcomm_service.engine import kernels
from hcomm_service.links.frames import TAIL, Kind
from hcomm_service.links.link import CAPTURE, LEND, REPEAT

# A frame, the block it came from and the block it goes to stay in a core's cache.
CHUNK_BYTES_MAX = 512 << 10
_UNKNOWN_PART_BYTES = 1 << 62

SEND: Final = 0
RECEIVE_REDUCE: Final = 1
RECEIVE_REDUCE_SWAPPED: Final = 2
RECEIVE: Final = 3
SEND_HEADER: Final = 4
RECEIVE_HEADER: Final = 5
REDUCE: Final = 6
COPY: Final = 7


def chunk_bytes(geometry: Geometry) -> int:
    """The largest frame of a collective."""
    return min(CHUNK_BYTES_MAX, geometry.split_segment_bytes)


def scratch_bytes(geometry: Geometry) -> int:
    return SLOTS_PER_RANK * geometry.size * chunk_bytes(geometry)


class Instruction(NamedTuple):
    """`target`, `left` and `right` index the round's blocks. A send or a copy reads `left`."""

    action: int
    peer: int = -1
    tail: bytes = b""
    size_bytes: int = 0
    target: int = 0
    left: int = 0
    right: int = 0
    mode: int = CAPTURE


class Round(NamedTuple):
    instructions: list[Instruction]
    # The blocks: (part, start, stop) within the round's window, or None if they are simply the parts. Then scratch.
    slices: list[tuple[int, int, int]] | None
    scratch: list[Array]


class Plan:
    """How one rank runs one call. Lengths and offsets count elements of the wire dtype."""

    def __init__(self, call: Call, layout: Layout, geometry: Geometry, scratch: Array) -> None:
        self.dtype = call.wire_dtype
        self._call = call
        self._scratch = scratch
        self._chunk_bytes = chunk_bytes(geometry)
        input_bytes, output_bytes = call.part_bytes(geometry.rank, layout.size)
        self.size_bytes = max(sum(input_bytes), sum(output_bytes))
        self._inputs = len(input_bytes)
        self._lengths = [size_bytes // self.dtype.itemsize for size_bytes in input_bytes + output_bytes]
        self._distinct_lengths = sorted(set(self._lengths))
        self.length = max(self._lengths, default=0)

        floating = call.op in REDUCING_OPS and call.dtype in FLOATING_DTYPES
        agreed_bytes = _UNKNOWN_PART_BYTES if call.send_counts else self.length * self.dtype.itemsize
        self.algorithm = choose_algorithm(call.op, agreed_bytes, layout, floating=floating)
        self._schedule = schedule = build_schedule(call.op, self.algorithm, geometry.rank, call.root, layout)
        window_bytes = min(floor_power_of_two(self._chunk_bytes * schedule.pieces), geometry.segment_bytes)
        self.window = window_bytes // self.dtype.itemsize
        self.peers = sorted({peer for step in schedule.steps for peer in _peers_of(step)})

        self.kernel = kernels.kernel_for(call.reduction, self.dtype, min(self.length, self.window) // schedule.pieces)
        # The last touches to a reduction's output, once no peer reads it any more.
        self.finishers: list[Callable[[Array], None]] = []
        if sum(output_bytes) and call.reduction == "avg":
            self.finishers.append(partial(kernels.divide, divisor=layout.size))
        if sum(output_bytes) and floating and (schedule.redundant or layout.strict):
            self.finishers.append(kernels.nan_unifier(self.length))
        self._rounds: dict[tuple[int, ...], Round] = {}
        self._link_kinds: Mapping[int, str] = {}
        self.first_round = self._compile(0)

    def bind(self, link_kinds: Mapping[int, str]) -> None:
        """Once the links are known: a payload that goes to several peers over shm is then staged once."""
        self._link_kinds = link_kinds
        self.first_round = self._compile(0)

    def round_at(self, offset: int) -> Round:
        if not offset:
            return self.first_round
        shape = tuple([self._in_window(length, offset) for length in self._distinct_lengths])
        if shape not in self._rounds:
            self._rounds[shape] = self._compile(offset)
        return self._rounds[shape]

    def explain(self) -> Explanation:
        def sent_bytes(round_: Round) -> int:
            return sum(step.size_bytes for step in round_.instructions if step.action == SEND)

        full_rounds, rest = divmod(self.length, self.window)
        last_bytes = sent_bytes(self.round_at(full_rounds * self.window)) if rest else 0
        return Explanation(
            algorithm=self.algorithm,
            steps=len(self.first_round.instructions),
            rounds=max(full_rounds + bool(rest), 1),
            sent_bytes=full_rounds * sent_bytes(self.first_round) + last_bytes,
        )

    def _in_window(self, length: int, offset: int) -> int:
        return min(max(length - offset, 0), self.window)

    def _extent(self, block: Block, offset: int) -> tuple[int, int, int]:
        """The block's part, and its start and stop in the window."""
        first_part = self._inputs if block.space is Space.OUTPUT else 0
        if self._call.op in SINGLE_PART_OPS:
            length, pieces = self._in_window(self.length, offset), self._schedule.pieces
            return first_part, length * block.index // pieces, length * (block.index + 1) // pieces
        if block.space is Space.SCRATCH and self._call.op is not Op.REDUCE_SCATTER:
            return 0, 0, self._in_window(self.length, offset)
        part = first_part + block.index
        return part, 0, self._in_window(self._lengths[part], offset)

    def _compile(self, offset: int) -> Round:
        blocks = sorted(dict.fromkeys(b for step in self._schedule.steps for b in _blocks_of(step)), key=_is_scratch)
        extents = {block: self._extent(block, offset) for block in blocks}
        slices = [extents[block] for block in blocks if not _is_scratch(block)]
        scratch = [
            self._scratch[block.slot * self._chunk_bytes :].view(self.dtype)[: stop - start]
            for block, (_, start, stop) in extents.items()
            if _is_scratch(block)
        ]
        whole = not scratch and self.length <= self.window and self._schedule.pieces == 1
        numbers = {block: extents[block][0] if whole else number for number, block in enumerate(blocks)}
        instructions = [
            instruction
            for step in self._schedule.steps
            for instruction in self._translate(step, extents, numbers)
            # The first round has compared signatures, so later ones leave out whatever is empty.
            if instruction.size_bytes or (not offset and instruction.peer >= 0)
        ]
        return Round(instructions, None if whole else slices, scratch)

    def _translate(
        self, step: Step, extents: dict[Block, tuple[int, int, int]], numbers: dict[Block, int]
    ) -> Iterator[Instruction]:
        block = step.source if isinstance(step, Send) else step.target
        part, start, stop = extents[block] if block else (0, 0, 0)
        size_bytes = (stop - start) * self.dtype.itemsize
        # In an uneven all-to-all the signature cannot hold the counts, since no two ranks know the same ones.
        whole_bytes = self._lengths[part] * self.dtype.itemsize if self._call.send_counts else 0
        tail = TAIL.pack(whole_bytes, 0, size_bytes, Kind.COLLECTIVE)
        match step:
            case Send(peers, source) if source and size_bytes:
                mode = LEND if self._schedule.lends and not _is_scratch(source) else CAPTURE
                kinds_sent = set()
                for peer in peers:
                    kind = self._link_kinds.get(peer, peer)
                    repeat = REPEAT if kind in kinds_sent else 0
                    kinds_sent.add(kind)
                    yield Instruction(SEND, peer, tail, size_bytes, left=numbers[source], mode=mode | repeat)
            case Send(peers, _):
                yield from (Instruction(SEND_HEADER, peer, tail) for peer in peers)
            case Receive(peer, target) if target and size_bytes:
                yield Instruction(RECEIVE, peer, tail, size_bytes, numbers[target])
            case ReceiveReduce(peer, target, local, received_first) if size_bytes:
                action = RECEIVE_REDUCE_SWAPPED if received_first else RECEIVE_REDUCE
                yield Instruction(action, peer, tail, size_bytes, numbers[target], numbers[local])
            case Receive() | ReceiveReduce():
                yield Instruction(RECEIVE_HEADER, step.peer, tail)
            case Reduce(target, left, right):
                yield Instruction(REDUCE, -1, b"", size_bytes, numbers[target], numbers[left], numbers[right])
            case Copy(target, source):
                yield Instruction(COPY, -1, b"", size_bytes, numbers[target], numbers[source])


def _is_scratch(block: Block) -> bool:
    return block.space is Space.SCRATCH


def _blocks_of(step: Step) -> Iterator[Block]:
    return (field for field in step if isinstance(field, Block))


def _peers_of(step: Step) -> tuple[int, ...]:
    if isinstance(step, Send):
        return step.peers
    return (step.peer,) if isinstance(step, Receive | ReceiveReduce) else ()
