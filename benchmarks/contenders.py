"""What is measured, what it is compared with, and the ratios to reach."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

KIB, MIB = 1 << 10, 1 << 20
SIZES = (8, 64 * KIB, MIB, 16 * MIB, 128 * MIB)
_OTHER_COLLECTIVES = ("broadcast", "all_gather", "reduce_scatter", "all_to_all", "barrier")
# In send_recv a message goes once round the ranks, which on two ranks is a round trip.
# In halo every rank swaps a message with each of its two neighbours in a ring.
OPERATIONS = ("all_reduce", *_OTHER_COLLECTIVES, "send_recv", "halo")
DTYPES = ("float32", "float64", "float16", "bfloat16", "int32")


@dataclass(frozen=True)
class Contender:
    """A library, and the way that it moves data."""

    name: str
    library: str
    link: str
    daemons: bool = False
    shared_arrays: bool = False
    # Which MPI, if the library is "mpi".
    implementation: str = ""
    # Settings of hcomm, if they are not to be its defaults.
    algorithm: str | None = None
    buffer_bytes: int | None = None
    tls: bool = False
    # Another built checkout of hcomm, whose code the ranks run in place of this one's.
    checkout: str = ""


def _by_name(*contenders: Contender) -> dict[str, Contender]:
    return {contender.name: contender for contender in contenders}


PATHS = _by_name(
    Contender("shm", "hcomm", "shm"),
    Contender("shm-empty", "hcomm", "shm", shared_arrays=True),
    Contender("tcp", "hcomm", "tcp"),
    Contender("grpc", "hcomm", "grpc"),
    Contender("daemons", "hcomm", "shm", daemons=True),
    Contender("daemons-empty", "hcomm", "shm", daemons=True, shared_arrays=True),
    Contender("torch", "torch", "shm"),
)
PEERS = _by_name(
    Contender("gloo", "gloo", "tcp"),
    Contender("mpi-shm", "mpi", "shm", implementation="openmpi"),
    Contender("mpi-tcp", "mpi", "tcp", implementation="openmpi"),
    Contender("intel-mpi", "mpi", "shm", implementation="intel"),
    Contender("mpich", "mpi", "shm", implementation="mpich"),
)
SHM_MPIS = (PEERS["mpi-shm"], PEERS["intel-mpi"], PEERS["mpich"])

# A target is set against one of PEERS, or against one of these two.
BEST_MPI = "best-mpi"  # The fastest of SHM_MPIS in that cell of that run.
OWN_FLOAT32 = "own-float32"  # The same path, moving as many bytes of float32.


def peers_of(path: Contender) -> tuple[Contender, ...]:
    """Gloo, which has only TCP, and the MPIs on the same kind of link."""
    return (PEERS["gloo"], *SHM_MPIS) if path.link == "shm" else (PEERS["gloo"], PEERS["mpi-tcp"])


@dataclass(frozen=True)
class Cell:
    """One thing to measure. `nbytes` is the size of a rank's largest array."""

    op: str
    dtype: str
    ranks: int
    nbytes: int
    busy: bool = False  # Whether a busy process runs on each core. Means are then compared, and otherwise medians.


@dataclass(frozen=True)
class Target:
    """`ratio` is the least that the peer's time over ours may be."""

    path: str
    peer: str
    cell: Cell
    ratio: float


def _row(
    path: str,
    peer: str,
    rank_counts: Iterable[int],
    ratios: Sequence[float | None],
    op: str = "all_reduce",
    dtype: str = "float32",
    busy: bool = False,
) -> Iterator[Target]:
    """`ratios` go with SIZES, and may stop before the largest."""
    for ranks in rank_counts:
        for nbytes, ratio in zip([0] if op == "barrier" else SIZES, ratios, strict=False):
            if ratio is not None:
                yield Target(path, peer, Cell(op, dtype, ranks, nbytes, busy), ratio)


