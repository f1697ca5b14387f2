from typing import Any

from typing_extensions import CapsuleType, disjoint_base

from hcomm_proto.collective.call import Call
from hcomm_proto.dtypes import Array
from hcomm_proto.ops import SINGLE_PART_OPS as SINGLE_PART_OPS

__pyx_capi__: dict[str, CapsuleType]

@disjoint_base
class PreparedCall:
    def __init__(self, call: Call, lane: object, rank: int, size: int) -> None: ...
    @property
    def call(self) -> Call: ...
    @property
    def lane(self) -> object: ...
    @property
    def size_bytes(self) -> int: ...
    @property
    def length_bytes(self) -> int: ...

@disjoint_base
class Parts: ...

@disjoint_base
class CompiledLane:
    def prepare(self, call: Call) -> PreparedCall | None: ...
    def run(self, call: Call, parts: list[Array], timeout_s: float | None) -> None: ...
    # `steps` is a `Steps` of session.py, which imports this module.
    def run_steps(self, steps: Any, timeout_s: float | None) -> None: ...
