"""How much a link keeps in flight, and over how many connections. Both of its ends must work out the same."""

from hcomm_service.links.group import LinkGroup
from hcomm_service.links.link import Link
from hcomm_service.links.queued import QueuedLink

_FRAME_OVERHEAD_BYTES = 512  # As in `window_cost_bytes` in records.pxd.
# About what one TCP flow has in flight under Linux's default `tcp_wmem` and `tcp_rmem`, which count overheads too.
_FLOW_BYTES = 2 << 20
_DEFAULT_CONNECTIONS_MAX = 8


class BatchingGroup(LinkGroup):
    """The links of a lane that runs batches. Those that are rings get a queue, so that all have the same window."""

    def add(self, link: Link) -> None:
        super().add(link if link.kind == "tcp" else QueuedLink(link, self))


def holds(group: LinkGroup, link: Link) -> bool:
    """Whether `link` is in the group, with or without a queue."""
    held = group.links.get(link.peer)
    return (held.inner if isinstance(held, QueuedLink) else held) is link


def window_bytes_for(frame_count: int, frame_bytes: int) -> int:
    """The window in which that many unread frames fit. A quarter of it may be read and not yet acknowledged."""
    return frame_count * (frame_bytes + _FRAME_OVERHEAD_BYTES) * 4 // 3 + 1


def stripe_window_bytes(group: LinkGroup, stripe_count: int) -> int:
    """Frames take the stripes in turn, so a stripe may get one more than its share."""
    if stripe_count == 1:
        return group.window_bytes
    return group.window_bytes // stripe_count + window_bytes_for(1, group.frame_bytes_max) + 1


def connections_to_fill(window_bytes: int) -> int:
    """How many connections a long link has by default."""
    return min(max(window_bytes // _FLOW_BYTES, 1), _DEFAULT_CONNECTIONS_MAX)
