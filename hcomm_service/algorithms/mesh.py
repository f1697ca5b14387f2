"""Mesh: every member talks straight to every other.

For p members a phase is one step of p - 1 units over p - 1 links. *Two-shot* all-reduce is the two phases in turn.
*One-shot* sends the whole vector to everyone, and everyone reduces all of it: one step, but p - 1 vectors.

*Flat* sends everything through the first member, which reduces it and sends the result back: two steps, but only
2 (p - 1) frames and p - 1 links in all. That wins for small calls where many members take turns on a few cores.

All of these reduce in the *strict order*, which is a tree. With n values left and M the largest power of two below n,
value i - M absorbs value i for M <= i < n, as the left operand, and M values are left.
"""

from collections.abc import Iterator

from hcomm_service.algorithms.phases import Blocks, Group
from hcomm_service.algorithms.schedule import Block, Fold, Receive, Send, Step


def reduce_scatter(group: Group, source: Blocks, target: Blocks) -> Iterator[Step]:
    for position in group.others(+1):
        yield Send((group.ranks[position],), source(position))
    yield fold(group, source(group.position), target(group.position))


def all_gather(group: Group, blocks: Blocks) -> Iterator[Step]:
    yield _send_to_all(group, blocks(group.position))
    for position in group.others(-1):
        yield Receive(group.ranks[position], blocks(position))


def one_shot(group: Group, source: Block, target: Block) -> Iterator[Step]:
    yield _send_to_all(group, source)
    yield fold(group, source, target)


def barrier(group: Group) -> Iterator[Step]:
    yield _send_to_all(group, None)
    yield from _hear_from_all(group)


def flat(group: Group, source: Block | None, target: Block | None) -> Iterator[Step]:
    """An all-reduce, or with no blocks a barrier."""
    if group.position:
        yield Send((group.ranks[0],), source)
        yield Receive(group.ranks[0], target)
        return
    yield from [fold(group, source, target)] if source and target else _hear_from_all(group)
    yield _send_to_all(group, target)


def fold(group: Group, own: Block, target: Block) -> Fold:
    return Fold(target, own, tuple(group.ranks))


def _hear_from_all(group: Group) -> list[Receive]:
    return [Receive(group.ranks[position], None) for position in group.others(-1)]


def _send_to_all(group: Group, source: Block | None) -> Send:
    return Send(tuple(group.ranks[position] for position in group.others(+1)), source)
