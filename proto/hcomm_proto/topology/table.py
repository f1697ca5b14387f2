"""`RankTable`, which lists a job's ranks and the servers that they run on."""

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
    """An HCCL rank table: the ranks of a job, and the servers that they run on.

    Get one from `load`, `parse` or `Communicator.rank_table`, and not by calling the class. A table never changes, and
    two that mean the same are equal.

    Args:
        entries: Internal: one record for each rank, in rank order.
        edges: Internal: the cables that a topo file lists, or `None` without one.
    """

    def __init__(self, entries: tuple[Entry, ...], edges: tuple[Edge, ...] | None = None) -> None:
        self._entries = entries
        self._edges = edges

    @classmethod
    def load(cls, path: str | os.PathLike[str], topo: str | os.PathLike[str] | None = None) -> Self:
        """Reads a rank table from a file, of any version.

        Args:
            path: The rank table's JSON file.
            topo: A topo file that describes how the devices are wired, if there is one.

        Returns:
            The table.

        Raises:
            InvalidArgumentError: A file cannot be read, or is not valid. The message says where the fault is.
        """
        return cls(
            *read_document(document.read_file(path, "path"), None if topo is None else document.read_file(topo, "topo"))
        )

    @classmethod
    def parse(cls, text: str | bytes, topo: str | bytes | None = None) -> Self:
        """Reads a rank table from JSON text, of any version.

        Args:
            text: The contents of a rank table file.
            topo: The contents of a topo file, if there is one.

        Returns:
            The table.

        Raises:
            InvalidArgumentError: An argument is not text or bytes, or is not valid. The message says where the fault
                is.
        """
        if not isinstance(text, str | bytes) or not isinstance(topo, str | bytes | None):
            raise InvalidArgumentError("RankTable.parse takes JSON as text or bytes; for a path, use RankTable.load")
        topo_root = None if topo is None else document.read_text(topo, "the topo file")
        return cls(*read_document(document.read_text(text, "the rank table"), topo_root))

    @property
    def size(self) -> int:
        """The number of ranks."""
        return len(self._entries)

    @property
    def servers(self) -> list[list[int]]:
        """The ranks of each server. The servers are in order of their lowest ranks."""
        return list(group_by(entry.server for entry in self._entries).values())

    @property
    def super_pods(self) -> list[list[int]]:
        """The ranks of each super pod, in order of their lowest ranks. It is empty if the table has no super pods."""
        return [ranks for pod, ranks in group_by(entry.super_pod for entry in self._entries).items() if pod]

    def to_json(self) -> str:
        """Writes the table in HCCL's format.

        Returns:
            JSON that `parse` reads back. It is version 2.0 if the table was read from that, and otherwise 1.0, or 1.2
                if it has super pods. A topo file's contents go under the key `hcomm_topo`, which HCCL ignores.
        """
        table = (rank_lists if self._entries[0].levels else server_lists).write(self._entries)
        if self._edges is not None:
            table[_TOPO_KEY] = topo_files.write(self._edges, self._entries)
        return json.dumps(table, indent=2) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the text of `to_json` to a file.

        Args:
            path: The file to create or replace.

        Raises:
            OSError: The file cannot be written.
        """
        Path(path).write_text(self.to_json())

    def __hcomm_contents__(self) -> tuple[tuple[Entry, ...], tuple[Edge, ...] | None]:
        """What `entries_of` and `edges_of` give to the rest of hcomm. It is not part of the public API."""
        return self._entries, self._edges

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RankTable) and (self._entries, self._edges) == (other._entries, other._edges)

    def __hash__(self) -> int:
        return hash(self._entries)

    def __repr__(self) -> str:
        return f"<RankTable of {self.size} ranks on {len(self.servers)} servers>"


@document.collector_paused()
def read_document(root: Node, topo_root: Node | None) -> tuple[tuple[Entry, ...], tuple[Edge, ...] | None]:
    """Finds a table's format from its JSON, and reads its entries, and its edges if it has a topo file."""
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
    """Whether the tool that writes the table has finished it, as its `status` tells."""
    return not root.has("status") or root.text("status").lower() == "completed"


def group_by(keys: Iterable[Hashable]) -> dict[Hashable, list[int]]:
    """The indices at which each key stands."""
    groups: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return groups


def entries_of(table: RankTable) -> tuple[Entry, ...]:
    """The table's record of each rank, in rank order."""
    return table.__hcomm_contents__()[0]


def edges_of(table: RankTable) -> tuple[Edge, ...] | None:
    """The cables in the table's topo file, or None if it has none."""
    return table.__hcomm_contents__()[1]


def cut_down(table: RankTable, ranks: Iterable[int]) -> RankTable:
    """A table of just `ranks`, renumbered from 0 in that order."""
    entries = entries_of(table)
    return RankTable(tuple(entries[rank] for rank in ranks), edges_of(table))
