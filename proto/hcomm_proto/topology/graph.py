"""`Topology`: the graph of ranks, as one rank sees it. Links are too many to store, so are worked out on demand."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.topology.model import DESCRIBED, MESH, SWITCHED, Edge, Interface, Level, host_of
from hcomm_proto.topology.table import RankTable, edges_of, entries_of, group_by

CUSTOM = "CUSTOM"
# What the graph reports for links that no topo file describes.
_LOCAL_PROTOCOL, _NETWORK_PROTOCOL, _DEFAULT_LOCATION = "SHM", "TCP", "HOST"


@dataclass(frozen=True)
class Endpoint:
    """One end of a link.

    Attributes:
        address: The address that the rank table gives it.
        protocol: A protocol from the topo file. Without one, `"SHM"` within a server and `"TCP"` through a switch.
        location: `"HOST"` or `"DEVICE"`.
        bandwidth: The number of ports behind the address, as a relative measure.
        die_id: The die that its first port is on.
    """

    address: str
    protocol: str
    location: str
    bandwidth: int
    die_id: int


@dataclass(frozen=True)
class Link:
    """One path between two ranks, with one protocol.

    Attributes:
        src: The endpoint at the source rank.
        dst: The endpoint at the destination rank.
        protocol: The protocol of both endpoints.
        hops: 1 for a cable, and 2 through a switch.
    """

    src: Endpoint
    dst: Endpoint
    protocol: str
    hops: int


class Topology:
    """How the ranks of a rank table are connected, as one of them sees it.

    `Communicator.topology` gives the calling rank's. The network has *net layers*, and each is split into *instances*:
    in layer 0 these are the servers. A *topo instance* is one mesh or switch group within an instance. The graph
    describes the table, and not the links that hcomm is using; `Communicator.describe` has those.

    Args:
        table: The rank table.
        rank: The rank whose view this is.

    Raises:
        InvalidArgumentError: `table` is not a `RankTable`, or `rank` is not in it.
    """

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
        """Lists the net layers that this rank is in.

        Returns:
            The numbers of the layers.
        """
        return [level.layer for level in self._levels(self._rank)]

    def instance_ranks(self, layer: int) -> list[int]:
        """Lists the ranks in this rank's instance of a layer.

        Args:
            layer: One of `net_layers()`.

        Returns:
            The ranks in ascending order, this one included.

        Raises:
            InvalidArgumentError: This rank is not in `layer`.
        """
        return list(self._instances_of(layer)[self._own_level(layer).instance])

    def instance_size(self, layer: int) -> int:
        """Counts the ranks in this rank's instance of a layer.

        Args:
            layer: One of `net_layers()`.

        Returns:
            The number of ranks, this one included.

        Raises:
            InvalidArgumentError: This rank is not in `layer`.
        """
        return len(self.instance_ranks(layer))

    def instance_sizes(self, layer: int) -> list[int]:
        """Counts the ranks in every instance of a layer.

        Args:
            layer: One of `net_layers()`.

        Returns:
            The size of each instance, in order of their lowest ranks.

        Raises:
            InvalidArgumentError: This rank is not in `layer`.
        """
        return [len(ranks) for ranks in self._instances_of(layer).values()]

    def instance_topo_type(self, layer: int) -> str:
        """Tells how this rank's instance of a layer is wired.

        Args:
            layer: One of `net_layers()`.

        Returns:
            `"CLOS"` for a switched layer, `"CUSTOM"` where a topo file describes it, or `"1DMESH"` for a server without
                one.

        Raises:
            InvalidArgumentError: This rank is not in `layer`.
        """
        level = self._own_level(layer)
        return MESH if self._is_plain_mesh(level) else CUSTOM if level.net_type == DESCRIBED else SWITCHED

    def topo_instances(self, layer: int) -> list[int]:
        """Lists the meshes and switch groups that this rank is in, within a layer.

        Args:
            layer: One of `net_layers()`.

        Returns:
            Their ids, in ascending order.

        Raises:
            InvalidArgumentError: This rank is not in `layer`, or it is a CLOS layer, which has none.
        """
        level = self._own_level(layer)
        if self._is_plain_mesh(level):
            return [0]
        if level.net_type != DESCRIBED:
            raise InvalidArgumentError(f"layer {layer} is one switch, and has no topo instances; ask instance_ranks")
        return sorted({edge.topo_instance for edge, _ in self._wiring(self._rank, level)})

    def topo_type(self, layer: int, topo_instance: int) -> str:
        """Tells how a topo instance is wired.

        Args:
            layer: One of `net_layers()`.
            topo_instance: One of `topo_instances(layer)`.

        Returns:
            The type that the topo file gives it, or `"1DMESH"` without a topo file.

        Raises:
            InvalidArgumentError: This rank is not in `layer`, or not in `topo_instance`.
        """
        self._check_topo_instance(layer, topo_instance)
        wiring = self._wiring(self._rank, self._own_level(layer))
        return next((edge.topo_type for edge, _ in wiring if edge.topo_instance == topo_instance), MESH)

    def topo_instance_ranks(self, layer: int, topo_instance: int) -> list[int]:
        """Lists the ranks in a topo instance.

        Args:
            layer: One of `net_layers()`.
            topo_instance: One of `topo_instances(layer)`.

        Returns:
            The ranks in ascending order, this one included.

        Raises:
            InvalidArgumentError: This rank is not in `layer`, or not in `topo_instance`.
        """
        self._check_topo_instance(layer, topo_instance)
        return [
            rank
            for rank in self.instance_ranks(layer)
            if self._edges is None
            or any(edge.topo_instance == topo_instance for edge, _ in self._wiring(rank, self._level(rank, layer)))
        ]

    def endpoints(self, layer: int, topo_instance: int = 0) -> list[Endpoint]:
        """Lists this rank's endpoints in a layer.

        Args:
            layer: One of `net_layers()`.
            topo_instance: One of `topo_instances(layer)`. Leave it 0 for a CLOS layer.

        Returns:
            One for each address and protocol. Each has `address`, `protocol`, `location`, `bandwidth` (its number of
                ports) and `die_id`.

        Raises:
            InvalidArgumentError: This rank is not in `layer`, or not in `topo_instance`.
        """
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
        """Lists the links between two ranks in a layer.

        Args:
            layer: One of `net_layers()`.
            src: The rank that they start at.
            dst: The rank that they end at.

        Returns:
            One for each path and protocol, or an empty list. Each has the endpoints `src` and `dst`, a `protocol`, and
                `hops`, which is 1 by cable and 2 through a switch.

        Raises:
            InvalidArgumentError: This rank is not in `layer`, or `src` or `dst` is not a rank.
        """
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
        """Lists where the table says that each rank can be dialled.

        Returns:
            Each rank's `(host, port)`, in rank order, with `None` for what the table does not give.
        """
        return [(host_of(entry), entry.port) for entry in self._entries]

    def _levels(self, rank: int) -> tuple[Level, ...]:
        """The rank's place in each layer. Tables before version 2.0 list none, so it comes from servers and pods."""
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
        """Whether the layer counts as a full mesh, because no topo file says how it is wired."""
        return self._edges is None and (level.layer == 0 or level.net_type == DESCRIBED)

    def _mesh_endpoint(self, rank: int, level: Level) -> Endpoint:
        interface = level.interfaces[0] if level.interfaces else Interface(self._entries[rank].server)
        return _endpoint(interface, _LOCAL_PROTOCOL, _DEFAULT_LOCATION)

    def _wiring(self, rank: int, level: Level | None) -> Iterator[tuple[Edge, Interface]]:
        """The rank's edges in a layer, each with its interface. An edge is in the layer that uses its ports."""
        for edge in self._edges or ():
            for side in edge.sides:
                if level and side.slot == self._entries[rank].slot:
                    yield from ((edge, each) for each in level.interfaces if not set(each.ports).isdisjoint(side.ports))

    def _switch_endpoints(self, rank: int, level: Level) -> list[tuple[str, Endpoint]]:
        """The rank's endpoints that lead to a switch, each with the name of its network plane."""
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
