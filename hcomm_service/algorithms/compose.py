"""Whole collectives, put together from the families' phases. Every builder here needs at least two ranks."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from hcomm_proto.ops import Op
from hcomm_service.algorithms import all_to_all, direct, doubling, mesh, nhr, ring, rooted, scans, two_level
from hcomm_service.algorithms.phases import INPUT, OUTPUT, Blocks, Group, input_block, output_block
from hcomm_service.algorithms.schedule import Block, Copy, Schedule, Send, Space, Step

ReduceScatter = Callable[[Group, Blocks, Blocks], Iterable[Step]]
AllGather = Callable[[Group, Blocks], Iterable[Step]]


class Call(NamedTuple):
    """What a schedule may depend on."""

    rank: int
    size: int
    root: int
    hosts: two_level.Hosts

    @property
    def group(self) -> Group:
        return Group(range(self.size), self.rank)


def _whole_vector(all_reduce: Callable[[Group, Block, Block], Iterable[Step]], call: Call) -> Schedule:
    # In place, a rank overwrites what it sent without knowing that it was read, so it cannot lend.
    return Schedule(tuple(all_reduce(call.group, INPUT, OUTPUT)), redundant=True)


def _all_reduce(scatter: ReduceScatter, gather: AllGather, call: Call, pieces: int | None = None) -> Schedule:
    # A sent piece is overwritten only by its finished value, which cannot exist until that piece was read.
    steps = (*scatter(call.group, input_block, output_block), *gather(call.group, output_block))
    return Schedule(steps, pieces=pieces or call.size, lends=True)


def _flat(call: Call) -> Schedule:
    return Schedule(tuple(mesh.flat(call.group, INPUT, OUTPUT)), lends=True)


def _halving_doubling(call: Call) -> Schedule:
    core = doubling.core_size(call.size)
    scatter, gather = partial(doubling.reduce_scatter, units=core), partial(doubling.all_gather, units=core)
    return _all_reduce(scatter, gather, call, pieces=core)


def _reduce_scatter(phase: ReduceScatter, call: Call, *, one_slot: bool = False) -> Schedule:
    def target(part: int) -> Block:
        return OUTPUT if part == call.rank else Block(Space.SCRATCH, part, 0 if one_slot else part)

    return Schedule(tuple(phase(call.group, input_block, target)), lends=True)


def _all_gather(phase: AllGather, call: Call) -> Schedule:
    steps = phase(call.group, lambda part: INPUT if part == call.rank else output_block(part))
    return _with_own_part(steps, Copy(output_block(call.rank), INPUT))


def _all_to_all(exchange: Callable[[Group], Iterable[Step]], call: Call) -> Schedule:
    return _with_own_part(exchange(call.group), Copy(output_block(call.rank), input_block(call.rank)))


def _with_own_part(exchange: Iterable[Step], copy: Copy) -> Schedule:
    """Copy just before the first receive, when there is nothing to do but wait."""
    steps = list(exchange)
    steps.insert(next(index for index, step in enumerate(steps) if not isinstance(step, Send)), copy)
    return Schedule(tuple(steps), lends=True)


def _rooted(flow: Callable[[rooted.Tree, int], Iterable[Step]], shape: rooted.Shape, call: Call) -> Schedule:
    steps = flow(rooted.Tree.of_shape(shape, call.size, call.root), call.rank)
    return Schedule(tuple(rooted.confirm_edges(steps)), lends=True)


def _mesh_reduce(call: Call) -> Schedule:
    if call.rank == call.root:
        children = tuple(rank for rank in range(call.size) if rank != call.root)
        return Schedule((Send(children, None), mesh.fold(call.group, INPUT, OUTPUT)), lends=True)
    return _rooted(rooted.reduce, rooted.star, call)


def _two_level_all_reduce(swaps: two_level.Swaps, call: Call) -> Schedule:
    rails = two_level.Rails(call.hosts, call.rank, swaps, pieces=True)
    scatter = two_level.reduce_scatter(rails, input_block, output_block)
    steps = (*scatter, *two_level.all_gather(rails, output_block, parts=False))
    return Schedule(steps, pieces=rails.count * len(call.hosts), lends=True)


def _two_level_reduce_scatter(swaps: two_level.Swaps, call: Call) -> Schedule:
    rails = two_level.Rails(call.hosts, call.rank, swaps, pieces=False)

    def phase(group: Group, source: Blocks, target: Blocks) -> Iterable[Step]:
        return (*two_level.reduce_scatter(rails, source, target), *two_level.hand_out(rails, target))

    return _reduce_scatter(phase, call)


def _two_level_all_gather(swaps: two_level.Swaps, call: Call) -> Schedule:
    rails = two_level.Rails(call.hosts, call.rank, swaps, pieces=False)
    return _all_gather(lambda group, blocks: two_level.all_gather(rails, blocks, parts=True), call)


def _two_level_rooted(flow: Callable[[rooted.Tree, int], Iterable[Step]], shape: rooted.Shape, call: Call) -> Schedule:
    steps = flow(two_level.tree(call.hosts, shape, call.root), call.rank)
    return Schedule(tuple(rooted.confirm_edges(steps)), lends=True)


def _barrier(steps: Callable[[Group], Iterable[Step]], call: Call) -> Schedule:
    return Schedule(tuple(steps(call.group)))


def _scan(flow: Callable[[int, int, bool], Iterable[Step]], is_exclusive: bool, call: Call) -> Schedule:
    steps = tuple(rooted.confirm_edges(flow(call.rank, call.size, is_exclusive)))
    is_mesh = flow is scans.mesh
    # In place, these overwrite what they sent without knowing that it was read, so they cannot lend.
    return Schedule(steps, lends=not (is_mesh or is_exclusive), redundant=is_mesh and call.size - is_exclusive > 2)


def _scans(*, is_exclusive: bool) -> dict[str, Callable[[Call], Schedule]]:
    flows = {"mesh": scans.mesh, "flat": scans.flat, "pipeline": scans.chain}
    return {name: partial(_scan, flow, is_exclusive) for name, flow in flows.items()}


BUILDERS: dict[Op, dict[str, Callable[[Call], Schedule]]] = {
    Op.ALL_REDUCE: {
        "one_shot": partial(_whole_vector, mesh.one_shot),
        "flat": _flat,
        "two_shot": partial(_all_reduce, mesh.reduce_scatter, mesh.all_gather),
        "ring": partial(_all_reduce, ring.reduce_scatter, ring.all_gather),
        "recursive_doubling": partial(_whole_vector, doubling.all_reduce),
        "halving_doubling": _halving_doubling,
        "nhr": partial(_all_reduce, nhr.reduce_scatter, nhr.all_gather),
        "two_level_ring": partial(_two_level_all_reduce, ring.swaps),
        "two_level_nhr": partial(_two_level_all_reduce, nhr.swaps),
    },
    Op.REDUCE_SCATTER: {
        "mesh": partial(_reduce_scatter, mesh.reduce_scatter),
        "ring": partial(_reduce_scatter, ring.reduce_scatter, one_slot=True),
        "halving_doubling": partial(_reduce_scatter, doubling.reduce_scatter),
        "nhr": partial(_reduce_scatter, nhr.reduce_scatter),
        "two_level_ring": partial(_two_level_reduce_scatter, ring.swaps),
        "two_level_nhr": partial(_two_level_reduce_scatter, nhr.swaps),
    },
    Op.ALL_GATHER: {
        "mesh": partial(_all_gather, mesh.all_gather),
        "ring": partial(_all_gather, ring.all_gather),
        "halving_doubling": partial(_all_gather, doubling.all_gather),
        "nhr": partial(_all_gather, nhr.all_gather),
        "two_level_ring": partial(_two_level_all_gather, ring.swaps),
        "two_level_nhr": partial(_two_level_all_gather, nhr.swaps),
    },
    Op.BROADCAST: {
        "mesh": partial(_rooted, rooted.broadcast, rooted.star),
        "tree": partial(_rooted, rooted.broadcast, rooted.binomial),
        "pipeline": partial(_rooted, rooted.broadcast, rooted.chain),
        "two_level_ring": partial(_two_level_rooted, rooted.broadcast, rooted.chain),
        "two_level_nhr": partial(_two_level_rooted, rooted.broadcast, rooted.binomial),
    },
    Op.REDUCE: {
        "mesh": _mesh_reduce,
        "tree": partial(_rooted, rooted.reduce, rooted.binomial),
        "pipeline": partial(_rooted, rooted.reduce, rooted.chain),
        "two_level_ring": partial(_two_level_rooted, rooted.reduce, rooted.chain),
        "two_level_nhr": partial(_two_level_rooted, rooted.reduce, rooted.binomial),
    },
    Op.GATHER: {
        "mesh": partial(_rooted, rooted.gather, rooted.star),
        "tree": partial(_rooted, rooted.gather, rooted.binomial),
    },
    Op.SCATTER: {
        "mesh": partial(_rooted, rooted.scatter, rooted.star),
        "tree": partial(_rooted, rooted.scatter, rooted.binomial),
    },
    Op.ALL_TO_ALL: {
        "mesh": partial(_all_to_all, all_to_all.mesh),
        "pairwise": partial(_all_to_all, all_to_all.pairwise),
    },
    Op.BARRIER: {
        "mesh": partial(_barrier, mesh.barrier),
        "flat": partial(_barrier, partial(mesh.flat, source=None, target=None)),
        "recursive_doubling": partial(_barrier, doubling.barrier),
    },
    Op.SCAN: _scans(is_exclusive=False),
    Op.EXCLUSIVE_SCAN: _scans(is_exclusive=True),
}
_direct_ring, _direct_nhr = partial(direct.reduce_scatter, ring.swaps), partial(direct.reduce_scatter, nhr.swaps)
# These stand in for `ring` and `nhr` over long links. The `algorithm` setting cannot name them.
DIRECT_BUILDERS: dict[Op, dict[str, Callable[[Call], Schedule]]] = {
    Op.ALL_REDUCE: {
        "direct_ring": partial(_all_reduce, _direct_ring, mesh.all_gather),
        "direct_nhr": partial(_all_reduce, _direct_nhr, mesh.all_gather),
    },
    Op.REDUCE_SCATTER: {
        "direct_ring": partial(_reduce_scatter, _direct_ring),
        "direct_nhr": partial(_reduce_scatter, _direct_nhr),
    },
}
# These reduce in the strict order.
STRICT_ALGORITHMS = frozenset({"one_shot", "flat", "two_shot", "mesh", "recursive_doubling", "halving_doubling"})
