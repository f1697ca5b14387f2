from typing_extensions import disjoint_base

from hcomm_service.links.group import LinkGroup
from hcomm_service.links.link import Link

@disjoint_base
class QueuedLink(Link):
    def __init__(self, inner: Link, group: LinkGroup) -> None: ...
    @property
    def inner(self) -> Link: ...
