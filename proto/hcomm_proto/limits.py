"""Protocol versions, and the limits that both the client and the daemon enforce. The manual lists them for users."""

import resource

from hcomm_proto.errors import InvalidArgumentError

# Between a client and its daemon: v1/daemon.proto.
PROTOCOL_VERSION = 1
# Between ranks. Raise it whenever their frames or shared rings change, so that ranks that differ refuse each other.
DATA_PROTOCOL_VERSION = 3

RANKS_MAX = 4096
STREAMS_MAX = 64
CONNECTIONS_MAX = 2 * RANKS_MAX  # To one gRPC port, if `ulimit -n` allows: see `connections_max`.
# What one gRPC port leaves of `ulimit -n`. It is no more, since every rank of a job connects to its rendezvous at once.
SPARE_DESCRIPTORS = 64
CONNECTIONS_PER_LINK_MAX = 16
CALLS_PER_CONNECTION_MAX = 4  # A daemon makes one at a time.
CALLS_PER_CLIENT_MAX = 2 * STREAMS_MAX  # Instead, on a port that serves clients. They keep one open for each stream.
REQUEST_METADATA_BYTES_MAX = 8 << 10
NAME_CHARS_MAX = 127
LABEL_CHARS_MAX = 191
REASON_CHARS_MAX = 1000
BUFFER_BYTES_MIN = 64 << 10
SEGMENT_BYTES_MAX = 16 << 20
GRPC_MESSAGE_BYTES_MAX = SEGMENT_BYTES_MAX + (1 << 20)
FRAME_BYTES_MAX = 512 << 10  # The most data in one frame of a collective.
EAGER_BYTES_MAX = 64 << 10  # A send up to this size goes out without waiting for its receive.
PIECE_BYTES = 512 << 10  # Larger messages move in pieces of this size.
LONG_ROUND_TRIP_S_MIN = 0.002  # From here up, links count as long.
QUEUED_CALLS_MAX = 1 << 16
PENDING_TRANSFERS_MAX = 1 << 16
RECORDS_MAX = 256  # Calls in each stream's flight recorder.
HANDSHAKE_S = 3.0  # For a new connection to show that it is one of ours.
PLAN_CALLS_MAX = 1024
REGISTRATIONS_MAX = 4096
NOTIFY_MAX = 2**32 - 1
TAG_MAX = 2**63 - 1


def connections_max() -> int:
    """How many connections a gRPC port that is opened now may hold, so that callers cannot use up all descriptors."""
    descriptors_max = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(CONNECTIONS_MAX, max(descriptors_max - SPARE_DESCRIPTORS, descriptors_max // 2))


def check_place(rank: int, size: int) -> None:
    """Raises `InvalidArgumentError` unless `size` is a possible number of ranks, and `rank` is one of them."""
    if not 1 <= size <= RANKS_MAX:
        raise InvalidArgumentError(f"n_ranks={size} is out of range: a communicator has 1 to {RANKS_MAX} ranks")
    if not 0 <= rank < size:
        raise InvalidArgumentError(f"rank={rank} is out of range: with n_ranks={size}, ranks run from 0 to {size - 1}")
