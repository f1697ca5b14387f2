"""Mesh: every member talks straight to every other.

For p members a phase is one step of p - 1 units over p - 1 links. *Two-shot* all-reduce is the two phases in turn.
*One-shot* sends the whole vector to everyone, and everyone reduces all of it: one step, but p - 1 vectors.

The *strict order* is a tree. With n values left and M the largest power of two below n, value i - M absorbs value i
for M <= i < n, as the left operand, and M values are left.
"""

from collections.abc import Iterator

from hcomm_service.algorithms.phases import Blocks, Group
from hcomm_service.algorithms.schedule import Block, Receive, ReceiveReduce, Reduce, Send, Space, Step


def reduce_scatter(group: Group, source: Blocks, target: Blocks, *, strict: bool) -> Iterator[Step]:
    for position in group.others(+1):
        yield Send((group.ranks[position],), source(position))
    # The strict order copies one frame of every pair of remote values. A running sum copies none.
    fold = fold_strictly if strict else _fold_running
    yield from fold(group, source(group.position), target(group.position))


def all_gather(group: Group, blocks: Blocks) -> Iterator[Step]:
    yield _send_to_all(group, blocks(group.position))
    for position in group.others(-1):
        yield Receive(group.ranks[position], blocks(position))


def one_shot(group: Group, source: Block, target: Block) -> Iterator[Step]:
    """Always in the strict order, since every member must arrive at the same bits."""
    yield _send_to_all(group, source)
    yield from fold_strictly(group, source, target)


def fold_strictly(group: Group, own: Block, target: Block) -> Iterator[Step]:
    """target = `own` and one frame from every other member, in the strict order. `target` may be `own`."""

    def fold(positions: range, into: Block, free_slot: int) -> Iterator[Step]:
        # Seen from its top, the tree joins the even places to the odd places, and so on down.
        left, right = positions[::2], positions[1::2]
        # Our own side goes first, so that `own` is read before `target` is written.
        first, second = (right, left) if group.position in right else (left, right)
        swapped = first is right
        held = into
        if len(first) > 1:
            yield from fold(first, into, free_slot)
        elif first[0] == group.position:
            held = own
        else:
            yield Receive(group.ranks[first[0]], into)
        if len(second) == 1:
            yield ReceiveReduce(group.ranks[second[0]], into, held, received_first=swapped)
        else:
            spare = Block(Space.SCRATCH, own.index, free_slot)
            yield from fold(second, spare, free_slot + 1)
            yield Reduce(into, spare, held) if swapped else Reduce(into, held, spare)

    return fold(range(group.size), target, 0)


def _fold_running(group: Group, own: Block, target: Block) -> Iterator[Step]:
    held = own
    for position in group.others(-1):
        yield ReceiveReduce(group.ranks[position], target, held)
        held = target


def _send_to_all(group: Group, source: Block) -> Send:
    return Send(tuple(group.ranks[position] for position in group.others(+1)), source)
