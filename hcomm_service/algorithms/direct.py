"""Direct forms: a mesh that adds in the order of a ring, or of NHR.

Every member sends each unit straight to its owner, which takes one step. The owner then makes the additions that the
members along the way would have made, with the same operands on the same sides. So the result has the same bits.
"""

from collections.abc import Generator, Iterator
from typing import NamedTuple

from hcomm_service.algorithms.phases import Blocks, Group
from hcomm_service.algorithms.schedule import Block, Receive, ReceiveReduce, Reduce, Send, Space, Step
from hcomm_service.algorithms.two_level import Swaps


class _Sum(NamedTuple):
    """Each operand is another sum, or the position of the member whose value it is."""

    left: "_Sum | int"
    right: "_Sum | int"


def reduce_scatter(swaps: Swaps, group: Group, source: Blocks, target: Blocks) -> Iterator[Step]:
    own = group.position

    def is_a_peers(term: _Sum | int) -> bool:
        return isinstance(term, int) and term != own

    def add_up(term: _Sum | int, slot: int, result: Block | None = None) -> Generator[Step, None, Block]:
        """Returns the block that holds `term`. It uses the scratch slots from `slot` up."""
        if term == own:
            return source(own)
        result = result or Block(Space.SCRATCH, own, slot)
        if isinstance(term, int):
            yield Receive(group.ranks[term], result)
        elif isinstance(term.right, int) and is_a_peers(term.right):
            yield ReceiveReduce(group.ranks[term.right], result, (yield from add_up(term.left, slot)))
        elif isinstance(term.left, int) and is_a_peers(term.left):
            held = yield from add_up(term.right, slot)
            yield ReceiveReduce(group.ranks[term.left], result, held, received_first=True)
        else:
            left = yield from add_up(term.left, slot)
            right = yield from add_up(term.right, slot + (left.space is Space.SCRATCH))
            yield Reduce(result, left, right)
        return result

    for position in group.others(+1):
        yield Send((group.ranks[position],), source(position))
    yield from add_up(_sum_of_own_unit(swaps, group), 0, target(own))


def _sum_of_own_unit(swaps: Swaps, group: Group) -> _Sum | int:
    """Follows this member's unit through every member's swaps, as `reduce_scatter_by` would add it up."""
    held: list[_Sum | int] = list(range(group.size))
    for turn in zip(*(swaps(Group(group.ranks, position)) for position in range(group.size)), strict=True):
        before = held.copy()
        for position, swap in enumerate(turn):
            if group.position in swap.taken:
                left, right = sorted((position, swap.take_from))
                held[position] = _Sum(before[left], before[right])
    return held[group.position]
