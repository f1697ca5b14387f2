"""What the families share: groups, units and swaps.

A *phase* is a reduce-scatter or an all-gather within a *group* of ranks. It moves *units*, and unit `u` belongs to the
member at position `u`. A phase is told which block holds each unit, so the same one serves the pieces of an all-reduce
and the parts of a reduce-scatter or an all-gather.

A *swap* gives some units to one member and takes others from another. A list of swaps is a reduce-scatter, and the
same list run backwards is an all-gather.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hcomm_service.algorithms.schedule import LINK_WINDOW_FRAMES, Block, Receive, ReceiveReduce, Send, Space, Step

Blocks = Callable[[int], Block]  # The block that holds a unit.

INPUT = Block(Space.INPUT, 0)
OUTPUT = Block(Space.OUTPUT, 0)


def input_block(index: int) -> Block:
    return Block(Space.INPUT, index)


def output_block(index: int) -> Block:
    return Block(Space.OUTPUT, index)


class Group(NamedTuple):
    """The ranks that take part, and this rank's position among them."""

    ranks: Sequence[int]
    position: int

    @property
    def size(self) -> int:
        return len(self.ranks)

    def ahead(self, distance: int) -> int:
        """The position `distance` further round the group."""
        return (self.position + distance) % self.size

    def others(self, direction: int) -> list[int]:
        """The other positions, nearest first, so that no two members start with the same peer."""
        return [self.ahead(direction * distance) for distance in range(1, self.size)]


class Swap(NamedTuple):
    """One step of a reduce-scatter, in positions and units."""

    give_to: int
    given: Sequence[int]
    take_from: int
    taken: Sequence[int]


def doubling_distances(size: int) -> list[int]:
    """The powers of two below `size`, ascending."""
    return [1 << power for power in range((size - 1).bit_length())]


def interleave(first: Sequence[Step], second: Sequence[Step]) -> Iterator[Step]:
    """Take turns, a link's window at a time: two ranks that both sent more before receiving would deadlock."""
    for start in range(0, max(len(first), len(second)), LINK_WINDOW_FRAMES):
        yield from first[start : start + LINK_WINDOW_FRAMES]
        yield from second[start : start + LINK_WINDOW_FRAMES]


def reduce_scatter_by(swaps: Sequence[Swap], group: Group, source: Blocks, target: Blocks) -> Iterator[Step]:
    """Each unit starts in `source` and accumulates in `target`. The lower position is always the left operand."""
    accumulated: set[int] = set()

    def latest(unit: int) -> Block:
        return target(unit) if unit in accumulated else source(unit)

    for swap in swaps:
        received_first = swap.take_from < group.position
        yield from interleave(
            [Send((group.ranks[swap.give_to],), latest(unit)) for unit in swap.given],
            [ReceiveReduce(group.ranks[swap.take_from], target(u), latest(u), received_first) for u in swap.taken],
        )
        accumulated.update(swap.taken)


def all_gather_by(swaps: Sequence[Swap], group: Group, blocks: Blocks) -> Iterator[Step]:
    """Each finished unit retraces the paths that its contributions took."""
    for swap in reversed(swaps):
        yield from interleave(
            [Send((group.ranks[swap.take_from],), blocks(unit)) for unit in swap.taken],
            [Receive(group.ranks[swap.give_to], blocks(unit)) for unit in swap.given],
        )
