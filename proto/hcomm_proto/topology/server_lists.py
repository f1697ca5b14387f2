"""Rank tables that list servers: versions 1.0 and 1.2, and the older `group_list` forms."""

from typing import Any

from hcomm_proto.topology.document import Node
from hcomm_proto.topology.model import TABLE_RANKS_MAX, Entry, is_ip
from hcomm_proto.topology.ranks import Ranks

_ID_MAX = 2**32 - 1


def read(root: Node) -> tuple[Entry, ...]:
    ranks, pods = Ranks(root), _read_pods(root)
    servers: dict[str, Node] = {}
    for server in root.children("server_list", 1, TABLE_RANKS_MAX):
        name = server.text("server_id")
        if servers.setdefault(name, server) is not server:
            server.refuse("server_id", f"so is {servers[name].path('server_id')}; give each server its own")
        if pods and name not in pods:
            server.refuse("server_id", "that server is in no pod; add it to super_pod_list")
        host = server.host("host_ip") if server.has("host_ip") else None
        for device in server.children("device", 1, TABLE_RANKS_MAX):
            ranks.add(device, _read_device(device, name, host, pods[name][0] if pods else None))
    for name, (_, mention) in pods.items():
        if name not in servers:
            mention.refuse("server_id", "server_list has no such server")
    root.check_count("server_count", len(servers), "server_list")
    return ranks.in_order()


def read_groups(root: Node) -> tuple[Entry, ...]:
    ranks, groups = Ranks(root), list(root.children("group_list", 1, TABLE_RANKS_MAX))
    root.check_count("group_count", len(groups), "group_list")
    unnumbered: dict[str, list[tuple[Node, Entry]]] = {}
    for group in groups:
        instances = list(group.children("instance_list", 1, TABLE_RANKS_MAX))
        device_count = 0
        for instance in instances:
            server, devices = instance.text("server_id"), list(instance.children("devices", 1, TABLE_RANKS_MAX))
            device_count += len(devices)
            if not root.has("deploy_mode") and not instance.has("rank_id"):
                unnumbered.setdefault(server, []).extend((each, _read_device(each, server)) for each in devices)
            elif len(devices) == 1:
                ranks.add(instance, _read_device(devices[0], server))
            else:
                instance.refuse("devices", "an instance with a rank_id has exactly one device")
            if unnumbered and len(ranks):
                instance.refuse("rank_id", "either every instance has one, or none does")
        group.check_count("instance_count", len(instances), "instance_list")
        group.check_count("server_num", len({each.text("server_id") for each in instances}), "instance_list")
        for key in ("device_count", "device_num"):
            group.check_count(key, device_count, "instance_list")
    for devices_of_server in unnumbered.values():
        for node, entry in sorted(devices_of_server, key=lambda pair: pair[1].device_id):
            ranks.add(node, entry, len(ranks))
    return ranks.in_order()


def write(entries: tuple[Entry, ...]) -> dict[str, Any]:
    servers: dict[str, dict[str, Any]] = {}
    pods: dict[str, dict[str, None]] = {}
    for rank, entry in enumerate(entries):
        server = servers.setdefault(entry.server, {**_quoted(server_id=entry.server, host_ip=entry.host), "device": []})
        device = _quoted(
            rank_id=rank,
            device_id=entry.device_id,
            device_ip=",".join(entry.device_ips) or None,
            host_port=entry.port,
            super_device_id=entry.super_device_id,
        )
        server["device"].append(device)
        if entry.super_pod:
            pods.setdefault(entry.super_pod, {})[entry.server] = None
    table: dict[str, Any] = _quoted(version="1.2" if pods else "1.0", status="completed", server_count=len(servers))
    table["server_list"] = list(servers.values())
    if pods:
        table["super_pod_list"] = [
            {"super_pod_id": pod, "server_list": [{"server_id": name} for name in names]} for pod, names in pods.items()
        ]
    return table


def _quoted(**fields: object) -> dict[str, Any]:
    return {key: str(value) for key, value in fields.items() if value is not None}


def _read_device(device: Node, server: str, host: str | None = None, pod: str | None = None) -> Entry:
    device_ips = device.text("device_ip").lower().split(",") if device.has("device_ip") else []
    if not all(is_ip(address.strip()) for address in device_ips):
        device.refuse("device_ip", "must be an IP address, or several with commas between")
    return Entry(
        server=server,
        device_id=device.integer("device_id", 0, _ID_MAX),
        host=host,
        port=device.port("host_port"),
        super_pod=pod,
        super_device_id=device.integer("super_device_id", 0, _ID_MAX) if device.has("super_device_id") else None,
        device_ips=tuple(address.strip() for address in device_ips),
    )


def _read_pods(root: Node) -> dict[str, tuple[str, Node]]:
    """For each server, its super pod's id and the node that says so."""
    pods: dict[str, Node] = {}
    by_server: dict[str, tuple[str, Node]] = {}
    for pod in root.children("super_pod_list", 0, TABLE_RANKS_MAX) if root.has("super_pod_list") else ():
        name = pod.text("super_pod_id")
        if pods.setdefault(name, pod) is not pod:
            pod.refuse("super_pod_id", f"so is {pods[name].path('super_pod_id')}; give each pod its own")
        for server in pod.children("server_list", 1, TABLE_RANKS_MAX):
            _, first = by_server.setdefault(server.text("server_id"), (name, server))
            if first is not server:
                server.refuse("server_id", f"so is {first.path('server_id')}; a server is in one pod, once")
    return by_server
