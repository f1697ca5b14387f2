from typing_extensions import disjoint_base

from hcomm_proto.ipc.ring import RingEnd
from hcomm_service.links.group import LinkGroup
from hcomm_service.links.link import Link

INLINE_BYTES_MAX: int

@disjoint_base
class ShmLink(Link):
    def __init__(self, peer: int, group: LinkGroup, end: RingEnd, *, kind: str = "shm") -> None: ...
    def ask_for_wake_up(self) -> None: ...
    def read_socket(self) -> bool: ...
    def is_withdrawn(self) -> bool: ...
