from collections.abc import Callable

from typing_extensions import disjoint_base

from hcomm._remote.connection import Pipe
from hcomm_proto.collective.parts import Transfer
from hcomm_proto.errors import HcommError
from hcomm_proto.ipc.cores import CpuShare
from hcomm_proto.ipc.ring import RingEnd
from hcomm_service.engine.p2p.request import Outcome
from hcomm_service.engine.p2p.transfer_lane import TransferLane

@disjoint_base
class RingMailbox(TransferLane):
    def __init__(
        self,
        pipe: Pipe,
        end: RingEnd,
        size: int,
        share: CpuShare,
        why_ended: Callable[[], HcommError],
        abort: Callable[[str], None],
    ) -> None: ...
    def await_posted(self) -> None: ...
    def join(self, timeout_s: float | None) -> None: ...
    def explain(self, outcome: Outcome, transfer: Transfer, peer: int) -> HcommError: ...
    def interrupted(self, description: str, error: BaseException) -> None: ...
    def after_failure(self) -> None: ...
