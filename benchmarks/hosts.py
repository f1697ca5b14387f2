"""Hosts on this machine: network namespaces, joined to one another and to nothing else. It needs root."""

import contextlib
import ctypes
import os
import secrets
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

INTERFACE = "eth0"
_CLONE_NEWNET = 0x40000000

Result = TypeVar("Result")


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    @property
    def prefix(self) -> list[str]:
        """Put before a command, to run it here."""
        return ["ip", "netns", "exec", self.namespace]

    def run(self, command: str) -> None:
        program, *words = command.split()
        start = ["ip", "-netns", self.namespace] if program == "ip" else [*self.prefix, program]  # It saves an exec.
        subprocess.run([*start, *words], check=True)

    def output(self, command: str) -> str:
        return subprocess.check_output([*self.prefix, *command.split()], text=True)

    def call(self, function: Callable[..., Result], *args: Any) -> Result:
        """Calls it on a thread that is here. A socket that it opens stays here, whichever thread uses it."""
        with ThreadPoolExecutor(1, initializer=self.enter) as thread:
            return thread.submit(function, *args).result()

    def enter(self) -> None:
        """Moves the calling thread here, and so all threads that it starts later."""
        with open(f"/run/netns/{self.namespace}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), namespace.name)

    def job_variables(self, size: int, port: int = 7700) -> dict[str, str]:
        """For hcomm and Gloo, in a job whose rank 0 is here."""
        return {
            "HCOMM_SIZE": str(size),
            "HCOMM_ROOT": f"{self.address}:{port}",
            "HCOMM_TOKEN": secrets.token_hex(16),
            "GLOO_SOCKET_IFNAME": INTERFACE,
        }

    def unplug(self) -> None:
        self.run(f"ip link set {INTERFACE} down")

    def plug_in(self) -> None:
        self.run(f"ip link set {INTERFACE} up")


@contextlib.contextmanager
def lone_host(address: str) -> Iterator[Host]:
    """It has only loopback, until a cable gives it its address."""
    host = Host(f"hcomm-{secrets.token_hex(4)}", address)
    subprocess.run(["ip", "netns", "add", host.namespace], check=True)
    try:
        host.run("ip link set lo up")
        yield host
    finally:
        subprocess.run(["ip", "netns", "delete", host.namespace], check=True)


def cable(interface: str, first: Host, first_address: str, second: Host, second_address: str) -> None:
    first.run(f"ip link add {interface} type veth peer name {interface} netns {second.namespace}")
    for host, address in ((first, first_address), (second, second_address)):
        host.run(f"ip address add {address}/{'64 nodad' if ':' in address else '24'} dev {interface}")
        host.run(f"ip link set {interface} up")


@contextlib.contextmanager
def two_hosts() -> Iterator[tuple[Host, Host]]:
    with lone_host("192.0.2.1") as first, lone_host("192.0.2.2") as second:
        cable(INTERFACE, first, first.address, second, second.address)
        yield first, second


@dataclass(frozen=True)
class Switch:
    """Each of `hosts` is on one of its ports."""

    box: Host
    hosts: list[Host]

    def cut_off(self, host: Host) -> None:
        """Its packets vanish, and its own interface stays up."""
        self.box.run(f"ip link set port{self.hosts.index(host)} nomaster")

    def connect(self, host: Host) -> None:
        self.box.run(f"ip link set port{self.hosts.index(host)} master switch up")


@contextlib.contextmanager
def switched_hosts(count: int) -> Iterator[Switch]:
    with contextlib.ExitStack() as made:
        box, *hosts = (made.enter_context(lone_host(f"192.0.2.{number}")) for number in range(count + 1))
        box.run("ip link add switch up type bridge")
        switch = Switch(box, hosts)
        for number, host in enumerate(hosts):
            box.run(f"ip link add port{number} type veth peer name {INTERFACE} netns {host.namespace}")
            host.run(f"ip address add {host.address}/24 dev {INTERFACE}")
            host.run(f"ip link set {INTERFACE} up")
            switch.connect(host)
        yield switch
