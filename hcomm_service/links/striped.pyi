from typing_extensions import disjoint_base

from hcomm_service.links.group import LinkGroup
from hcomm_service.links.link import Backlog, Link

@disjoint_base
class StripedLink(Link):
    def __init__(self, peer: int, group: LinkGroup, stripes: tuple[Link, ...], stripe_backlog: Backlog) -> None: ...
    @property
    def stripes(self) -> tuple[Link, ...]: ...
