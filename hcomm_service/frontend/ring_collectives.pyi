from typing_extensions import disjoint_base

from hcomm_proto.collective.staging import Geometry
from hcomm_proto.collective.staging_ring import NOTE_BYTES_MAX as NOTE_BYTES_MAX
from hcomm_proto.dtypes import Array
from hcomm_proto.ipc.cores import CpuShare
from hcomm_proto.ipc.ring import RingEnd
from hcomm_service.engine.executor import Executor

@disjoint_base
class RingCollectiveServer:
    def __init__(self, lane: Executor, geometry: Geometry, staging: Array, end: RingEnd, share: CpuShare) -> None: ...
    def serve(self) -> None: ...
