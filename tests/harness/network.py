"""Hosts for the `network` fixture: namespaces with their own names, hosts files and firewalls, and no way out."""

import contextlib
import os
import signal
import subprocess

from benchmarks import hosts

_ENTER = 'hostname "$1" && mount --bind "$2" /etc/hosts && mount --bind "$3" /etc/nsswitch.conf && shift 3 && exec "$@"'


class Node:
    """Run a process here by giving it `prefix`. It knows no names but those it is taught."""

    def __init__(self, host, name, directory):
        self.host, self.name, self.address, self.run = host, name, host.address, host.run
        self._hosts_file, switch_file = directory / f"{name}.hosts", directory / f"{name}.nsswitch"
        self._hosts_file.write_text("127.0.0.1 localhost\n::1 localhost\n")
        switch_file.write_text("passwd: files\ngroup: files\nhosts: files\n")
        files = str(self._hosts_file), str(switch_file)
        self.prefix = [*host.prefix, "unshare", "--mount", "--uts", "sh", "-c", _ENTER, "sh", name, *files]

    def teach(self, name, address):
        with self._hosts_file.open("a") as file:
            file.write(f"{address} {name}\n")

    def nft(self, rules):
        subprocess.run([*self.host.prefix, "nft", "-f", "-"], input=rules, text=True, check=True)

    def drop(self, hook, match):
        self.nft(f"table inet wall {{ chain {hook} {{ type filter hook {hook} priority 0; {match} drop; }}; }}\n")

    def drop_all(self):
        """Until `open_firewall`, what other hosts send it vanishes, and so does what it sends them."""
        self.drop("input", "iif != lo")
        self.drop("output", "oif != lo")

    def open_firewall(self):
        self.nft("delete table inet wall\n")

    def firewall(self, *open_ports):
        """Silently drops connections from outside to any other port."""
        others = "".join(f"tcp dport != {port} " for port in open_ports)
        self.drop("input", f"iif != lo {others}tcp flags == syn")

    def forward(self):
        subprocess.run([*self.host.prefix, "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward"], check=True)

    def listening(self):
        """The addresses of its TCP servers, as text."""
        return subprocess.check_output([*self.host.prefix, "ss", "-Hltn"], text=True)

    def kill_processes(self):
        """Such as those that a launcher started in sessions of their own."""
        for pid in subprocess.check_output(["ip", "netns", "pids", self.host.namespace]).split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)


class Network:
    def __init__(self, directory):
        self._directory = directory
        self._made = contextlib.ExitStack()

    def node(self, name, address="127.0.0.1"):
        node = Node(self._made.enter_context(hosts.lone_host(address)), name, self._directory)
        self._made.callback(node.kill_processes)
        return node

    def cable(self, interface, first, first_address, second, second_address):
        hosts.cable(interface, first.host, first_address, second.host, second_address)

    def pair(self, names=("node1", "node2"), addresses=("192.0.2.1", "192.0.2.2")):
        first, second = map(self.node, names, addresses)
        self.cable(hosts.INTERFACE, first, first.address, second, second.address)
        return first, second

    def debian_pair(self, names=("node1", "node2")):
        """Each knows the other by its address, and itself as 127.0.1.1."""
        nodes = self.pair(names)
        for node in nodes:
            for other in nodes:
                node.teach(other.name, "127.0.1.1" if other is node else other.address)
        return nodes

    def close(self):
        self._made.close()
