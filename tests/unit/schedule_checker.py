"""Runs every rank's schedule on symbols instead of numbers, and raises `ScheduleError` at the first broken promise.

A value is an `Input`, `IDENTITY` or a `Pair` of values.

A block's *extent* names its length: blocks are known to be equally long only if their extents are equal. So a proof
holds for uneven parts too. Receives name their peer, so every interleaving computes the same values and meets the same
deadlocks, and one run stands for all. Lending does depend on timing, so it is judged by happens-before.
"""

from collections import Counter, defaultdict, deque
from functools import reduce
from typing import NamedTuple

from hcomm_proto.ops import REDUCING_OPS, ROOTED_OPS, SCAN_OPS, SINGLE_PART_OPS, Op, part_counts
from hcomm_service.algorithms.schedule import (
    LINK_WINDOW_FRAMES,
    SLOTS_PER_RANK,
    Copy,
    Fold,
    Identity,
    Receive,
    ReceiveReduce,
    Reduce,
    Send,
    Space,
)

INPUT, OUTPUT, SCRATCH = Space.INPUT, Space.OUTPUT, Space.SCRATCH
RECEIVES = (Receive, ReceiveReduce)
IDENTITY = "identity"
ROUNDS = LINK_WINDOW_FRAMES + 1  # Enough for a rank that only sends to fill its window.


class ScheduleError(Exception):
    pass


class Input(NamedTuple):
    rank: int
    index: int


class Pair(NamedTuple):
    left: object
    right: object


class Frame(NamedTuple):
    round: int
    extent: object  # None in a bare header.
    value: object
    event: int  # One bit, which stands for the receipt of this frame if it is lent.
    past: int  # The receipts that happened before it was sent.
    heard: int  # One bit for each rank known to have entered the call.


def strict_fold(values):
    values = list(values)
    while len(values) > 1:
        kept = 1
        while 2 * kept < len(values):
            kept *= 2
        for index in range(kept, len(values)):
            values[index - kept] = Pair(values[index - kept], values[index])
        del values[kept:]
    return values[0]


def leaves(value):
    return leaves(value.left) + leaves(value.right) if isinstance(value, Pair) else [value]


def without_headers(steps):
    return tuple(step for step in steps if None not in step)


def check(op, schedules, root=0, *, strict=False):
    """Prove that `schedules`, one for each rank, perform `op`, both with separate outputs and in place."""
    _check_limits(op, schedules)
    if op in ROOTED_OPS | SCAN_OPS:
        _check_edges(schedules)
    _Run(op, schedules, root, strict, in_place=False).finish(ROUNDS)
    if op not in (Op.BROADCAST, Op.ALL_TO_ALL, Op.BARRIER):
        _Run(op, schedules, root, strict, in_place=True).finish(1)


def sums_of(op, schedules, root=0):
    """Every rank's outputs, as trees of the ranks whose values they add."""

    def ranks_in(value):
        return Pair(*map(ranks_in, value)) if isinstance(value, Pair) else getattr(value, "rank", value)

    run = _Run(op, schedules, root, strict=False, in_place=False)
    run.finish(1)
    return [ranks_in(value) for rank in run.ranks for value in rank.results]


def _check_limits(op, schedules):
    size = len(schedules)
    pieces = {schedule.pieces for schedule in schedules}
    if len(pieces) > 1 or not 1 <= min(pieces) <= (size if op in SINGLE_PART_OPS else 1):
        raise ScheduleError(f"bad number of pieces: {pieces}")


def _check_edges(schedules):
    edges = {
        (rank, peer)
        for rank, schedule in enumerate(schedules)
        for step in schedule.steps
        if isinstance(step, Send)
        for peer in step.peers
    }
    if one_way := [edge for edge in edges if edge[::-1] not in edges]:
        raise ScheduleError(f"unconfirmed edges: {one_way}")


