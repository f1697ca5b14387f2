"""NHR (non-uniform hierarchical ring): a ring whose *distance* between neighbours doubles at each step.

For any p members a phase takes ceil(log2 p) steps and sends p - 1 units in all, about half of them in the step at
distance 1. Unlike halving-doubling, it costs nothing extra when p is not a power of two.
"""

from collections.abc import Iterator

from hcomm_service.algorithms.phases import Blocks, Group, Swap, all_gather_by, doubling_distances, reduce_scatter_by
from hcomm_service.algorithms.schedule import Step


def reduce_scatter(group: Group, source: Blocks, target: Blocks) -> Iterator[Step]:
    return reduce_scatter_by(swaps(group), group, source, target)


def all_gather(group: Group, blocks: Blocks) -> Iterator[Step]:
    return all_gather_by(swaps(group), group, blocks)


def swaps(group: Group) -> list[Swap]:
    found = []
    for distance in doubling_distances(group.size):
        # Give away the units whose owners are an odd multiple of the distance behind.
        lags = range(distance, group.size, 2 * distance)
        given = [group.ahead(-lag) for lag in lags]
        taken = [group.ahead(distance - lag) for lag in lags]
        found.append(Swap(group.ahead(-distance), given, group.ahead(distance), taken))
    return found
