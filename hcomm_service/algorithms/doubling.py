"""Recursive doubling and halving-doubling: members pair off by one bit of their position at each step.

The *core* is the first M members, M being the largest power of two that fits in the group. Each *extra* member, at
position M + i, first folds its data into its *twin* at position i, and is given the result at the end. That adds a step
at either end to the log2 M steps of the core.

Recursive doubling swaps the whole vector at every step. Halving swaps half of what it still holds, so it sends less
than one vector in all, and doubling is its mirror image. Both pair off by the highest bit first with the lower position
as the left operand, which is exactly the strict order.
"""

from collections.abc import Iterator

from hcomm_service.algorithms.phases import (
    Blocks,
    Group,
    Swap,
    all_gather_by,
    doubling_distances,
    interleave,
    reduce_scatter_by,
)
from hcomm_service.algorithms.schedule import Block, Receive, ReceiveReduce, Send, Step


def core_size(size: int) -> int:
    return 1 << (size.bit_length() - 1)


def barrier(group: Group) -> Iterator[Step]:
    """Dissemination: each step doubles the number of members heard from, so it needs no core."""
    for distance in doubling_distances(group.size):
        yield Send((group.ranks[group.ahead(distance)],), None)
        yield Receive(group.ranks[group.ahead(-distance)], None)


def all_reduce(group: Group, source: Block, target: Block) -> Iterator[Step]:
    """Recursive doubling."""
    ranks, position = group
    core = core_size(group.size)
    twin = position ^ core
    if position >= core:
        yield Send((ranks[twin],), source)
        yield Receive(ranks[twin], target)
        return
    held = source
    if twin < group.size:
        yield ReceiveReduce(ranks[twin], target, held)
        held = target
    for distance in reversed(doubling_distances(core)):
        partner = position ^ distance
        yield Send((ranks[partner],), held)
        yield ReceiveReduce(ranks[partner], target, held, received_first=partner < position)
        held = target
    if twin < group.size:
        yield Send((ranks[twin],), target)


def reduce_scatter(group: Group, source: Blocks, target: Blocks, *, units: int | None = None) -> Iterator[Step]:
    """Halving. `units` is one for each member, or one for each member of the core."""
    ranks, position = group
    core, units = core_size(group.size), units or group.size
    twin = position ^ core
    if position >= core:
        yield from reduce_scatter_by([Swap(twin, range(units), twin, ())], group, source, target)
        if position < units:
            yield Receive(ranks[twin], target(position))
        return
    fold = [Swap(twin, (), twin, range(units))] if twin < group.size else []
    yield from reduce_scatter_by(fold + _halvings(position, core, units), group, source, target)
    if twin < units:
        yield Send((ranks[twin],), target(twin))


def all_gather(group: Group, blocks: Blocks, *, units: int | None = None) -> Iterator[Step]:
    """Doubling. The extras listen in on the core's last step, which saves a step and staging the result again."""
    ranks, position = group
    core, units = core_size(group.size), units or group.size
    twin = position ^ core
    last, *earlier = _halvings(position % core, core, units)
    from_partner = [Receive(ranks[last.give_to], blocks(unit)) for unit in last.given]
    if position >= core:
        if position < units:
            yield Send((ranks[twin],), blocks(position))
        from_twin = [Receive(ranks[twin], blocks(unit)) for unit in last.taken]
        # Our own unit is dropped only after interleaving: out of step with the two senders, we could deadlock them.
        own = Receive(ranks[twin], blocks(position)) if position < units else None
        yield from (step for step in interleave(from_twin, from_partner) if step != own)
        return
    if twin < units:
        yield Receive(ranks[twin], blocks(twin))
    yield from all_gather_by(earlier, group, blocks)
    listeners = [member for member in (last.take_from, twin, last.take_from ^ core) if member < group.size]
    sends = [Send(tuple(ranks[member] for member in listeners if member != unit), blocks(unit)) for unit in last.taken]
    yield from interleave(sends, from_partner)


def _halvings(position: int, core: int, units: int) -> list[Swap]:
    """An extra's unit travels with its twin's."""

    def kept_by(member: int, distance: int) -> list[int]:
        return [unit for unit in range(units) if (unit % core) // distance == member // distance]

    swaps = []
    for distance in reversed(doubling_distances(core)):
        partner = position ^ distance
        swaps.append(Swap(partner, kept_by(partner, distance), partner, kept_by(position, distance)))
    return swaps