def _match_open_mpi(op: str, size_count: int) -> list[Target]:
    return [
        *_row("shm", "mpi-shm", [2, 3, 4], [1] * size_count, op),
        *_row("tcp", "mpi-tcp", [2, 3, 4], [1] * size_count, op),
    ]


# The targets, in groups that can be measured by themselves.
MAIN_GROUPS = {
    "shm": [
        *_row("shm", BEST_MPI, [2], (1, 1, 1, 1.15, 2.5)),
        *_row("shm", "mpi-shm", [4], (1, 2, 1.4, 1.6, 3.5)),
    ],
    "tcp": [
        *_row("tcp", "mpi-tcp", [2], (1.2, 1.15, 1.05, 1.6, 2.2)),
        *_row("tcp", "mpi-tcp", [4], (1.1, 1.2, 1.2, 1.6, 2)),
    ],
    "busy": [
        *_row("shm", "gloo", [2], (10, 6, 3, 2), busy=True),
        *_row("shm", "gloo", [4], (10, 10, 4, 2), busy=True),
    ],
    **{op: _match_open_mpi(op, len(SIZES)) for op in _OTHER_COLLECTIVES},
    "16-ranks": [*_row("shm", "mpi-shm", [16], [1])],
    "half": [
        *_row("shm", OWN_FLOAT32, [2, 4], [0.8] * len(SIZES), dtype="float16"),
        *_row("shm", OWN_FLOAT32, [2, 4], [0.8] * len(SIZES), dtype="bfloat16"),
    ],
    "round-trip": [
        *_row("shm", BEST_MPI, [2], (1, 1, 1, 1), "send_recv"),
        *_row("tcp", "mpi-tcp", [2], (1.1, 1.1, 1.1, 1.1), "send_recv"),
        *_row("daemons", "gloo", [2], (8, 4, 2, 1.5), "send_recv"),
    ],
    "halo": _match_open_mpi("halo", size_count=2),
    "daemons": [
        *_row("daemons-empty", "mpi-shm", [2], (0.08, 0.6, 0.85, 1, 2.4)),
        *_row("daemons-empty", "mpi-shm", [4], (0.25, 1, 1.3, 1.1, 3.5)),
        *_row("daemons", "mpi-shm", [2], (0.08, 0.45, 0.5, 0.65, 1.7)),
        *_row("daemons", "mpi-shm", [4], (0.25, 0.8, 0.7, 0.8, 1.6)),
    ],
}
# Cells that have no target against an MPI. Gloo is slow to start and to run, so these are measured only on request.
GLOO_GROUPS = {
    "grpc": [*_row("grpc", "gloo", [2, 4], (None, None, None, 0.45, 0.4))],
    "torch": [*_row("torch", "gloo", [2], (45, 45, 22, 5.5, 4.5)), *_row("torch", "gloo", [4], (5, 5, 2, 2, 2))],
    "torch-round-trip": [*_row("torch", "gloo", [2], [8], "send_recv")],
    "lap": [
        *_row("shm", "gloo", [3, 4], [1] * len(SIZES), "send_recv"),
        *_row("tcp", "gloo", [3, 4], [0.9] * len(SIZES), "send_recv"),
        *_row("shm", "gloo", [2], (None, None, None, None, 1), "send_recv"),
        *_row("tcp", "gloo", [2], (None, None, None, None, 0.9), "send_recv"),
    ],
    "16-ranks-large": [*_row("shm", "gloo", [16], (None, 1, 1, 1, 1))],
}
GROUPS = MAIN_GROUPS | GLOO_GROUPS
TARGETS = {(each.path, each.peer, each.cell): each.ratio for group in GROUPS.values() for each in group}

# The least share of a queued all-reduce on 2 ranks that must be hidden behind pure Python. None is no target.
OVERLAP_TARGETS = {"shm": 0.9, "daemons": 0.9, "daemons-empty": None}
OVERLAP_SIZES = (16 * MIB, 128 * MIB)
JOIN_TARGET_S = 1.0  # For 4 ranks.
ADDED_MEMORY_TARGET_BYTES = 128 * MIB
