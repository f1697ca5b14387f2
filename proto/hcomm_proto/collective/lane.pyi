from typing_extensions import disjoint_base

from hcomm_proto.call import Call

@disjoint_base
class PreparedCall:
    def __init__(self, call: Call, lane: object, rank: int, size: int) -> None: ...
    @property
    def call(self) -> Call: ...
    @property
    def lane(self) -> object: ...
    @property
    def size_bytes(self) -> int: ...

@disjoint_base
class Parts: ...

@disjoint_base
class CompiledLane:
    def prepare(self, call: Call) -> PreparedCall | None: ...