class _Run:
    """All ranks, joined by links that hold `LINK_WINDOW_FRAMES` frames."""

    def __init__(self, op, schedules, root, strict, in_place):
        self.op, self.root, self.strict, self.in_place = op, root, strict, in_place
        self.size = len(schedules)
        self.links = defaultdict(deque)
        self.events = 0
        self.ranks = [_Rank(self, rank, schedule) for rank, schedule in enumerate(schedules)]

    def finish(self, rounds):
        running = {rank.rank: rank.run(rounds) for rank in self.ranks}
        while running:
            before = sum(rank.steps_done for rank in self.ranks), len(running)
            running = {rank: program for rank, program in running.items() if next(program, None)}
            if (sum(rank.steps_done for rank in self.ranks), len(running)) == before:
                raise ScheduleError(f"deadlock: { {rank: next(program) for rank, program in running.items()} }")
        if unread := [link for link, frames in self.links.items() if frames]:
            raise ScheduleError(f"unmatched send on links {unread}")
        if self.op is Op.BARRIER and any(rank.heard.bit_count() < self.size for rank in self.ranks):
            raise ScheduleError("a rank leaves the barrier before all have entered")
        self._check_outputs()
        self._check_redundancy()

    def _check_outputs(self):
        on_rank_0 = {}
        for rank in self.ranks:
            for index, value in enumerate(rank.results):
                where = f"rank {rank.rank}, output {index}"
                if value is None:
                    raise ScheduleError(f"{where} is never written")
                if self.op is Op.ALL_REDUCE and value == on_rank_0.get(index):
                    continue
                due = self._due(rank.rank, index)
                if due == [value]:
                    continue
                found = Counter(leaves(value))
                if missing := Counter(due) - found:
                    raise ScheduleError(f"{where} is missing {list(missing)}")
                if surplus := found - Counter(due):
                    raise ScheduleError(f"{where} has a surplus of {list(surplus)}")
                if self.op in SCAN_OPS and value != reduce(Pair, due):
                    raise ScheduleError(f"{where} is not reduced from left to right")
                if self.strict and value != strict_fold(due):
                    raise ScheduleError(f"{where} is not in the strict order")
                if self.op is Op.ALL_REDUCE and on_rank_0.setdefault(index, value) != value:
                    raise ScheduleError(f"{where} is folded differently on another rank")

    def _due(self, rank, index):
        """The inputs that belong in an output block."""
        if self.op in SCAN_OPS:
            return [Input(source, index) for source in range(rank + (self.op is Op.SCAN))] or [IDENTITY]
        if self.op in REDUCING_OPS:
            block = rank if self.op is Op.REDUCE_SCATTER else index
            return [Input(source, block) for source in range(self.size)]
        match self.op:
            case Op.BROADCAST:
                return [Input(self.root, index)]
            case Op.SCATTER:
                return [Input(self.root, rank)]
            case Op.ALL_TO_ALL:
                return [Input(index, rank)]
            case Op.ALL_GATHER | Op.GATHER:
                return [Input(index, 0)]

    def _check_redundancy(self):
        computed = Counter(value for rank in self.ranks for value in set(rank.computed))
        repeated = any(count > 1 for count in computed.values())
        if any(rank.schedule.redundant != repeated for rank in self.ranks):
            raise ScheduleError(f"`redundant` should be {repeated}")


