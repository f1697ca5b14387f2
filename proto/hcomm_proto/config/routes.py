"""Which of this machine's addresses to use. Nothing here sends a packet, name look-ups aside."""

import asyncio
import contextlib
import os
import socket
from pathlib import Path

import psutil

from hcomm_proto.config.settings import Settings
from hcomm_proto.net.address import ip_of

LOOPBACK = "127.0.0.1"


def wildcard() -> str:
    """The address to bind in order to listen on every interface."""
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def loopback(settings: Settings) -> str:
    return "::1" if settings.prefers_ipv6 else LOOPBACK


async def resolve(host: str, settings: Settings) -> str:
    """The IP address of `host`, preferring one that has a route, and then the configured family. Raises OSError."""
    if host == "localhost":
        return loopback(settings)
    if ip_of(host):
        return host
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        if host == socket.gethostname():  # Other hosts may know a name that its owner does not.
            return LOOPBACK
        raise
    return min(
        (str(entry[4][0]) for entry in found), key=lambda ip: (not _has_route(ip), (":" in ip) != settings.prefers_ipv6)
    )


def _has_route(ip: str) -> bool:
    with contextlib.suppress(OSError):
        return bool(local_address_towards(ip))
    return False


def local_address_towards(ip: str) -> str:
    """This machine's address on its route to `ip`. Raises OSError if there is no route."""
    with socket.socket(family_of(ip), socket.SOCK_DGRAM) as probe:
        probe.connect((ip, 9))  # Only consults the routing table.
        return str(probe.getsockname()[0])


def is_local(ip: str) -> bool:
    """Whether `ip` is one of this machine's addresses."""
    with contextlib.suppress(OSError), socket.socket(family_of(ip), socket.SOCK_DGRAM) as probe:
        probe.bind((ip, 0))
        return True
    return False


def default_address(settings: Settings) -> str:
    """The address that other hosts most likely reach this one by.

    It is that of the default route's interface. Without a default route, as on a container's internal network, it is
    the first that is not loopback.
    """
    rows = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    default_metrics = {row[0]: int(row[6]) for row in rows if int(row[1], 16) == int(row[7], 16) == 0}
    default_metrics = default_metrics or _ipv6_default_metrics()
    states = psutil.net_if_stats()
    candidates = [
        (
            name not in default_metrics,
            default_metrics.get(name, 0),
            (entry.family == socket.AF_INET6) != settings.prefers_ipv6,
            entry.address,
        )
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in states and states[name].isup
        if (ip := ip_of(entry.address)) and not ip.is_loopback and not ip.is_link_local
    ]
    return min(candidates, key=lambda candidate: candidate[:3])[3] if candidates else LOOPBACK


def _ipv6_default_metrics() -> dict[str, int]:
    table = Path("/proc/net/ipv6_route")
    rows = [line.split() for line in table.read_text().splitlines()] if table.exists() else []
    return {row[9]: int(row[5], 16) for row in rows if int(row[1], 16) == 0}


def host_keys(socket_directory: str | None) -> list[str]:
    """The keys by which two ranks find that they can reach each other's Unix sockets: `MemberInfo.host_keys`.

    Each names this kernel, and either the network namespace (for abstract sockets) or `socket_directory`.
    """
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    places = [os.stat(path) for path in ("/proc/self/ns/net", socket_directory) if path]
    return [f"{boot_id}/{place.st_dev}/{place.st_ino}" for place in places]
