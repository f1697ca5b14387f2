"""The names of the operations, reductions, algorithms and links."""

from enum import StrEnum


class Op(StrEnum):
    """A collective."""

    ALL_REDUCE = "all_reduce"
    REDUCE = "reduce"
    BROADCAST = "broadcast"
    ALL_GATHER = "all_gather"
    GATHER = "gather"
    SCATTER = "scatter"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"
    BARRIER = "barrier"
    SCAN = "scan"
    EXCLUSIVE_SCAN = "exclusive_scan"


ROOTED_OPS = frozenset({Op.REDUCE, Op.BROADCAST, Op.GATHER, Op.SCATTER})
SCAN_OPS = frozenset({Op.SCAN, Op.EXCLUSIVE_SCAN})
REDUCING_OPS = frozenset({Op.ALL_REDUCE, Op.REDUCE, Op.REDUCE_SCATTER, *SCAN_OPS})
# These have one input and one output; the rest have a part for each rank on at least one side.
SINGLE_PART_OPS = frozenset({Op.ALL_REDUCE, Op.REDUCE, Op.BROADCAST, *SCAN_OPS})

REDUCTIONS = ("sum", "prod", "min", "max", "avg", "band", "bor", "bxor")
ALGORITHMS = (
    "one_shot",
    "flat",
    "two_shot",
    "mesh",
    "ring",
    "recursive_doubling",
    "halving_doubling",
    "nhr",
    "tree",
    "pipeline",
    "pairwise",
    "two_level_ring",
    "two_level_nhr",
)
LINKS = ("shm", "tcp", "grpc")  # Fastest first.


def algorithm_for(op: Op, setting: str) -> str:
    """The algorithm that the `algorithm` setting asks for in `op`, or "auto".

    The setting is one name, or a list such as "all_reduce=ring,broadcast=tree".
    """
    chosen = {key: name for key, _, name in (clause.rpartition("=") for clause in setting.split(","))}
    return chosen.get(op, chosen.get("", "auto"))


def part_counts(op: Op, rank: int, size: int, root: int) -> tuple[int, int]:
    """How many input parts and output parts `rank` has in `op`."""
    on_root = int(rank == root)
    return {
        Op.ALL_REDUCE: (1, 1),
        Op.REDUCE: (1, on_root),
        Op.BROADCAST: (on_root, 1 - on_root),
        Op.ALL_GATHER: (1, size),
        Op.GATHER: (1, size * on_root),
        Op.SCATTER: (size * on_root, 1),
        Op.REDUCE_SCATTER: (size, 1),
        Op.ALL_TO_ALL: (size, size),
        Op.BARRIER: (0, 0),
        Op.SCAN: (1, 1),
        Op.EXCLUSIVE_SCAN: (1, 1),
    }[op]
