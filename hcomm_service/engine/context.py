"""What the engine knows of its communicator, and what it tells the control plane."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from hcomm_proto.collective.staging import Geometry
from hcomm_proto.errors import RankIdentity
from hcomm_service.algorithms.choice import Layout

FIRST_STALL_REPORT_S = 0.5


class Symptom(Enum):
    """The kinds of problem that the engine can see by itself."""

    # A call has waited for a long time, but not yet for its timeout.
    STALL = auto()
    # A call has waited for its whole timeout.
    TIMEOUT = auto()
    # A frame belongs to a different call than this rank's.
    MISMATCH = auto()
    # A link closed, or could not be opened.
    LINK_CLOSED = auto()
    # The calling thread was interrupted in the middle of a call, as by Ctrl-C.
    INTERRUPT = auto()


@dataclass(frozen=True)
class Trouble:
    """A problem that a call has run into.

    The engine sees only the rank that it is waiting for, which may itself be a victim. So it never blames a rank: it
    reports this to the control plane, which finds the cause and fails the engine with the right error.
    """

    symptom: Symptom
    # A description of the call, for error messages.
    call: str
    # The rank that the call was waiting for, if there is a particular one.
    peer: int | None
    # None for a send or receive.
    stream: str | None = None
    sequence: int = 0
    waited_s: float = 0.0
    detail: str = ""
    # What this process has run out of, if that is what interrupted the call.
    shortage: str = ""


@dataclass(frozen=True)
class Context:
    """The facts about a communicator that the engine works from. They do not change within an epoch."""

    epoch: int
    layout: Layout
    geometry: Geometry
    timeout_s: float
    liveness_timeout_s: float
    # Hands a problem to the control plane. Any thread may call it.
    report: Callable[[Trouble], None]
    # Describes a rank for an error message, with its host and pid.
    name_rank: Callable[[int], str]
    # The sequence number of each stream's first call in this epoch, where it is not 0.
    first_sequences: Mapping[str, int] = field(default_factory=dict)
    # The same facts as `name_rank`, for code to compare.
    identify_rank: Callable[[int], RankIdentity] = lambda rank: RankIdentity(rank, "", 0)
    # What each link of a lane may keep in flight, if that is to be more than it would by itself.
    window_bytes: int = 0

    def next_stall_report_s(self, waited_s: float) -> float:
        """How long a call must have waited before its stall is next reported.

        The interval doubles, so that waiting stays cheap. One report falls exactly at `liveness_timeout_s`, when a
        silent rank would have been declared lost.
        """
        return min(2 * waited_s, self.liveness_timeout_s) if waited_s < self.liveness_timeout_s else 2 * waited_s