class _Rank:
    def __init__(self, run, rank, schedule):
        self.world, self.rank, self.schedule = run, rank, schedule
        inputs, outputs = (count * schedule.pieces for count in part_counts(run.op, rank, run.size, run.root))
        scratch = schedule.pieces if run.op in SINGLE_PART_OPS else run.size
        self.inputs = [self._place(INPUT, index) for index in range(inputs)]
        self.outputs = [self._place(OUTPUT, index) for index in range(outputs)]
        self.scratch_extents = range(scratch)
        self.peers = set(range(run.size)) - {rank}
        self.steps_done = self.past = 0
        self.heard = 1 << rank

    def run(self, rounds):
        """Yields the step it is blocked at."""
        links = self.world.links
        fresh = {cell: (extent, Input(self.rank, index)) for index, (cell, extent) in enumerate(self.inputs)}
        later_steps = without_headers(self.schedule.steps)
        for self.round in range(rounds):
            # Each round has a fresh window, and may not count on what the last left in scratch.
            self.memory, self.loans, self.computed = dict(fresh), defaultdict(int), []
            for step in later_steps if self.round else self.schedule.steps:
                if isinstance(step, Send):
                    # Waiting for room at all peers at once is the harshest reading of a multi-peer send.
                    for peer in step.peers:
                        while len(links[self.rank, peer]) >= LINK_WINDOW_FRAMES:
                            yield step
                    self._send(step)
                elif isinstance(step, RECEIVES):
                    while not links[step.peer, self.rank]:
                        yield step
                    self._receive(step, links[step.peer, self.rank].popleft())
                elif isinstance(step, Fold):
                    while not all(links[peer, self.rank] for peer in step.ranks if peer != self.rank):
                        yield step
                    self._fold(step, links)
                elif isinstance(step, Reduce):
                    self._reduce(step.target, self._read(step.left), self._read(step.right))
                elif isinstance(step, Identity):
                    self._write(step.target, self._locate(step.target)[1], IDENTITY)
                elif isinstance(step, Copy) and self._locate(step.target) != self._locate(step.source):
                    self._write(step.target, *self._read(step.source))
                self.steps_done += 1
            self._end_round()

    def _end_round(self):
        results = [self.memory[cell][1] if cell in self.memory else None for cell, _ in self.outputs]
        if self.round and results != self.results:
            raise ScheduleError(f"rank {self.rank} gets another result in round {self.round}")
        self.results = results

    def _send(self, step):
        if not step.peers or not self.peers.issuperset(step.peers):
            raise ScheduleError(f"rank {self.rank} has bad peers in {step}")
        extent, value = (None, None) if step.source is None else self._read(step.source)
        lent = self.schedule.lends and step.source is not None and step.source.space is not SCRATCH
        for peer in step.peers:
            event = lent << self.world.events
            self.world.events += lent
            self.world.links[self.rank, peer].append(Frame(self.round, extent, value, event, self.past, self.heard))
            if lent:
                self.loans[self._locate(step.source)[0]] |= event

    def _fold(self, step, links):
        if step.ranks.count(self.rank) != 1 or len(set(step.ranks)) < len(step.ranks):
            raise ScheduleError(f"rank {self.rank} has bad peers in {step}")
        extents, values = zip(
            *(
                self._read(step.own) if peer == self.rank else self._take(step, links[peer, self.rank].popleft())
                for peer in step.ranks
            ),
            strict=True,
        )
        if len(set(extents)) > 1:
            raise ScheduleError(f"rank {self.rank} reduces blocks of different lengths into {step.target}")
        self.computed.append(value := strict_fold(values))
        self._write(step.target, extents[0], value)

    def _take(self, step, frame):
        if frame.round != self.round or (frame.extent is None) != (step.target is None):
            raise ScheduleError(f"unmatched send: rank {self.rank} meets the wrong frame at {step}")
        self.past |= frame.past | frame.event
        self.heard |= frame.heard
        return frame.extent, frame.value

    def _receive(self, step, frame):
        received = self._take(step, frame)
        if isinstance(step, ReceiveReduce):
            local = self._read(step.local)
            self._reduce(step.target, *((received, local) if step.received_first else (local, received)))
        elif step.target is not None:
            self._write(step.target, *received)

    def _reduce(self, target, left, right):
        if left[0] != right[0]:
            raise ScheduleError(f"rank {self.rank} reduces blocks of different lengths into {target}")
        value = Pair(left[1], right[1])
        self.computed.append(value)
        self._write(target, left[0], value)

    def _read(self, block):
        cell, extent = self._locate(block)
        if cell not in self.memory:
            raise ScheduleError(f"rank {self.rank} reads unwritten {block}")
        if self.memory[cell][0] != extent:
            raise ScheduleError(f"rank {self.rank} reads {block}, which was written with a different length")
        return self.memory[cell]

    def _write(self, block, extent, value):
        cell, expected = self._locate(block)
        if block.space is INPUT:
            raise ScheduleError(f"rank {self.rank} writes its input {block}")
        if extent != expected:
            raise ScheduleError(f"rank {self.rank} fills {block} with data of a different length")
        if self.loans.pop(cell, 0) & ~self.past:
            raise ScheduleError(f"unsafe lend: rank {self.rank} overwrites {block} while a peer may be reading it")
        self.memory[cell] = extent, value

    def _locate(self, block):
        """A block's memory cell and extent."""
        space, index, slot = block
        if space is SCRATCH:
            if not 0 <= slot < SLOTS_PER_RANK * self.world.size:
                raise ScheduleError(f"rank {self.rank} uses too many scratch slots: {block}")
            if index in self.scratch_extents:
                return ("scratch", slot), index
        elif 0 <= index < len(places := self.inputs if space is INPUT else self.outputs):
            return places[index]
        raise ScheduleError(f"rank {self.rank} has no {block}")

    def _place(self, space, index):
        """In place, the input and the output of one extent are one cell."""
        op = self.world.op
        if op is Op.ALL_TO_ALL:
            extent = (self.rank, index) if space is INPUT else (index, self.rank)
        elif space is INPUT:
            extent = self.rank if op in (Op.ALL_GATHER, Op.GATHER) else index
        else:
            extent = self.rank if op in (Op.REDUCE_SCATTER, Op.SCATTER) else index
        return ("both" if self.world.in_place else space.value, extent), extent
