"""Two levels: a mesh within each host, and a ring or NHR between hosts.

There are as many *rails* as the smallest host has ranks, and rail k joins the k-th rank of every host. Each unit has a
home host and travels on one rail, so it crosses the network as it would among single ranks. Within a host it is
*collected* on its rail's rank before it leaves, and *shared* from there after it comes. That local work is put off
until frames have been sent, so it overlaps their time on the wire.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest

from hcomm_service.algorithms.phases import Blocks, Group, Swap, interleave
from hcomm_service.algorithms.rooted import Shape, Tree
from hcomm_service.algorithms.schedule import LINK_WINDOW_FRAMES, Block, Receive, ReceiveReduce, Send, Step

Hosts = tuple[tuple[int, ...], ...]
Swaps = Callable[[Group], list[Swap]]


class Rails:
    """One rank's view of the rails: which one it is on, its peers there, and which units travel on each.

    The units are ranks' parts, or with `pieces`, one piece for each host and rail.
    """

    def __init__(self, hosts: Hosts, rank: int, swaps: Swaps, *, pieces: bool) -> None:
        self.rank = rank
        self.hosts = hosts
        self.host = next(index for index, ranks in enumerate(hosts) if rank in ranks)
        self.local = hosts[self.host]
        self.count = min(map(len, hosts))
        self.rail = self.local.index(rank)  # Past `count`, this rank is on none.
        self.swaps = swaps(Group(range(len(hosts)), self.host))
        first_pieces = range(0, len(hosts) * self.count, self.count)
        self._units = [range(first, first + self.count) for first in first_pieces] if pieces else hosts

    def units(self, hosts: Iterable[int], rail: int) -> list[int]:
        return [unit for host in hosts for unit in self._units[host][rail :: self.count]] if rail < self.count else []

    def peer(self, host: int) -> int:
        return self.hosts[host][self.rail]

    def turns(self, hosts: Sequence[int]) -> Iterator[list[tuple[int, int]]]:
        """The units of `hosts`, each with the local rank of its rail. A turn has at most one for each rail."""
        for units in zip_longest(*(self.units(hosts, rail) for rail in range(self.count))):
            yield [(unit, holder) for unit, holder in zip(units, self.local, strict=False) if unit is not None]

    @property
    def neighbours(self) -> list[int]:
        return [self.local[position] for position in Group(self.local, self.rail).others(+1)]


def reduce_scatter(rails: Rails, source: Blocks, target: Blocks) -> Iterator[Step]:
    """Leaves each unit finished in `target`, on its rail's rank of its home host."""
    uncollected = set(range(len(rails.hosts)))
    accumulated: set[int] = set()

    def latest(unit: int) -> Block:
        return target(unit) if unit in accumulated else source(unit)

    def add(peer: int, unit: int) -> Step:
        step = ReceiveReduce(peer, target(unit), latest(unit))
        accumulated.add(unit)
        return step

    def collect(hosts: Sequence[int]) -> Iterator[Step]:
        fresh = [host for host in hosts if host in uncollected]
        uncollected.difference_update(fresh)
        for turn in rails.turns(fresh):
            yield from (Send((holder,), source(unit)) for unit, holder in turn if holder != rails.rank)
            yield from (add(peer, unit) for unit, holder in turn if holder == rails.rank for peer in rails.neighbours)

    for swap in rails.swaps:
        yield from collect(swap.given)
        sends = [Send((rails.peer(swap.give_to),), latest(unit)) for unit in rails.units(swap.given, rails.rail)]
        meanwhile = list(collect(swap.taken))
        receives = [add(rails.peer(swap.take_from), unit) for unit in rails.units(swap.taken, rails.rail)]
        yield from _overlapping(sends, meanwhile, receives)
    yield from collect([rails.host])


def hand_out(rails: Rails, blocks: Blocks) -> Iterator[Step]:
    """After `reduce_scatter` of parts: ranks that are on no rail get theirs."""
    for turn in rails.turns([rails.host]):
        for unit, holder in turn:
            if unit != holder and rails.rank in (unit, holder):
                yield Send((unit,), blocks(unit)) if rails.rank == holder else Receive(holder, blocks(unit))


def all_gather(rails: Rails, blocks: Blocks, *, parts: bool) -> Iterator[Step]:
    """Pieces start on their rail's rank of their home host, and `parts` on their own ranks."""

    def share(turns: Iterable[list[tuple[int, int]]]) -> Iterator[Step]:
        for turn in turns if rails.neighbours else ():
            yield from (Send(tuple(rails.neighbours), blocks(unit)) for unit, holder in turn if holder == rails.rank)
            yield from (Receive(holder, blocks(unit)) for unit, holder in turn if holder != rails.rank)

    unshared = list(rails.turns([rails.host]))
    if parts:
        yield from share([[(rank, rank) for rank in rails.local[rails.count :]]])
        del unshared[1:]
    for swap in reversed(rails.swaps):
        sends = [Send((rails.peer(swap.take_from),), blocks(unit)) for unit in rails.units(swap.taken, rails.rail)]
        receives = [Receive(rails.peer(swap.give_to), blocks(unit)) for unit in rails.units(swap.given, rails.rail)]
        yield from _overlapping(sends, share(unshared), receives)
        unshared = list(rails.turns(swap.given))
    yield from share(unshared)


def tree(hosts: Hosts, shape: Shape, root: int) -> Tree:
    """`shape` over one leader for each host, and a star from each leader. Local children come first."""
    first = next(index for index, ranks in enumerate(hosts) if root in ranks)
    ordered = hosts[first:] + hosts[:first]
    leaders = [root, *(ranks[0] for ranks in ordered[1:])]
    local = {rank: leader for leader, ranks in zip(leaders, ordered, strict=True) for rank in ranks if rank != leader}
    return Tree(root, local | {leaders[offset]: leaders[shape(offset)] for offset in range(1, len(leaders))})


def _overlapping(sends: Sequence[Step], meanwhile: Iterable[Step], receives: Sequence[Step]) -> Iterator[Step]:
    yield from sends[:LINK_WINDOW_FRAMES]
    yield from meanwhile
    yield from interleave(receives, sends[LINK_WINDOW_FRAMES:])
