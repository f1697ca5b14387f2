from enum import IntFlag

from typing_extensions import CapsuleType, disjoint_base

from hcomm_proto.collective.call import SIGNATURE_BYTES as SIGNATURE_BYTES

__pyx_capi__: dict[str, CapsuleType]

class Outcome(IntFlag):
    UNFINISHED = 0
    DONE = 1
    FAILED = 2
    TOO_MANY = 3
    LEAVING = 4
    PEER_HAD_LEFT = 5
    PEER_LEFT_MIDWAY = 6
    DECLINED = 7
    SENDER_LEFT = 8
    EXPIRED = 9
    REFUSED = 10

@disjoint_base
class Requester: ...

@disjoint_base
class Submitter:
    @property
    def requesters(self) -> set[Requester]: ...

def dtype_signature(name: str) -> bytes: ...
def shown_dtype(signature: bytes) -> str: ...
