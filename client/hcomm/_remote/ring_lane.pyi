from collections.abc import Callable, Sequence

from typing_extensions import disjoint_base

from hcomm._remote.connection import Pipe
from hcomm._remote.owner import Owner
from hcomm_proto.collective.call import Call
from hcomm_proto.collective.lane import CompiledLane, PreparedCall
from hcomm_proto.collective.parts import Part
from hcomm_proto.collective.staging import Geometry
from hcomm_proto.collective.staging_ring import NOTE_BYTES_MAX as NOTE_BYTES_MAX
from hcomm_proto.collective.staging_ring import StagingRing

@disjoint_base
class DescribedCall(PreparedCall): ...

@disjoint_base
class RingLane(CompiledLane):
    def __init__(self, geometry: Geometry, attach: Callable[[], tuple[Pipe, StagingRing]], owner: Owner) -> None: ...
    @property
    def blocked_thread(self) -> int: ...
    def prepare(self, call: Call) -> DescribedCall: ...
    def run_indirect(self, call: Call, parts: Sequence[Part], timeout_s: float | None) -> None: ...
    def refuse(self, description: str) -> None: ...
    def close(self) -> None: ...
