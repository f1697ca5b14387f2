"""Puts a table's entries in rank order, whichever format they come from."""

from hcomm_proto.errors import InvalidArgumentError, name_ranks
from hcomm_proto.topology.document import Node
from hcomm_proto.topology.model import TABLE_RANKS_MAX, Entry


class Ranks:
    """Collects a table's entries, and checks that they are numbered from 0 with no gap or repeat."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._found: dict[int, tuple[Node, Entry]] = {}

    def __len__(self) -> int:
        return len(self._found)

    def add(self, node: Node, entry: Entry, rank: int | None = None) -> None:
        """Adds the entry that was read from `node`. `rank` defaults to the node's `rank_id`."""
        rank = node.integer("rank_id", 0, TABLE_RANKS_MAX - 1) if rank is None else rank
        if rank in self._found:
            node.refuse("rank_id", f"so is {self._found[rank][0].path('rank_id')}; list each rank once")
        if rank >= TABLE_RANKS_MAX:
            raise InvalidArgumentError(f"{self._root.source} has more than the limit of {TABLE_RANKS_MAX} ranks")
        self._found[rank] = node, entry

    def in_order(self) -> tuple[Entry, ...]:
        count = len(self._found)
        if missing := [rank for rank in range(count) if rank not in self._found]:
            node, _ = self._found[max(self._found)]
            node.refuse("rank_id", f"{count} ranks must be numbered 0 to {count - 1}; missing: {name_ranks(missing)}")
        return tuple(self._found[rank][1] for rank in range(count))
