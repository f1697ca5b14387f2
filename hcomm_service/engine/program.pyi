from enum import IntFlag

from typing_extensions import disjoint_base

from hcomm_proto.collective.call import Call
from hcomm_proto.collective.lane import PreparedCall
from hcomm_proto.collective.staging import Geometry
from hcomm_service.algorithms.schedule import Schedule
from hcomm_service.engine.compiler import Instruction, Location
from hcomm_service.engine.kernel import Kernel

SMALL_FRAME_BYTES: int

class Action(IntFlag):
    SEND = 0
    RECEIVE = 1
    REDUCE = 2
    COPY = 3
    FILL = 4

@disjoint_base
class Routine:
    def __init__(
        self, schedule: Schedule, blocks: list[Location], instructions: list[Instruction], batch_rounds_max: int
    ) -> None: ...
    @property
    def schedule(self) -> Schedule: ...
    @property
    def peers(self) -> tuple[int, ...]: ...
    def bind(self, memory_peers: set[int]) -> None: ...

@disjoint_base
class Program(PreparedCall):
    serial: int
    def __init__(
        self,
        call: Call,
        lane: object,
        geometry: Geometry,
        routine: Routine,
        *,
        algorithm: str,
        kernel: Kernel | None,
        window_bytes: int,
        identity: bytes = ...,
    ) -> None: ...
    @property
    def routine(self) -> Routine: ...
    @property
    def algorithm(self) -> str: ...
    @property
    def window_bytes(self) -> int: ...
    @property
    def batch_rounds(self) -> int: ...
    def sent_bytes(self, offset_bytes: int) -> int: ...
