from typing_extensions import disjoint_base

from hcomm_proto.ipc.cores import CpuShare
from hcomm_proto.ipc.ring import RingEnd
from hcomm_service.engine.p2p.request import Requester
from hcomm_service.engine.p2p.transfer_lane import TransferLane

@disjoint_base
class RingTransferServer(Requester):
    def __init__(self, mailbox: TransferLane, end: RingEnd, share: CpuShare) -> None: ...
    def serve(self) -> None: ...
