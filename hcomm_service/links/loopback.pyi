from typing_extensions import disjoint_base

from hcomm_service.links.group import LinkGroup
from hcomm_service.links.link import Link

@disjoint_base
class LoopbackLink(Link):
    def __init__(self, rank: int, group: LinkGroup) -> None: ...
