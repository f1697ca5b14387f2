from typing_extensions import disjoint_base

from hcomm_service.engine.p2p.transfer_lane import TransferLane
from hcomm_service.engine.p2p.transfer_recorder import TransferRecorder
from hcomm_service.links.group import LinkGroup

@disjoint_base
class Exchange(TransferLane):
    pending_max: int
    def __init__(self, group: LinkGroup, rank: int, size: int, timeout_s: float, pending_max: int) -> None: ...
    @property
    def recorder(self) -> TransferRecorder: ...
    def peer_left(self, peer: int) -> None: ...
    def free_buffers(self) -> None: ...
