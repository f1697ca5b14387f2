"""Which algorithm a call uses, and its schedule. The choice rests only on what every rank agrees on."""

from dataclasses import dataclass
from functools import lru_cache

from hcomm_proto.ops import REDUCING_OPS, ROOTED_OPS, SCAN_OPS, Op, algorithm_for, part_counts
from hcomm_service.algorithms.compose import BUILDERS, DIRECT_BUILDERS, STRICT_ALGORITHMS, Call
from hcomm_service.algorithms.phases import INPUT, OUTPUT
from hcomm_service.algorithms.scans import first_result
from hcomm_service.algorithms.schedule import Copy, Schedule
from hcomm_service.algorithms.two_level import Hosts

KIB = 1024

# A mesh opens a link to every rank.
MESH_MAX_RANKS = 16
# Up to this size an all-reduce moves whole vectors: more bytes, but fewer frames.
WHOLE_VECTOR_MAX_BYTES = 64 * KIB
# The same on one host, over TCP. The kernel sends a frame of 64 KiB as two packets, so two halves cost no more.
WHOLE_VECTOR_LOOPBACK_MAX_BYTES = 32 * KIB
# The same over shared memory: between two ranks, which copy the same bytes either way, and among more.
WHOLE_VECTOR_PAIR_MAX_BYTES = 128 * KIB
WHOLE_VECTOR_SHARED_MAX_BYTES = 16 * KIB
# On one host, a small call goes from every rank to every other up to this many ranks, and through one rank beyond.
ONE_STEP_MAX_RANKS = 4
# That one rank has a link to every other, and does all the arithmetic.
FLAT_MAX_RANKS = 128
FLAT_MAX_BYTES = 256 * KIB  # Of all the ranks' vectors together.
# Up to this size a frame costs more in waiting than in bytes, so the form with the fewest steps wins.
SMALL_FRAME_MAX_BYTES = 64 * KIB
# A chain pays once there are enough rounds to keep all of it busy.
PIPELINE_MIN_BYTES_PER_RANK = 512 * KIB
# Over long links, steps cost more than connections do, so a mesh pays on more ranks.
LONG_MESH_MAX_RANKS = 64
# Up to this size the delay of a long link outweighs a form's extra bytes or copies.
LONG_SMALL_MAX_BYTES = 512 * KIB

_MESH_FAMILY = frozenset({"one_shot", "two_shot", "mesh"})
_ONE_PASS_FORMS = _MESH_FAMILY | {"flat"}


@dataclass(frozen=True)
class Layout:
    """The facts that the choice of algorithm depends on. All ranks of a communicator agreed on them when joining."""

    size: int
    shared_memory: bool  # Every pair is expected to use it.
    algorithm: str | None  # The user's override. An op that lacks that form chooses for itself.
    strict: bool
    hosts: Hosts = ()  # The ranks of each. Empty if they are all on one.
    small_frames: bool = False  # Reductions are faster in frames that fit the buffers of a `shm` link.
    # It may have been measured, and so differ from run to run. It must decide nothing that can change a result.
    has_long_links: bool = False


def choose_algorithm(op: Op, part_bytes: int, layout: Layout, *, floating: bool, averages: bool = False) -> str:
    """The algorithm for a call. `part_bytes` must be the same on every rank, even where parts are uneven."""
    algorithm = _choose_order(op, part_bytes, layout, floating=floating, averages=averages)
    if not layout.has_long_links or algorithm == _override(op, part_bytes, layout):
        return algorithm
    return _with_fewest_steps(op, algorithm, part_bytes, layout.size, floating=floating, averages=averages)


def _choose_order(op: Op, part_bytes: int, layout: Layout, *, floating: bool, averages: bool) -> str:
    """The algorithm for short links. That fixes the order of a sum for long ones too."""
    strict = layout.strict and floating and op in REDUCING_OPS and op not in SCAN_OPS  # Scans have one order.
    # A partial sum that overflows is scaled down as a whole, which rounds tiny values. These forms pass none on.
    strict_forms = _ONE_PASS_FORMS if averages and layout.size <= MESH_MAX_RANKS else STRICT_ALGORITHMS
    for algorithm in (choose(op, part_bytes, layout) for choose in (_override, _two_level, _fastest)):
        if algorithm in BUILDERS[op] and (not strict or algorithm in strict_forms):
            return algorithm
    if layout.size > MESH_MAX_RANKS and "halving_doubling" in BUILDERS[op]:
        return "halving_doubling"
    return _mesh_form(op, part_bytes, layout.size)


