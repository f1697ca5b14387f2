"""The types that every format of rank table and topo file is read into."""

import socket
from typing import NamedTuple

TABLE_RANKS_MAX = 65536
TABLE_BYTES_MAX = 256 << 20

DESCRIBED = "TOPO_FILE_DESC"  # A layer that is wired as the topo file says.
SWITCHED = "CLOS"
MESH = "1DMESH"


class Interface(NamedTuple):
    """An address, and the hardware ports behind it."""

    address: str
    ports: tuple[str, ...] = ("0/0",)
    plane: str = "0"


class Level(NamedTuple):
    """A rank's place in one net layer."""

    layer: int
    instance: str
    net_type: str
    interfaces: tuple[Interface, ...]


class Entry(NamedTuple):
    """One rank. Only version 2.0 lists `levels`; the others have `super_pod` and `device_ips`."""

    server: str
    device_id: int
    host: str | None = None
    port: int | None = None
    super_pod: str | None = None
    super_device_id: int | None = None
    device_ips: tuple[str, ...] = ()
    local_id: int = 0
    replaced_local_id: int | None = None
    levels: tuple[Level, ...] = ()

    @property
    def slot(self) -> int:
        """The id by which a topo file refers to this rank's device."""
        return self.local_id if self.replaced_local_id is None else self.replaced_local_id


class Side(NamedTuple):
    """One end of an edge: a device's slot, and the ports on it."""

    slot: int
    ports: tuple[str, ...]


class Edge(NamedTuple):
    """A cable between two slots. If it has only one side, it goes from that slot to a switch."""

    sides: tuple[Side, ...]
    protocols: tuple[str, ...]
    topo_type: str
    topo_instance: int
    location: str


def is_ip(text: str) -> bool:
    try:
        socket.inet_pton(socket.AF_INET6 if ":" in text else socket.AF_INET, text)
    except (OSError, ValueError):
        return False
    return True


def host_of(entry: Entry) -> str | None:
    """The address of the rank's host, if the table has one. It is never a device's, which cannot be dialled."""
    return entry.host or (entry.server if not entry.levels and is_ip(entry.server) else None)
