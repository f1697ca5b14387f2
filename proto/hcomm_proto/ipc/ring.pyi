import socket

from typing_extensions import disjoint_base

from hcomm_proto.regions import Region

def create_ring() -> Region: ...

@disjoint_base
class RingEnd:
    def __init__(
        self, connection: socket.socket, memory: Region, *, is_first: bool, owns_imports: bool = False
    ) -> None: ...
    def hang_up(self) -> None: ...
    def close(self) -> None: ...
