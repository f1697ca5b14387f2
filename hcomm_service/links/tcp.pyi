import socket

from typing_extensions import disjoint_base

from hcomm_service.links.group import LinkGroup
from hcomm_service.links.link import Link

JOINED_BYTES_MAX: tuple[int, int]

@disjoint_base
class TcpLink(Link):
    def __init__(self, peer: int, group: LinkGroup, connection: socket.socket) -> None: ...
