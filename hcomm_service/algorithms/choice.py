"""Which algorithm a call uses, and its schedule. The choice rests only on what every rank agrees on."""

from dataclasses import dataclass
from functools import lru_cache

from hcomm_proto.ops import REDUCING_OPS, ROOTED_OPS, Op, algorithm_for, part_counts
from hcomm_service.algorithms.compose import BUILDERS, STRICT_ALGORITHMS, Call
from hcomm_service.algorithms.phases import INPUT, OUTPUT
from hcomm_service.algorithms.schedule import Copy, Schedule
from hcomm_service.algorithms.two_level import Hosts

KIB = 1024

# A mesh opens a link to every rank.
MESH_MAX_RANKS = 16
# Up to these sizes an all-reduce moves whole vectors: more bytes, but fewer frames.
WHOLE_VECTOR_MAX_BYTES = 64 * KIB
# The same where that costs little: on one host, or between two ranks, which send the same bytes either way.
WHOLE_VECTOR_CHEAP_MAX_BYTES = 256 * KIB
# Up to this size a frame costs more in waiting than in bytes, so the form with the fewest steps wins.
SMALL_FRAME_MAX_BYTES = 64 * KIB
# A chain pays once there are enough rounds to keep all of it busy.
PIPELINE_MIN_BYTES_PER_RANK = 512 * KIB

_MESH_FAMILY = frozenset({"one_shot", "two_shot", "mesh"})


@dataclass(frozen=True)
class Layout:
    """What the ranks of a communicator agreed on joining."""

    size: int
    shared_memory: bool  # Every pair is expected to use it.
    algorithm: str | None  # The user's override. An op that lacks that form chooses for itself.
    strict: bool
    hosts: Hosts = ()  # The ranks of each. Empty if they are all on one.


def choose_algorithm(op: Op, part_bytes: int, layout: Layout, *, floating: bool) -> str:
    """The algorithm for a call. `part_bytes` must be the same on every rank, even where parts are uneven."""
    strict = layout.strict and floating and op in REDUCING_OPS
    for algorithm in (choose(op, part_bytes, layout) for choose in (_override, _two_level, _fastest)):
        if algorithm in BUILDERS[op] and (not strict or algorithm in STRICT_ALGORITHMS):
            return algorithm
    if layout.size > MESH_MAX_RANKS and "halving_doubling" in BUILDERS[op]:
        return "halving_doubling"
    return _mesh_form(op, part_bytes, layout.size)


def frame_bytes_for(op: Op, part_bytes: int, layout: Layout) -> int:
    """How much of a part a round sends in each frame, at most. It must be the same on every rank."""
    import os

    return int(os.environ.get("T_FRAME", 512)) * KIB


@lru_cache(maxsize=1024)
def build_schedule(op: Op, algorithm: str, rank: int, root: int, layout: Layout) -> Schedule:
    """What `rank` does in one round. Ops without a root ignore `root`."""
    build = BUILDERS[op][algorithm]
    if layout.size == 1:
        has_output = part_counts(op, rank, layout.size, root=rank)[1] > 0
        return Schedule((Copy(OUTPUT, INPUT),) if has_output else ())
    return build(Call(rank, layout.size, root, layout.hosts or (tuple(range(layout.size)),)))


def _override(op: Op, part_bytes: int, layout: Layout) -> str | None:
    algorithm = algorithm_for(op, layout.algorithm or "auto")
    if algorithm in _MESH_FAMILY and algorithm not in BUILDERS[op]:
        return _mesh_form(op, part_bytes, layout.size)
    return algorithm


def _two_level(op: Op, part_bytes: int, layout: Layout) -> str | None:
    """Where some host has several ranks, and the call is large enough for bytes on the network to matter."""
    hosts = len(layout.hosts)
    if not 1 < hosts < layout.size or (op is Op.ALL_REDUCE and _moves_whole_vectors(part_bytes, layout.size)):
        return None
    if op in ROOTED_OPS:
        return "two_level_ring" if part_bytes >= PIPELINE_MIN_BYTES_PER_RANK * hosts else "two_level_nhr"
    if op is not Op.ALL_REDUCE and layout.size <= MESH_MAX_RANKS and part_bytes * layout.size <= WHOLE_VECTOR_MAX_BYTES:
        return None
    frame_bytes = part_bytes // layout.size if op is Op.ALL_REDUCE else part_bytes
    return "two_level_nhr" if frame_bytes <= SMALL_FRAME_MAX_BYTES else "two_level_ring"


def _mesh_form(op: Op, part_bytes: int, size: int) -> str:
    if op is not Op.ALL_REDUCE:
        return "mesh"
    return "one_shot" if _moves_whole_vectors(part_bytes, size) else "two_shot"


def _moves_whole_vectors(part_bytes: int, size: int, *, local: bool = False) -> bool:
    return part_bytes <= (WHOLE_VECTOR_CHEAP_MAX_BYTES if local or size <= 2 else WHOLE_VECTOR_MAX_BYTES)


def _fastest(op: Op, part_bytes: int, layout: Layout) -> str:
    size = layout.size
    one_host = len(layout.hosts) <= 1
    few_ranks = size <= MESH_MAX_RANKS
    small = part_bytes <= SMALL_FRAME_MAX_BYTES
    match op:
        case Op.ALL_REDUCE:
            if _moves_whole_vectors(part_bytes, size, local=one_host):
                return "one_shot" if size <= 2 else "recursive_doubling"
            if few_ranks and one_host:
                return "two_shot"
            return "nhr" if part_bytes // size <= SMALL_FRAME_MAX_BYTES else "ring"
        case Op.REDUCE_SCATTER | Op.ALL_GATHER:
            if few_ranks and (small or layout.shared_memory):
                return "mesh"
            return "nhr" if small else "ring"
        case Op.BROADCAST | Op.REDUCE:
            # Shared memory stages a broadcast once for all its readers, but a reduce leaves the root all the work.
            if size <= 2 or (few_ranks and layout.shared_memory and (small or op is Op.BROADCAST)):
                return "mesh"
            return "pipeline" if part_bytes >= PIPELINE_MIN_BYTES_PER_RANK * size else "tree"
        case Op.GATHER | Op.SCATTER:
            return "tree" if small and not few_ranks else "mesh"
        case Op.ALL_TO_ALL:
            return "mesh" if small and few_ranks else "pairwise"
        case Op.BARRIER:
            return "recursive_doubling"
