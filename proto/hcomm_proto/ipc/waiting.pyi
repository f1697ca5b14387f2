from typing_extensions import disjoint_base

from hcomm_proto.ipc.cores import CpuShare

@disjoint_base
class Spinner:
    def __init__(self, share: CpuShare) -> None: ...
