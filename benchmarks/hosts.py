"""Two hosts on this machine: network namespaces, joined by one cable and to nothing else. It needs root."""

import contextlib
import secrets
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

INTERFACE = "eth0"


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    @property
    def prefix(self) -> list[str]:
        """Put before a command, to run it here."""
        return ["ip", "netns", "exec", self.namespace]

    def run(self, command: str) -> None:
        subprocess.run([*self.prefix, *command.split()], check=True)

    def unplug(self) -> None:
        self.run(f"ip link set {INTERFACE} down")


@contextlib.contextmanager
def two_hosts() -> Iterator[tuple[Host, Host]]:
    first, second = (Host(f"hcomm-{secrets.token_hex(4)}", f"192.0.2.{number}") for number in (1, 2))
    with contextlib.ExitStack() as made:
        for host in (first, second):
            subprocess.run(["ip", "netns", "add", host.namespace], check=True)
            made.callback(subprocess.run, ["ip", "netns", "delete", host.namespace], check=True)
        first.run(f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {second.namespace}")
        for host in (first, second):
            host.run(f"ip address add {host.address}/24 dev {INTERFACE}")
            host.run(f"ip link set {INTERFACE} up")
            host.run("ip link set lo up")
        yield first, second
