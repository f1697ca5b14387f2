from typing_extensions import disjoint_base

from hcomm_proto.collective.parts import Transfer
from hcomm_proto.limits import RECORDS_MAX as RECORDS_MAX

@disjoint_base
class TransferRecorder:
    @property
    def counts(self) -> list[int]: ...
    @property
    def total_bytes(self) -> list[int]: ...
    def latest(self, count: int) -> list[tuple[Transfer, int, int, bool]]: ...
