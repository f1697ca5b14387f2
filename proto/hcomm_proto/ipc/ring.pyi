import socket

from typing_extensions import disjoint_base

from hcomm_proto.dtypes import Array
from hcomm_proto.ipc.regions import Region, RegionExporter, RegionImporter

RING_MEMORY_BYTES: int

def create_ring() -> Region: ...

@disjoint_base
class RingEnd:
    def __init__(
        self,
        connection: socket.socket,
        memory: Array,
        *,
        is_first: bool,
        exporter: RegionExporter | None = None,
        importer: RegionImporter | None = None,
    ) -> None: ...
    @property
    def interruption(self) -> BaseException | None: ...
    def stop_receiving(self) -> None: ...
    def hang_up(self) -> None: ...
    def close(self) -> None: ...
