"""What the engine knows of its communicator, and what it tells the control plane."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from hcomm_proto.collective.staging import Geometry
from hcomm_service.algorithms.choice import Layout

FIRST_STALL_REPORT_S = 0.5


class Symptom(Enum):
    STALL = auto()
    TIMEOUT = auto()
    MISMATCH = auto()
    LINK_CLOSED = auto()
    INTERRUPT = auto()


@dataclass(frozen=True)
class Trouble:
    """The engine sees only its neighbour, and so never names a culprit: it reports this, and awaits a verdict."""

    symptom: Symptom
    call: str
    peer: int | None
    # None for a send or receive.
    stream: str | None = None
    sequence: int = 0
    waited_s: float = 0.0
    detail: str = ""


@dataclass(frozen=True)
class Context:
    epoch: int
    layout: Layout
    geometry: Geometry
    timeout_s: float
    liveness_timeout_s: float
    report: Callable[[Trouble], None]  # From any thread.
    name_rank: Callable[[int], str]  # With its host and pid.
    first_sequences: Mapping[str, int] = field(default_factory=dict)  # By stream, where it is not 0.

    def next_stall_report_s(self, waited_s: float) -> float:
        """Ever rarer, so that waiting stays cheap; but one falls where a silent rank would have been declared lost."""
        return min(2 * waited_s, self.liveness_timeout_s) if waited_s < self.liveness_timeout_s else 2 * waited_s