# Small, since the schedules of earlier epochs stay in it. Each lane caches its programs too.
@lru_cache(maxsize=128)
def build_schedule(op: Op, algorithm: str, rank: int, root: int, layout: Layout) -> Schedule:
    """What `rank` does in one round. Ops without a root ignore `root`."""
    build = BUILDERS[op].get(algorithm) or DIRECT_BUILDERS[op][algorithm]
    if layout.size == 1 and op in SCAN_OPS:
        return Schedule((first_result(op is Op.EXCLUSIVE_SCAN),))
    if layout.size == 1:
        has_output = part_counts(op, rank, layout.size, root=rank)[1] > 0
        return Schedule((Copy(OUTPUT, INPUT),) if has_output else ())
    return build(Call(rank, layout.size, root, layout.hosts or (tuple(range(layout.size)),)))


def _with_fewest_steps(op: Op, algorithm: str, part_bytes: int, size: int, *, floating: bool, averages: bool) -> str:
    """The form for long links, which gives the same bits as `algorithm`."""
    has_order = op in REDUCING_OPS and (floating or averages)
    if algorithm.startswith("two_level"):
        return algorithm if has_order or op in ROOTED_OPS else "two_level_nhr"
    if size > LONG_MESH_MAX_RANKS:
        return algorithm
    if op in SCAN_OPS:
        return "mesh" if part_bytes <= LONG_SMALL_MAX_BYTES else algorithm
    if op in (Op.BROADCAST, Op.REDUCE):  # Rounds overlap in their trees, and a star gives the root all the bytes.
        return "mesh" if part_bytes <= LONG_SMALL_MAX_BYTES and not has_order else algorithm
    if op not in REDUCING_OPS:
        return "mesh"
    # Forms with one order may still scale an average that overflows differently. Two values have only one order.
    if not averages and (algorithm in STRICT_ALGORITHMS or not floating or size == 2):
        is_one_step = op is Op.ALL_REDUCE and size == 2 and part_bytes <= LONG_SMALL_MAX_BYTES
        return "one_shot" if is_one_step else _mesh_form(op, part_bytes, size)
    return f"direct_{algorithm}" if algorithm in ("ring", "nhr") and size > 2 else algorithm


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


def _moves_whole_vectors(part_bytes: int, size: int) -> bool:
    return part_bytes <= (WHOLE_VECTOR_PAIR_MAX_BYTES if size <= 2 else WHOLE_VECTOR_MAX_BYTES)


def _fewest_waits_on_one_host(part_bytes: int, layout: Layout) -> str | None:
    """The form of a small all-reduce, in which waiting for other ranks costs more than the data does."""
    size, shared_memory = layout.size, layout.shared_memory
    if size <= 2:
        limit_bytes = WHOLE_VECTOR_PAIR_MAX_BYTES if shared_memory else WHOLE_VECTOR_LOOPBACK_MAX_BYTES
        return "one_shot" if part_bytes <= limit_bytes else None
    if part_bytes > (WHOLE_VECTOR_SHARED_MAX_BYTES if shared_memory else WHOLE_VECTOR_LOOPBACK_MAX_BYTES):
        return "recursive_doubling" if size > MESH_MAX_RANKS and part_bytes <= WHOLE_VECTOR_MAX_BYTES else None
    if shared_memory and size <= ONE_STEP_MAX_RANKS:
        return "one_shot"
    return "flat" if size <= FLAT_MAX_RANKS and size * part_bytes <= FLAT_MAX_BYTES else "recursive_doubling"


def _fastest(op: Op, part_bytes: int, layout: Layout) -> str:
    size = layout.size
    one_host = len(layout.hosts) <= 1
    few_ranks = size <= MESH_MAX_RANKS
    small = part_bytes <= SMALL_FRAME_MAX_BYTES
    match op:
        case Op.ALL_REDUCE:
            if one_host and (form := _fewest_waits_on_one_host(part_bytes, layout)):
                return form
            if not one_host and _moves_whole_vectors(part_bytes, size):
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
        case Op.SCAN | Op.EXCLUSIVE_SCAN:
            if size <= 2 or part_bytes > WHOLE_VECTOR_SHARED_MAX_BYTES:
                return "pipeline"
            if size <= ONE_STEP_MAX_RANKS:
                return "mesh"
            return "flat" if size <= FLAT_MAX_RANKS and size * part_bytes <= FLAT_MAX_BYTES else "pipeline"
        case Op.BARRIER:
            form = _fewest_waits_on_one_host(0, layout) if one_host else None
            return "mesh" if form == "one_shot" else form or "recursive_doubling"
