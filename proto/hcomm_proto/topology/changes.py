"""Replacing some ranks of a table: by HCCL's change file, or by new addresses."""

import numbers
import os
from collections.abc import Mapping

from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.net.address import Address
from hcomm_proto.topology import document, rank_lists
from hcomm_proto.topology.model import Entry
from hcomm_proto.topology.table import RankTable, edges_of, entries_of


def changed(table: RankTable, changes: Mapping[int, str] | str | os.PathLike[str]) -> RankTable:
    """A copy of `table` with some ranks replaced. `changes` maps ranks to addresses, or is a change file's path."""
    entries = entries_of(table)
    replaced = _moved(entries, changes) if isinstance(changes, Mapping) else _read_file(entries, changes)
    return RankTable(tuple(replaced.get(rank, entry) for rank, entry in enumerate(entries)), edges_of(table))


def _moved(entries: tuple[Entry, ...], addresses: Mapping[int, str]) -> dict[int, Entry]:
    moved: dict[int, Entry] = {}
    for rank, text in addresses.items():
        if not isinstance(rank, numbers.Integral) or not 0 <= int(rank) < len(entries):
            raise InvalidArgumentError(f"changes has the key {rank!r:.100}, but ranks run from 0 to {len(entries) - 1}")
        try:
            address = Address.parse(text if isinstance(text, str) else "")
        except ValueError as error:
            raise InvalidArgumentError(f"changes[{rank}]={text!r:.300} {error}") from None
        moved[int(rank)] = entries[rank]._replace(host=address.host.lower(), port=address.port or entries[rank].port)
    return _with_servers_reassigned(entries, moved)


def _read_file(entries: tuple[Entry, ...], path: str | os.PathLike[str]) -> dict[int, Entry]:
    root, replaced = document.read_file(path, "changes"), {}
    for node in root.children("rank_list", 0, len(entries)):
        if (rank := node.integer("rank_id", 0, len(entries) - 1)) in replaced:
            node.refuse("rank_id", "so is an earlier one; list each rank once")
        new, old = rank_lists.read_rank(node), entries[rank]
        replaced[rank] = (new if old.levels else old)._replace(host=new.host or old.host, port=new.port or old.port)
    root.check_count("rank_count", len(replaced), "rank_list")
    return _with_servers_reassigned(entries, replaced)


def _with_servers_reassigned(entries: tuple[Entry, ...], replaced: dict[int, Entry]) -> dict[int, Entry]:
    """Puts each replaced rank on the server that has its new host, with a device id that is free there.

    Only tables before version 2.0 need this, since in them all ranks of a server share one address.
    """
    if entries[0].levels:
        return replaced
    unmoved = [entry for rank, entry in enumerate(entries) if rank not in replaced or replaced[rank].host == entry.host]
    server_at = {entry.host: entry for entry in unmoved}
    devices = {(entry.server, entry.device_id) for entry in unmoved}
    for rank, entry in sorted(replaced.items()):
        if entry.host == entries[rank].host:
            continue
        is_vacated = all(server != entry.server for server, _ in devices)
        neighbour = server_at.setdefault(entry.host, entry if is_vacated else entry._replace(server=str(entry.host)))
        device_id = entry.device_id
        if (neighbour.server, device_id) in devices:
            device_id = next(free for free in range(len(entries) + 1) if (neighbour.server, free) not in devices)
        devices.add((neighbour.server, device_id))
        replaced[rank] = entry._replace(server=neighbour.server, super_pod=neighbour.super_pod, device_id=device_id)
    return replaced
