"""What is measured, what it is compared with, and the ratios to reach."""

from dataclasses import dataclass

KIB, MIB = 1 << 10, 1 << 20
SIZES = (8, 64 * KIB, MIB, 16 * MIB, 128 * MIB)
OPERATIONS = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "send_recv", "barrier")
DTYPES = ("float32", "float64", "float16", "bfloat16", "int32")


@dataclass(frozen=True)
class Contender:
    """A library, and the way that it moves data."""

    name: str
    library: str
    link: str
    daemons: bool = False
    shared_arrays: bool = False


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
    Contender("mpi-shm", "mpi", "shm"),
    Contender("mpi-tcp", "mpi", "tcp"),
)


def peers_of(path: Contender) -> tuple[Contender, ...]:
    """Gloo, which has only TCP, and Open MPI on the same kind of link."""
    return PEERS["gloo"], PEERS["mpi-shm" if path.link == "shm" else "mpi-tcp"]


@dataclass(frozen=True)
class Cell:
    """One thing to measure. `nbytes` is the size of a rank's largest array."""

    op: str
    dtype: str
    ranks: int
    nbytes: int


# The least that the peer's median time over ours may be, at each of SIZES.
_ALL_REDUCE_TARGETS = {
    ("shm", "gloo"): (15, 12, 4, 3, 2.5),
    ("shm", "mpi-shm"): (0.2, 0.75, 0.9, 1, 1.6),
    ("shm-empty", "mpi-shm"): (None, None, 1.3, 1.8, 3),
    ("tcp", "gloo"): (6, 6, 2, 1.3, 1.1),
    ("tcp", "mpi-tcp"): (0.4, 0.8, 0.8, 1, 1.3),
    ("daemons", "gloo"): (4, 4, 2, 1.6, 1.4),
    ("daemons-empty", "mpi-shm"): (None, None, None, 1.5, 2.5),
    ("grpc", "gloo"): (None, None, None, 0.45, 0.4),
}
TARGETS = {
    (path, peer, Cell("all_reduce", "float32", ranks, nbytes)): ratio
    for (path, peer), ratios in _ALL_REDUCE_TARGETS.items()
    for nbytes, ratio in zip(SIZES, ratios, strict=True)
    for ranks in (2, 4)
    if ratio is not None
}
TARGETS |= {
    (path, "gloo", Cell(op, "float32", ranks, nbytes)): ratio
    for path, ratio in (("shm", 1), ("tcp", 0.9))
    for op in OPERATIONS[1:]
    for ranks in (2, 3, 4)
    for nbytes in (0, *SIZES)
}
TARGETS |= {
    ("shm", "gloo", Cell("all_reduce", dtype, ranks, 16 * MIB)): 1.5
    for dtype in ("float16", "bfloat16")
    for ranks in (2, 4)
}
TARGETS |= {("shm", "gloo", Cell("all_reduce", "float32", 16, nbytes)): 1 for nbytes in SIZES}
TARGETS |= {
    ("torch", "gloo", Cell("all_reduce", "float32", ranks, nbytes)): 5 if nbytes <= 64 * KIB else 2
    for ranks in (2, 4)
    for nbytes in SIZES
}
JOIN_TARGET_S = 1.0  # For 4 ranks.
ADDED_MEMORY_TARGET_BYTES = 128 * MIB
