from collections.abc import Callable, Iterable
from typing import Literal, TypeVar

from typing_extensions import disjoint_base

from hcomm_proto.ipc.cores import CpuShare
from hcomm_service.links.link import Backlog, Link
from hcomm_service.links.outbox import Outbox

_T = TypeVar("_T")

@disjoint_base
class LinkGroup:
    window_bytes: int
    def __init__(
        self,
        epoch: int,
        lane_id: int,
        size: int,
        frame_bytes_max: int,
        *,
        share: CpuShare,
        dial: Callable[[LinkGroup, int], None] | None,
    ) -> None: ...
    @property
    def epoch(self) -> int: ...
    @property
    def lane_id(self) -> int: ...
    @property
    def frame_bytes_max(self) -> int: ...
    @property
    def links(self) -> dict[int, Link]: ...
    @property
    def unreachable(self) -> dict[int, str]: ...
    @property
    def backlog(self) -> Backlog: ...
    @property
    def outbox(self) -> Outbox: ...
    def add(self, link: Link) -> None: ...
    def give_up(self, peer: int, reason: str) -> None: ...
    def link(self, peer: int) -> Link | None: ...
    def wake(self) -> None: ...
    def wait(
        self,
        attempt: Callable[[], _T | Literal[False] | None],
        links: Iterable[Link],
        check: Callable[[], float],
        *,
        reading: bool = True,
        spin: bool = True,
    ) -> _T: ...
    def poison(self) -> None: ...
    def close(self) -> None: ...
