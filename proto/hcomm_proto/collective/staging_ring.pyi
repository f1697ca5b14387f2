from typing_extensions import disjoint_base

from hcomm_proto.collective.staging import Geometry
from hcomm_proto.dtypes import Array
from hcomm_proto.ipc.cores import CpuShare
from hcomm_proto.ipc.ring import RingEnd
from hcomm_proto.limits import FRAME_BYTES_MAX as FRAME_BYTES_MAX

NOTE_BYTES_MAX: int

@disjoint_base
class StagingRing:
    def __init__(self, end: RingEnd, memory: Array, geometry: Geometry, share: CpuShare) -> None: ...
