"""`RankTable`: who the ranks are, and where."""

import json
import os
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Self

from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.topology import document, rank_lists, server_lists, topo_files
from hcomm_proto.topology.document import Node
from hcomm_proto.topology.model import Edge, Entry

_READERS = {"1": server_lists.read, "1.0": server_lists.read, "1.2": server_lists.read}
_READERS |= {"2": rank_lists.read, "2.0": rank_lists.read}
_LIST_KEYS = ("server_list", "rank_list", "group_list")
# HCCL ignores keys that it does not know, so one file can hold both.
_TOPO_KEY = "hcomm_topo"


class RankTable:
    """From `load`, `parse`, or a communicator's `rank_table`. Tables that mean the same are equal."""

    def __init__(self, entries: tuple[Entry, ...], edges: tuple[Edge, ...] | None = None) -> None:
        self._entries = entries
        self._edges = edges

    @classmethod
    def load(cls, path: str | os.PathLike[str], topo: str | os.PathLike[str] | None = None) -> Self:
        """Reads a rank table file of any version, and perhaps a topo file."""
        return cls(
            *read_document(document.read_file(path, "path"), None if topo is None else document.read_file(topo, "topo"))
        )

    @classmethod
    def parse(cls, text: str | bytes, topo: str | bytes | None = None) -> Self:
        """The same, from the files' contents."""
        if not isinstance(text, str | bytes) or not isinstance(topo, str | bytes | None):
            raise InvalidArgumentError("RankTable.parse takes JSON as text or bytes; for a path, use RankTable.load")
        topo_root = None if topo is None else document.read_text(topo, "the topo file")
        return cls(*read_document(document.read_text(text, "the rank table"), topo_root))

    @property
    def size(self) -> int:
        return len(self._entries)

    @property
    def servers(self) -> list[list[int]]:
        """The ranks of each server, in order of their lowest."""
        return list(group_by(entry.server for entry in self._entries).values())

    @property
    def super_pods(self) -> list[list[int]]:
        """The same for super pods; empty if the table has none."""
        return [ranks for pod, ranks in group_by(entry.super_pod for entry in self._entries).items() if pod]

    def to_json(self) -> str:
        """In HCCL's format: version 2.0 if it was read from that, and else 1.0, or 1.2 with super pods."""
        table = (rank_lists if self._entries[0].levels else server_lists).write(self._entries)
        if self._edges is not None:
            table[_TOPO_KEY] = topo_files.write(self._edges, self._entries)
        return json.dumps(table, indent=2) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.to_json())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RankTable) and (self._entries, self._edges) == (other._entries, other._edges)

    def __hash__(self) -> int:
        return hash(self._entries)

    def __repr__(self) -> str:
        return f"<RankTable of {self.size} ranks on {len(self.servers)} servers>"


@document.collector_paused()
def read_document(root: Node, topo_root: Node | None) -> tuple[tuple[Entry, ...], tuple[Edge, ...] | None]:
    if not is_completed(root):
        raise InvalidArgumentError(
            f"{root.source}: status is {root.text('status')!r}, but must be 'completed'; it is still being made"
        )
    if not any(map(root.has, _LIST_KEYS)):
        kind = "a topo file" if root.has("peer_list") else "another tool's file"
        keys = ", ".join(f"{key!r:.40}" for key in list(root.fields)[:6]) or "no keys"
        raise InvalidArgumentError(
            f"{root.source} has no {', '.join(_LIST_KEYS[:-1])} or {_LIST_KEYS[-1]}, so it is {kind} and not "
            f"an HCCL rank table (it has {keys})"
        )
    if not root.has("version") and root.has("group_list"):
        entries = server_lists.read_groups(root)
    elif root.has("version") and root.text("version") in _READERS:
        entries = _READERS[root.text("version")](root)
    else:
        root.refuse(
            "version", "must be 1.0 or 1.2 with a server_list, 2.0 with a rank_list, or absent with a group_list"
        )
    topo_root = topo_root or (root.child(_TOPO_KEY) if root.has(_TOPO_KEY) else None)
    return entries, topo_files.read(topo_root, entries) if topo_root else None


def is_completed(root: Node) -> bool:
    return not root.has("status") or root.text("status").lower() == "completed"


def group_by(keys: Iterable[Hashable]) -> dict[Hashable, list[int]]:
    """The indices at which each key stands."""
    groups: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return groups


def entries_of(table: RankTable) -> tuple[Entry, ...]:
    return table._entries


def edges_of(table: RankTable) -> tuple[Edge, ...] | None:
    return table._edges


def cut_down(table: RankTable, ranks: Iterable[int]) -> RankTable:
    return RankTable(tuple(table._entries[rank] for rank in ranks), table._edges)
