"""All-to-all: in *turn* k a member sends to the one k ahead and receives from the one k behind.

Both forms send p - 1 parts over p - 1 links. Pairwise takes the p - 1 turns one by one, so that nobody is sent two
parts at once. Mesh does all its sends first, and so waits only once.
"""

from collections.abc import Iterator

from hcomm_service.algorithms.phases import Group, input_block, output_block
from hcomm_service.algorithms.schedule import Receive, Send, Step


def pairwise(group: Group) -> Iterator[Step]:
    for ahead, behind in zip(group.others(+1), group.others(-1), strict=True):
        yield Send((group.ranks[ahead],), input_block(ahead))
        yield Receive(group.ranks[behind], output_block(behind))


def mesh(group: Group) -> Iterator[Step]:
    turns = list(pairwise(group))
    yield from turns[::2]
    yield from turns[1::2]
