"""The rank graph, as one rank sees it. Links are worked out when asked for, so nothing grows with the pairs."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.topology.model import DESCRIBED, MESH, SWITCHED, Edge, Interface, Level, host_of
from hcomm_proto.topology.table import RankTable, edges_of, entries_of, group_by

CUSTOM = "CUSTOM"
# Where no topo file says, the wiring is hcomm's own.
_LOCAL_PROTOCOL, _NETWORK_PROTOCOL, _DEFAULT_LOCATION = "SHM", "TCP", "HOST"


@dataclass(frozen=True)
class Endpoint:
    """`bandwidth` is a coefficient: the number of ports. `location` is "HOST" or "DEVICE"."""

    address: str
    protocol: str
    location: str
    bandwidth: int
    die_id: int


@dataclass(frozen=True)
class Link:
    """One hop is a cable, and two pass a switch."""

    src: Endpoint
    dst: Endpoint
    protocol: str
    hops: int


class Topology:
    """From `Communicator.topology`. A net layer is split into instances; layer 0's are the servers."""

    def __init__(self, table: RankTable, rank: int) -> None:
        if not isinstance(table, RankTable):
            raise InvalidArgumentError(f"table must be a RankTable, as from RankTable.load, not {table!r:.100}")
        self._entries = entries_of(table)
        self._edges = edges_of(table)
        self._rank = self._checked_rank(rank)
        self._has_many_servers = len(table.servers) > 1
        self._has_many_pods = len(table.super_pods) > 1
        self._instances: dict[int, dict[Any, list[int]]] = {}

    def net_layers(self) -> list[int]:
        return [level.layer for level in self._levels(self._rank)]

    def instance_ranks(self, layer: int) -> list[int]:
        """The ranks of this rank's instance."""
        return list(self._instances_of(layer)[self._own_level(layer).instance])

    def instance_size(self, layer: int) -> int:
        return len(self.instance_ranks(layer))

    def instance_sizes(self, layer: int) -> list[int]:
        """Of all the layer's instances, in order of their lowest ranks."""
        return [len(ranks) for ranks in self._instances_of(layer).values()]

    def instance_topo_type(self, layer: int) -> str:
        """One of "CLOS" and "1DMESH", or "CUSTOM" where a topo file describes it."""
        level = self._own_level(layer)
        return MESH if self._is_plain_mesh(level) else CUSTOM if level.net_type == DESCRIBED else SWITCHED

    def topo_instances(self, layer: int) -> list[int]:
        """The meshes and switch groups that this rank is in. A CLOS layer has none, and refuses."""
        level = self._own_level(layer)
        if self._is_plain_mesh(level):
            return [0]
        if level.net_type != DESCRIBED:
            raise InvalidArgumentError(f"layer {layer} is one switch, and has no topo instances; ask instance_ranks")
        return sorted({edge.topo_instance for edge, _ in self._wiring(self._rank, level)})

    def topo_type(self, layer: int, topo_instance: int) -> str:
        self._check_topo_instance(layer, topo_instance)
        wiring = self._wiring(self._rank, self._own_level(layer))
        return next((edge.topo_type for edge, _ in wiring if edge.topo_instance == topo_instance), MESH)

    def topo_instance_ranks(self, layer: int, topo_instance: int) -> list[int]:
        self._check_topo_instance(layer, topo_instance)
        return [
            rank
            for rank in self.instance_ranks(layer)
            if self._edges is None
            or any(edge.topo_instance == topo_instance for edge, _ in self._wiring(rank, self._level(rank, layer)))
        ]

    def endpoints(self, layer: int, topo_instance: int = 0) -> list[Endpoint]:
        """This rank's, one for each address and protocol."""
        level = self._own_level(layer)
        if level.net_type == DESCRIBED or topo_instance:
            self._check_topo_instance(layer, topo_instance)
        if self._is_plain_mesh(level):
            return [self._mesh_endpoint(self._rank, level)]
        if level.net_type == SWITCHED:
            return [endpoint for _, endpoint in self._switch_endpoints(self._rank, level)]
        wiring = [pair for pair in self._wiring(self._rank, level) if pair[0].topo_instance == topo_instance]
        return list(dict.fromkeys(endpoint for pair in wiring for endpoint in _endpoints(*pair)))

    def links(self, layer: int, src: int, dst: int) -> list[Link]:
        """One for each path and protocol between two ranks; perhaps none."""
        self._own_level(layer)
        near, far = (self._level(self._checked_rank(rank), layer) for rank in (src, dst))
        if src == dst or not near or not far or near.instance != far.instance:
            return []
        if self._is_plain_mesh(near):
            return [Link(self._mesh_endpoint(src, near), self._mesh_endpoint(dst, far), _LOCAL_PROTOCOL, 1)]
        same_server = self._entries[src].server == self._entries[dst].server
        cabled = [
            Link(start, end, start.protocol, 1)
            for edge, near_interface in self._wiring(src, near)
            for far_edge, far_interface in self._wiring(dst, far)
            if same_server and edge is far_edge
            for start, end in zip(_endpoints(edge, near_interface), _endpoints(edge, far_interface), strict=True)
        ]
        return cabled + [
            Link(start, end, start.protocol, 2)
            for near_plane, start in self._switch_endpoints(src, near)
            for far_plane, end in self._switch_endpoints(dst, far)
            if (near_plane, start.bandwidth, start.protocol) == (far_plane, end.bandwidth, end.protocol)
        ]

    def rank_addresses(self) -> list[tuple[str | None, int | None]]:
        """Each rank's host and port, where the table has them."""
        return [(host_of(entry), entry.port) for entry in self._entries]

    def _levels(self, rank: int) -> tuple[Level, ...]:
        entry = self._entries[rank]
        if entry.levels:
            return entry.levels
        addresses = entry.device_ips or (host_of(entry) or entry.server,)
        interfaces = tuple(Interface(address, plane=str(plane)) for plane, address in enumerate(addresses))
        above = [entry.super_pod or ""] * self._has_many_servers + [""] * self._has_many_pods
        switches = (Level(layer, instance, SWITCHED, interfaces) for layer, instance in enumerate(above, 1))
        return Level(0, entry.server, DESCRIBED, interfaces), *switches

    def _level(self, rank: int, layer: int) -> Level | None:
        return next((level for level in self._levels(rank) if level.layer == layer), None)

    def _own_level(self, layer: int) -> Level:
        if level := self._level(self._rank, layer):
            return level
        raise InvalidArgumentError(f"layer={layer!r:.100} is not in use; the net layers are {self.net_layers()}")

    def _instances_of(self, layer: int) -> dict[Any, list[int]]:
        self._own_level(layer)
        if layer not in self._instances:
            levels = (self._level(rank, layer) for rank in range(len(self._entries)))
            self._instances[layer] = group_by(level and level.instance for level in levels)
            self._instances[layer].pop(None, None)
        return self._instances[layer]

    def _is_plain_mesh(self, level: Level) -> bool:
        return self._edges is None and (level.layer == 0 or level.net_type == DESCRIBED)

    def _mesh_endpoint(self, rank: int, level: Level) -> Endpoint:
        interface = level.interfaces[0] if level.interfaces else Interface(self._entries[rank].server)
        return _endpoint(interface, _LOCAL_PROTOCOL, _DEFAULT_LOCATION)

    def _wiring(self, rank: int, level: Level | None) -> Iterator[tuple[Edge, Interface]]:
        """An edge belongs to the layer that has an address on its ports."""
        for edge in self._edges or ():
            for side in edge.sides:
                if level and side.slot == self._entries[rank].slot:
                    yield from ((edge, each) for each in level.interfaces if not set(each.ports).isdisjoint(side.ports))

    def _switch_endpoints(self, rank: int, level: Level) -> list[tuple[str, Endpoint]]:
        """Each with its plane."""
        wiring = list(self._wiring(rank, level))
        found = [(each.plane, end) for edge, each in wiring if len(edge.sides) == 1 for end in _endpoints(edge, each)]
        if level.net_type == SWITCHED:
            unwired = (each for each in level.interfaces if all(each is not wired for _, wired in wiring))
            found += [(each.plane, _endpoint(each, _NETWORK_PROTOCOL, _DEFAULT_LOCATION)) for each in unwired]
        return list(dict.fromkeys(found))

    def _check_topo_instance(self, layer: int, topo_instance: int) -> None:
        if topo_instance not in (known := self.topo_instances(layer)):
            raise InvalidArgumentError(f"topo_instance={topo_instance!r:.100} is not among this rank's, {known}")

    def _checked_rank(self, rank: Any) -> int:
        if not hasattr(rank, "__index__") or not 0 <= operator.index(rank) < len(self._entries):
            raise InvalidArgumentError(f"{rank!r:.100} is not a rank: they run from 0 to {len(self._entries) - 1}")
        return operator.index(rank)


def _endpoints(edge: Edge, interface: Interface) -> list[Endpoint]:
    return [_endpoint(interface, protocol, edge.location) for protocol in edge.protocols]


def _endpoint(interface: Interface, protocol: str, location: str) -> Endpoint:
    die, _, _ = interface.ports[0].partition("/")  # A port is named "DIE/PORT".
    die_id = int(die) if die.isdecimal() and len(die) < 10 else 0
    return Endpoint(interface.address, protocol, location, len(interface.ports), die_id)
