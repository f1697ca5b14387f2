"""Rooted calls: data flows down a tree from the root, or up it.

A *shape* names the parent of each rank, both counted as an *offset* from the root. For p ranks:

- the star (`mesh`) is one step deep, and the root has p - 1 links;
- the binomial tree (`tree`) is at most log2 p steps deep, and the root has ceil(log2 p) links;
- the chain (`pipeline`) is p - 1 steps deep, but a rank sends the vector only once, and successive rounds overlap.

Broadcast and reduce move one vector over each edge. Gather and scatter move one part for each rank below the edge.
"""

from collections.abc import Callable, Iterable, Iterator

from hcomm_service.algorithms.phases import INPUT, OUTPUT, input_block, output_block
from hcomm_service.algorithms.schedule import Block, Copy, Receive, ReceiveReduce, Send, Space, Step

Shape = Callable[[int], int]


def star(offset: int) -> int:
    return 0


def binomial(offset: int) -> int:
    return offset & (offset - 1)


def chain(offset: int) -> int:
    return offset - 1


class Tree:
    """The tree that a rooted call's data flows along. Children are listed with the shallowest subtree first."""

    def __init__(self, root: int, parents: dict[int, int]) -> None:
        self.root = root
        self.parent = parents
        self.children: list[list[int]] = [[] for _ in range(len(parents) + 1)]
        for child, parent in parents.items():
            self.children[parent].append(child)

    @classmethod
    def of_shape(cls, shape: Shape, size: int, root: int) -> "Tree":
        return cls(root, {(root + offset) % size: (root + shape(offset)) % size for offset in range(1, size)})

    def below(self, rank: int) -> list[tuple[int, int]]:
        """Every descendant, as (the child that leads to it, the descendant), in the order their parts come up."""
        return [
            (child, descendant)
            for child in self.children[rank]
            for descendant in (child, *(further for _, further in self.below(child)))
        ]


def broadcast(tree: Tree, rank: int) -> Iterator[Step]:
    if rank != tree.root:
        yield Receive(tree.parent[rank], OUTPUT)
    if tree.children[rank]:
        yield Send(tuple(reversed(tree.children[rank])), INPUT if rank == tree.root else OUTPUT)


def reduce(tree: Tree, rank: int) -> Iterator[Step]:
    held = INPUT
    target = OUTPUT if rank == tree.root else Block(Space.SCRATCH, 0)
    for child in tree.children[rank]:
        yield ReceiveReduce(child, target, held)
        held = target
    if rank != tree.root:
        yield Send((tree.parent[rank],), held)


def gather(tree: Tree, rank: int) -> Iterator[Step]:
    if rank == tree.root:
        yield Copy(output_block(rank), INPUT)
        yield from (Receive(child, output_block(owner)) for child, owner in tree.below(rank))
        return
    yield Send((tree.parent[rank],), INPUT)
    for child, owner in tree.below(rank):
        yield from _relay(child, tree.parent[rank], owner)


def scatter(tree: Tree, rank: int) -> Iterator[Step]:
    """Gather run backwards, so the parts with furthest to go leave first."""
    routes = reversed(tree.below(rank))
    if rank == tree.root:
        yield from (Send((child,), input_block(owner)) for child, owner in routes)
        yield Copy(OUTPUT, input_block(rank))
        return
    for child, owner in routes:
        yield from _relay(tree.parent[rank], child, owner)
    yield Receive(tree.parent[rank], OUTPUT)


def confirm_edges(steps: Iterable[Step]) -> Iterator[Step]:
    """Send a bare header against the flow of every one-way edge.

    A rank that only sends would check nobody's signature, so two ranks that both claim the root would both succeed.
    """
    steps = list(steps)
    sent_to = dict.fromkeys(peer for step in steps if isinstance(step, Send) for peer in step.peers)
    heard_from = dict.fromkeys(step.peer for step in steps if isinstance(step, Receive | ReceiveReduce))
    if unanswered := tuple(peer for peer in heard_from if peer not in sent_to):
        yield Send(unanswered, None)
    yield from steps
    yield from (Receive(peer, None) for peer in sent_to if peer not in heard_from)


def _relay(source: int, destination: int, owner: int) -> Iterator[Step]:
    part = Block(Space.SCRATCH, owner)
    yield Receive(source, part)
    yield Send((destination,), part)
