from collections.abc import Sequence

from typing_extensions import disjoint_base

from hcomm_proto.collective.call import Call
from hcomm_proto.collective.lane import CompiledLane
from hcomm_proto.dtypes import Array

@disjoint_base
class CopyList:
    def add(self, target: Array, source: Array) -> None: ...
    def run(self) -> None: ...

@disjoint_base
class CallList:
    def __init__(self, lane: CompiledLane, calls: Sequence[tuple[Call, list[Array]]]) -> None: ...
    @property
    def lane(self) -> CompiledLane: ...
    def run(self, timeout_s: float | None) -> None: ...
