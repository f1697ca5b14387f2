"""Hosts that are far apart: delay_line.c holds each packet between them for a fixed time. It needs root.

It needs no netem, which some kernels lack. It limits no rate and loses nothing, and the hosts keep the kernel's default
TCP settings. Packets are as large as IP allows, because the line's cost is per packet and ranks share its cores.
"""

import contextlib
import fcntl
import json
import os
import selectors
import socket
import struct
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import floors, timing
from benchmarks.contenders import MIB
from benchmarks.hosts import INTERFACE, Host, lone_host

SOURCE = Path(__file__).with_suffix(".c")
MTU_BYTES = 60_000
# From linux/if_tun.h.
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_IFF_TUN, _IFF_NO_PI, _IFF_VNET_HDR, _TUN_F_CSUM = 0x1, 0x1000, 0x4000, 0x1
# Ranks that spin must not make its packets late.
_PRIORITY = -15
_PROBE_TIMEOUT_S = 30
# TCP takes about this many round trips to reach its full rate. The rate is then measured over as many again.
_PROBE_ROUND_TRIPS = 12


@dataclass(frozen=True)
class Rate:
    bytes_per_s: float
    bytes_per_cpu_s: float  # Of the line's CPU time, which includes the receiver's TCP.


@dataclass(frozen=True)
class DelayLine:
    hosts: list[Host]
    round_trip_s: float
    pid: int

    def cpu_s(self) -> float:
        return timing.cpu_s_of(self.pid)

    def dropped_packets(self) -> int:
        """Those that a device dropped because the line did not take them in time."""
        shown = (host.output(f"ip -json -statistics link show {INTERFACE}") for host in self.hosts)
        return sum(json.loads(text)[0]["stats64"]["tx"]["dropped"] for text in shown)

    def measure_round_trip_s(self) -> float:
        with self._connections(1) as [(near, far)]:
            start_s = time.monotonic()
            for source, target in ((near, far), (far, near)):
                source.send(b"x")
                target.recv(1)
            return time.monotonic() - start_s

    def measure_rate(self, connection_count: int) -> Rate:
        """What plain TCP connections carry one way."""
        block, span_s = bytearray(MIB), _PROBE_ROUND_TRIPS * self.round_trip_s
        with self._connections(connection_count) as pairs, selectors.DefaultSelector() as selector:
            for pair in pairs:
                for end, event in zip(pair, (selectors.EVENT_WRITE, selectors.EVENT_READ), strict=True):
                    end.setblocking(False)
                    selector.register(end, event, end)
            for _ in ("to warm up", "to measure"):
                start_s, cpu_s, received_bytes = time.monotonic(), self.cpu_s(), 0
                while time.monotonic() < start_s + span_s:
                    for key, event in selector.select(span_s):
                        if event == selectors.EVENT_WRITE:
                            key.data.send(block)
                        else:
                            received_bytes += key.data.recv_into(block)
            return Rate(received_bytes / (time.monotonic() - start_s), received_bytes / (self.cpu_s() - cpu_s))

    @contextlib.contextmanager
    def _connections(self, count: int) -> Iterator[list[tuple[socket.socket, socket.socket]]]:
        """Between the first two hosts. Each pair has an end on each, but not always of the same connection."""
        first, second = self.hosts[:2]
        with contextlib.ExitStack() as opened:
            listener = opened.enter_context(second.call(socket.create_server, (second.address, 0)))
            listener.settimeout(_PROBE_TIMEOUT_S)
            near = [opened.enter_context(first.call(socket.socket)) for _ in range(count)]
            for end in near:
                end.setblocking(False)
                end.connect_ex(listener.getsockname())
            far = [opened.enter_context(listener.accept()[0]) for _ in near]
            for end in near + far:
                end.settimeout(_PROBE_TIMEOUT_S)
                # Otherwise what is unsent at the end would go on crossing the line.
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            yield list(zip(near, far, strict=True))


@contextlib.contextmanager
def distant_hosts(count: int, round_trip_s: float) -> Iterator[DelayLine]:
    """2 to 4 hosts, with that round trip between any two."""
    with contextlib.ExitStack() as made:
        program = made.enter_context(floors.built(SOURCE))
        hosts = [made.enter_context(lone_host(f"192.0.2.{number + 1}")) for number in range(count)]
        devices = [made.enter_context(_device(host)) for host in hosts]
        command = [str(program), str(round(round_trip_s / 2 * 1e9)), *map(str, devices)]
        process = made.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=devices))
        with contextlib.suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, process.pid, _PRIORITY)
        yield DelayLine(hosts, round_trip_s, process.pid)


@contextlib.contextmanager
def _device(host: Host) -> Iterator[int]:
    """The descriptor of a TUN device that is the host's interface."""
    descriptor = host.call(os.open, "/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    try:
        request = struct.pack("16sH22x", INTERFACE.encode(), _IFF_TUN | _IFF_NO_PI | _IFF_VNET_HDR)
        fcntl.ioctl(descriptor, _TUNSETIFF, request)
        fcntl.ioctl(descriptor, _TUNSETOFFLOAD, _TUN_F_CSUM)
        host.run(f"ip address add {host.address}/24 dev {INTERFACE}")
        host.run(f"ip link set {INTERFACE} mtu {MTU_BYTES} txqueuelen 10000 up")
        yield descriptor
    finally:
        os.close(descriptor)
