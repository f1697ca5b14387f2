"""Topo files: how the slots of one server are wired."""

from collections.abc import Sequence
from typing import Any

from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.topology.document import Node
from hcomm_proto.topology.model import MESH, SWITCHED, Edge, Entry, Side
from hcomm_proto.topology.rank_lists import SPARE_LOCAL_ID

_PROTOCOLS = ("UB_CTP", "UB_TP", "UB_MEM", "UBOE", "UB_RTP", "ROCE", "HCCS", "PCIE", "TCP")
_TOPO_TYPES = (SWITCHED, MESH, "2DMESH", "A3_SERVER", "A2_AX_SERVER")
_EDGES_MAX = 1 << 16
_PORTS_MAX = 64


def read(root: Node, entries: Sequence[Entry]) -> tuple[Edge, ...]:
    if not entries[0].levels:
        raise InvalidArgumentError(f"{root.source} needs a version 2.0 table, which has slots and ports; leave it out")
    if root.has("version") and root.text("version") not in ("2", "2.0"):
        root.refuse("version", "a topo file's must be 2.0")
    slots: set[int] = set()
    for peer in root.children("peer_list", 1, SPARE_LOCAL_ID + 1):
        if (slot := peer.integer("local_id", 0, SPARE_LOCAL_ID)) in slots:
            peer.refuse("local_id", "an earlier peer has that; list each once")
        slots.add(slot)
    root.check_count("peer_count", len(slots), "peer_list")
    for rank, entry in enumerate(entries):
        if entry.slot not in slots:
            root.refuse("peer_list", f"must have local_id {entry.slot}, which the table gives to rank {rank}")
    edges = [_read_edge(node, slots) for node in root.children("edge_list", 0, _EDGES_MAX)]
    root.check_count("edge_count", len(edges), "edge_list")
    return tuple(sorted(set(edges)))


def write(edges: Sequence[Edge], entries: Sequence[Entry]) -> dict[str, Any]:
    slots = sorted({side.slot for edge in edges for side in edge.sides} | {entry.slot for entry in entries})
    return {
        "version": "2.0",
        "peer_count": len(slots),
        "peer_list": [{"local_id": slot} for slot in slots],
        "edge_count": len(edges),
        "edge_list": [_write_edge(edge) for edge in edges],
    }


def _read_edge(node: Node, slots: set[int]) -> Edge:
    sides: list[Side] = []
    for key in ("local_a", "local_b")[: 1 + (node.keyword("link_type", ("PEER2PEER", "PEER2NET")) == "PEER2PEER")]:
        slot = node.integer(key, 0, SPARE_LOCAL_ID)
        if slot not in slots or any(side.slot == slot for side in sides):
            node.refuse(key, "must be in peer_list, and differ from the edge's other end")
        sides.append(Side(slot, node.words(f"{key}_ports", _PORTS_MAX)))
    protocols = {word.upper().replace("UBG", "UB_RTP") for word in node.words("protocols", len(_PROTOCOLS) + 1)}
    if not protocols.issubset(_PROTOCOLS):
        node.refuse("protocols", f"each must be one of {', '.join(_PROTOCOLS)}")
    return Edge(
        tuple(sorted(sides)),
        tuple(sorted(protocols)),
        node.keyword("topo_type", _TOPO_TYPES, SWITCHED),
        node.integer("topo_instance_id", 0, 2**32 - 1) if node.has("topo_instance_id") else 0,
        node.keyword("position", ("DEVICE", "HOST"), "DEVICE"),
    )


def _write_edge(edge: Edge) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "link_type": "PEER2PEER" if len(edge.sides) == 2 else "PEER2NET",
        "protocols": edge.protocols,
        "topo_type": edge.topo_type,
        "topo_instance_id": edge.topo_instance,
        "position": edge.location,
    }
    for key, side in zip(("local_a", "local_b"), edge.sides, strict=False):
        fields |= {key: side.slot, f"{key}_ports": side.ports}
    return fields
