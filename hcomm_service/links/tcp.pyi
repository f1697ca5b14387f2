from collections.abc import Callable

from typing_extensions import disjoint_base

from hcomm_service.links.connection import Connection
from hcomm_service.links.group import LinkGroup
from hcomm_service.links.link import Backlog, Link

JOINED_BYTES_MAX: int

@disjoint_base
class TcpLink(Link):
    def __init__(
        self,
        peer: int,
        group: LinkGroup,
        interrupted: Callable[[str], object],
        window_bytes: int,
        backlog: Backlog | None = None,
    ) -> None: ...
    @property
    def connection(self) -> Connection | None: ...
    @property
    def is_closed(self) -> bool: ...
    @property
    def is_connected(self) -> bool: ...
    def hold(self) -> tuple[int, int, int]: ...
    def read_on(self) -> None: ...
    def attach(self, connection: Connection, position: tuple[int, int, int]) -> bool: ...
    def pump(self) -> bool: ...
    def give_up(self, reason: str) -> None: ...
