"""Scans: each rank gets the values of the ranks before it reduced, with its own unless the scan is *exclusive*.

Every form reduces from left to right, ((x0 + x1) + x2) + ..., so all give the same bits. For p ranks:

- in the chain (`pipeline`) each rank passes the running total on: p - 1 steps, but successive rounds overlap;
- in `mesh` each rank sends its vector to all later ranks: one step, but up to p - 1 vectors;
- in `flat` rank 0 keeps the running total, and sends each rank its result: two steps, and p - 1 links in all.
"""

from collections.abc import Iterator

from hcomm_service.algorithms.phases import INPUT, OUTPUT
from hcomm_service.algorithms.schedule import Block, Copy, Identity, Receive, ReceiveReduce, Reduce, Send, Space, Step

_BEFORE = Block(Space.SCRATCH, 0, slot=0)
_TOTAL = Block(Space.SCRATCH, 0, slot=1)


def first_result(is_exclusive: bool) -> Step:
    """Rank 0's result, which needs no other rank."""
    return Identity(OUTPUT) if is_exclusive else Copy(OUTPUT, INPUT)


def chain(rank: int, size: int, is_exclusive: bool) -> Iterator[Step]:
    is_last = rank == size - 1
    if rank == 0:
        yield Send((1,), INPUT)
        yield first_result(is_exclusive)
    elif not is_exclusive:
        yield ReceiveReduce(rank - 1, OUTPUT, INPUT, received_first=True)
        if not is_last:
            yield Send((rank + 1,), OUTPUT)
    elif is_last:
        yield Receive(rank - 1, OUTPUT)
    else:
        yield Receive(rank - 1, _BEFORE)  # In place, the output still holds this rank's value.
        yield Reduce(_TOTAL, _BEFORE, INPUT)
        yield Send((rank + 1,), _TOTAL)
        yield Copy(OUTPUT, _BEFORE)


def mesh(rank: int, size: int, is_exclusive: bool) -> Iterator[Step]:
    if later := tuple(range(rank + 1, size)):
        yield Send(later, INPUT)
    if rank == 0:
        yield first_result(is_exclusive)
        return
    before = OUTPUT if is_exclusive else _BEFORE
    yield Receive(0, before)
    yield from (ReceiveReduce(earlier, before, before) for earlier in range(1, rank))
    if not is_exclusive:
        yield Reduce(OUTPUT, before, INPUT)


def flat(rank: int, size: int, is_exclusive: bool) -> Iterator[Step]:
    unneeded = size - 1 if is_exclusive else None  # The rank whose value is in no result.
    if rank:
        if rank != unneeded:
            yield Send((0,), INPUT)
        yield Receive(0, OUTPUT)
        return
    total = INPUT
    for peer in range(1, size):
        if is_exclusive:
            yield Send((peer,), total)
        if peer != unneeded:
            yield ReceiveReduce(peer, _TOTAL, total)
            total = _TOTAL
        if not is_exclusive:
            yield Send((peer,), total)
    yield first_result(is_exclusive)
