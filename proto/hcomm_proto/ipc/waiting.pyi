from typing_extensions import CapsuleType, disjoint_base

from hcomm_proto.ipc.cores import CpuShare

__pyx_capi__: dict[str, CapsuleType]

@disjoint_base
class Spinner:
    def __init__(self, share: CpuShare) -> None: ...
