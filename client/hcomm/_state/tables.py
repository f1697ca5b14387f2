"""Joining from a rank table, and the table of a communicator that had none."""

import collections
import hashlib
import os
import time
from typing import Any

from hcomm_proto import clock
from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import CommTimeoutError, InvalidArgumentError
from hcomm_proto.net.address import Address
from hcomm_proto.topology import document
from hcomm_proto.topology.model import Entry, host_of
from hcomm_proto.topology.table import RankTable, entries_of, is_completed, read_document
from hcomm_proto.v1.rendezvous_pb2 import TableClaim

DEFAULT_PORT = 16666  # HCCL's.


def completed(table: RankTable | str | os.PathLike[str], timeout_s: float) -> RankTable:
    """The table, read from its file if need be. It waits while the cluster's controller is still writing that."""
    if isinstance(table, RankTable):
        return table
    deadline_s, status = clock.running_s() + timeout_s, ""
    while True:
        try:
            root = document.read_file(table, "table")
        except InvalidArgumentError as error:
            if not status:  # Once we have seen it unfinished, it may simply be half written.
                raise
            status = f"the rank table was unfinished, and then unreadable: {error}"
        else:
            if is_completed(root):
                return RankTable(*read_document(root, None))
            status = f"{root.source} still has status {root.text('status')!r}, and not 'completed'"
        if clock.running_s() >= deadline_s:
            raise CommTimeoutError(f"after {timeout_s:g} s (connect_timeout), {status}")
        time.sleep(clock.TICK_S)


def root_address(table: RankTable, settings: Settings) -> str:
    """The address of the rendezvous: that of rank 0 in the table."""
    first = entries_of(table)[0]
    host = host_of(first) or ("127.0.0.1" if len(table.servers) == 1 else None)
    if not host:
        raise InvalidArgumentError(
            f"the rank table has no address for rank 0's server, {first.server!r}; give it a host_ip (in version 2.0, "
            "a control_plane), or set HCOMM_ROOT=HOST:PORT"
        )
    return str(Address(host, first.port or settings.base_port or DEFAULT_PORT))


def claim(table: RankTable, rank: int) -> TableClaim:
    """What a rank tells the rendezvous of its table, so that ranks with different tables are found out."""
    server = next(number for number, ranks in enumerate(table.servers) if rank in ranks)
    return TableClaim(digest=hashlib.sha256(table.to_json().encode()).hexdigest(), server=server)


def discovered(ranks: list[dict[str, Any]]) -> RankTable:
    """A rank table made from what `describe` says of each rank."""
    names_taken: collections.Counter[str] = collections.Counter()
    servers: dict[int, list[Entry]] = {}
    entries = []
    for rank in ranks:
        if mates := servers.setdefault(rank["server"], []):
            entry = mates[0]._replace(device_id=len(mates), port=rank["port"])
        else:
            name = rank["host_name"].strip() or "host"
            names_taken[name] += 1  # Network namespaces of one machine share its name.
            unique_name = name if names_taken[name] == 1 else f"{name}#{names_taken[name]}"
            entry = Entry(unique_name, 0, rank["address"].lower(), rank["port"])
        mates.append(entry)
        entries.append(entry)
    return RankTable(tuple(entries))
