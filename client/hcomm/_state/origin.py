"""What the client knows of a communicator and its daemon does not: its world, its members' ids and its rank table."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from hcomm_proto.topology.table import RankTable, cut_down
from hcomm_proto.v1.daemon_pb2 import ClientState


@dataclass(frozen=True)
class Origin:
    """Where a communicator comes from. It lets sub-communicators be related to their world after ranks renumber."""

    # A random id that is shared by a world, its sub-communicators and their successors.
    world_id: str
    # An id for each rank. It is the same in all of those, while the rank's number is not.
    members: tuple[str, ...]
    # None if no rank table was given: one is then made from what the ranks report.
    table: RankTable | None
    rank_in_parent: int | None = None

    @classmethod
    def of_world(cls, size: int, table: RankTable | None) -> Self:
        return cls(secrets.token_hex(8), tuple(map(str, range(size))), table)

    def of_sub(self, ranks: Sequence[int], table: RankTable, rank_in_parent: int) -> "Origin":
        return Origin(
            self.world_id, tuple(self.members[rank] for rank in ranks), cut_down(table, ranks), rank_in_parent
        )

    def of_successor(self, previous_ranks: Sequence[int | None]) -> Self:
        members = tuple(secrets.token_hex(8) if rank is None else self.members[rank] for rank in previous_ranks)
        kept_ranks = [rank for rank in previous_ranks if rank is not None]
        table = cut_down(self.table, kept_ranks) if self.table and len(kept_ranks) == len(members) else None
        return replace(self, members=members, table=table)

    def to_proto(self) -> ClientState:
        table = self.table.to_json() if self.table else ""
        return ClientState(
            rank_table=table, rank_in_parent=self.rank_in_parent, family=self.world_id, members=self.members
        )

    @classmethod
    def from_proto(cls, state: ClientState, size: int) -> Self:
        if len(state.members) != size:  # The last client did not store its origin.
            return cls.of_world(size, None)
        table = RankTable.parse(state.rank_table) if state.rank_table else None
        rank_in_parent = state.rank_in_parent if state.HasField("rank_in_parent") else None
        return cls(state.family, tuple(state.members), table, rank_in_parent)
