"""Ring: every unit travels once round the group, from neighbour to neighbour.

For p members a phase takes p - 1 steps of one unit each, and a member uses two links whatever p is.
"""

from collections.abc import Iterator

from hcomm_service.algorithms.phases import Blocks, Group, Swap, all_gather_by, reduce_scatter_by
from hcomm_service.algorithms.schedule import Step


def reduce_scatter(group: Group, source: Blocks, target: Blocks) -> Iterator[Step]:
    """A partial result is passed on before the next arrives, so other members' units may share one `target` buffer."""
    return reduce_scatter_by(swaps(group), group, source, target)


def all_gather(group: Group, blocks: Blocks) -> Iterator[Step]:
    return all_gather_by(swaps(group), group, blocks)


def swaps(group: Group) -> list[Swap]:
    return [
        Swap(group.ahead(1), [group.ahead(-step)], group.ahead(-1), [group.ahead(-step - 1)])
        for step in range(1, group.size)
    ]
