from typing_extensions import disjoint_base

from hcomm_proto.limits import RECORDS_MAX as RECORDS_MAX

@disjoint_base
class Recorder:
    def latest(self) -> list[tuple[int, int, int, int]]: ...
