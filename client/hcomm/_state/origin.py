"""Where a communicator comes from: what its daemon does not know of it."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from hcomm_proto.topology.table import RankTable, cut_down
from hcomm_proto.v1.daemon_pb2 import ClientState


@dataclass(frozen=True)
class Origin:
    # Shared by a world, its sub-communicators and their successors.
    family: str
    # A name for each rank, which it keeps throughout the family while its numbers change.
    members: tuple[str, ...]
    # None if it is to be found at the rendezvous.
    table: RankTable | None
    rank_in_parent: int | None = None

    @classmethod
    def of_world(cls, size: int, table: RankTable | None) -> Self:
        return cls(secrets.token_hex(8), tuple(map(str, range(size))), table)

    def of_sub(self, ranks: Sequence[int], table: RankTable, rank_in_parent: int) -> "Origin":
        return Origin(self.family, tuple(self.members[rank] for rank in ranks), cut_down(table, ranks), rank_in_parent)

    def of_successor(self, previous_ranks: Sequence[int | None]) -> Self:
        members = tuple(secrets.token_hex(8) if rank is None else self.members[rank] for rank in previous_ranks)
        veterans = [rank for rank in previous_ranks if rank is not None]
        table = cut_down(self.table, veterans) if self.table and len(veterans) == len(members) else None
        return replace(self, members=members, table=table)

    def to_proto(self) -> ClientState:
        table = self.table.to_json() if self.table else ""
        return ClientState(
            rank_table=table, rank_in_parent=self.rank_in_parent, family=self.family, members=self.members
        )

    @classmethod
    def from_proto(cls, state: ClientState, size: int) -> Self:
        if len(state.members) != size:  # The last client did not leave one.
            return cls.of_world(size, None)
        table = RankTable.parse(state.rank_table) if state.rank_table else None
        rank_in_parent = state.rank_in_parent if state.HasField("rank_in_parent") else None
        return cls(state.family, tuple(state.members), table, rank_in_parent)
