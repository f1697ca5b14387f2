"""Rank tables that list ranks, each with its net layers: version 2.0."""

import re
from typing import Any

from hcomm_proto.topology.document import Node
from hcomm_proto.topology.model import DESCRIBED, SWITCHED, TABLE_RANKS_MAX, Entry, Interface, Level, is_ip
from hcomm_proto.topology.ranks import Ranks

SPARE_LOCAL_ID = 64
_LAYERS = 8
_INTERFACES_MAX = 24
_PORTS_MAX = 16
_EID = re.compile("[0-9a-f]{32}")


def read(root: Node) -> tuple[Entry, ...]:
    ranks = Ranks(root)
    slots: dict[tuple[str, int], Node] = {}
    for node in root.children("rank_list", 1, TABLE_RANKS_MAX):
        entry = read_rank(node)
        ranks.add(node, entry)
        if (first := slots.setdefault((entry.server, entry.slot), node)) is not node:
            node.refuse("local_id", f"{first.path('local_id')} has that slot of instance {entry.server!r} already")
    root.check_count("rank_count", len(ranks), "rank_list")
    return ranks.in_order()


def write(entries: tuple[Entry, ...]) -> dict[str, Any]:
    ranks = [_write_rank(rank, entry) for rank, entry in enumerate(entries)]
    return {"version": "2.0", "rank_count": len(ranks), "rank_list": ranks}


def read_rank(node: Node) -> Entry:
    levels = sorted(map(_read_level, node.children("level_list", 1, _LAYERS)))
    if levels[0].layer or len({level.layer for level in levels}) < len(levels):
        node.refuse("level_list", f"must have net_layer 0, and none twice, not {[level.layer for level in levels]}")
    control = node.child("control_plane") if node.has("control_plane") else None
    local_id = node.integer("local_id", 0, SPARE_LOCAL_ID)
    is_spare = local_id == SPARE_LOCAL_ID
    return Entry(
        server=levels[0].instance,
        device_id=node.integer("device_id", 0, SPARE_LOCAL_ID),
        host=control.host("addr") if control and control.has("addr") else None,
        port=(control and control.port("listen_port")) or node.port("host_port"),
        local_id=local_id,
        replaced_local_id=node.integer("replaced_local_id", 0, SPARE_LOCAL_ID - 1) if is_spare else None,
        levels=tuple(levels),
    )


def _read_level(node: Node) -> Level:
    return Level(
        node.integer("net_layer", 0, _LAYERS - 1),
        node.text("net_instance_id"),
        node.keyword("net_type", (SWITCHED, DESCRIBED), SWITCHED),
        tuple(sorted(map(_read_interface, node.children("rank_addr_list", 0, _INTERFACES_MAX)))),
    )


def _read_interface(node: Node) -> Interface:
    kind, address = node.keyword("addr_type", ("IPV4", "IPV6", "EID")), node.text("addr").lower()
    if _address_kind(address) != kind:
        node.refuse("addr", f"must be {'32 hex digits' if kind == 'EID' else 'an address'} of addr_type {kind}")
    return Interface(address, node.words("ports", _PORTS_MAX), node.text("plane_id") if node.has("plane_id") else "0")


def _address_kind(address: str) -> str | None:
    if is_ip(address):
        return "IPV6" if ":" in address else "IPV4"
    return "EID" if _EID.fullmatch(address) else None


def _write_rank(rank: int, entry: Entry) -> dict[str, Any]:
    control = entry.host and {"addr_type": _address_kind(entry.host) or "IPV4", "addr": entry.host}
    fields = {
        "rank_id": rank,
        "local_id": entry.local_id,
        "replaced_local_id": entry.replaced_local_id,
        "device_id": entry.device_id,
        "host_port": entry.port,
        "control_plane": {**control, "listen_port": entry.port} if control and entry.port else control,
        "level_list": [
            {
                "net_layer": level.layer,
                "net_instance_id": level.instance,
                "net_type": level.net_type,
                "rank_addr_list": [
                    {"addr_type": _address_kind(address), "addr": address, "ports": ports, "plane_id": plane}
                    for address, ports, plane in level.interfaces
                ],
            }
            for level in entry.levels
        ],
    }
    return {key: value for key, value in fields.items() if value is not None}
