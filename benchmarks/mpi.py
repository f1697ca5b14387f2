"""Where each MPI is installed, and how to start it so that it is at its fastest."""

import os
import platform
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from benchmarks.contenders import Contender
from benchmarks.hosts import INTERFACE, Host

# Stands in for ssh, which is given a host's address and a command. Open MPI tells hosts apart by their names.
_AGENT = """#!/bin/sh
case $1 in
{cases}
esac
shift
exec ip netns exec $name unshare --uts sh -c "hostname $name; $*"
"""


def prefix(contender: Contender) -> Path:
    """Open MPI is in this Python's environment. `make bench` puts the others in environments beside it."""
    return Path(sys.prefix if contender.implementation == "openmpi" else f"{sys.prefix}-{contender.implementation}")


def is_installed(contender: Contender) -> bool:
    return (prefix(contender) / "bin" / "mpiexec").exists()


def can_run(contender: Contender, size: int) -> bool:
    """Intel MPI and MPICH spin without yielding, so they need a core for each rank. Intel's also needs x86-64."""
    if contender.implementation == "intel" and platform.machine() != "x86_64":
        return False
    return contender.implementation not in ("intel", "mpich") or not _is_oversubscribed(size)


def launch_command(contender: Contender, size: int) -> list[str]:
    """Each MPI pins its ranks if there is a core for each, and uses no interface but loopback."""
    programs = prefix(contender) / "bin"
    command = [str(programs / "mpiexec"), "-n", str(size)]
    if contender.implementation == "openmpi":
        command += ["--allow-run-as-root", "--oversubscribe", "--mca", "btl_tcp_if_include", "lo"]
        command += ["--mca", "pml", "ob1", "--mca", "btl", "self,sm" if contender.link == "shm" else "self,tcp"]
        if _is_oversubscribed(size):
            # Otherwise a waiting rank spins away the time slice of the rank that it waits for.
            command += ["--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
        else:
            command += ["--bind-to", "core"]
    else:
        command[1:1] = ["-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", "127.0.0.1"]
        if contender.implementation == "mpich":
            command += ["-bind-to", "core"]
    return [*command, str(programs / "python"), "-m", "mpi4py"]


def launch_command_across(contender: Contender, placed: Sequence[Host], directory: Path) -> list[str]:
    """For Open MPI, with a rank on each of `placed`. Hosts share the cores, so it must not pin their ranks."""
    programs, agent, slots = prefix(contender) / "bin", directory / "agent", Counter(placed)
    agent.write_text(_AGENT.format(cases="\n".join(f"{host.address}) name={host.namespace};;" for host in slots)))
    agent.chmod(0o700)
    command = [*placed[0].prefix, str(programs / "mpiexec"), "-n", str(len(placed)), "--allow-run-as-root"]
    command += ["--host", ",".join(f"{host.address}:{count}" for host, count in slots.items()), "--bind-to", "none"]
    command += ["--prtemca", "plm_ssh_agent", str(agent), "--prtemca", "plm_ssh_no_tree_spawn", "1"]
    command += ["--leave-session-attached", "--mca", "btl_tcp_if_include", INTERFACE]
    command += ["--mca", "pml", "ob1", "--mca", "btl", "self,sm,tcp"]
    command += ["--mca", "mpi_yield_when_idle", str(int(_is_oversubscribed(len(placed))))]
    return [*command, str(programs / "python"), "-m", "mpi4py"]


def variables(contender: Contender) -> dict[str, str]:
    home = prefix(contender)
    # By default mpi4py asks for MPI_THREAD_MULTIPLE, which makes an MPI take locks that these ranks do not need.
    common = {"MPI4PY_RC_THREAD_LEVEL": "single", "PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    if contender.implementation == "openmpi":
        return common
    common["MPI4PY_LIBMPI"] = str(home / "lib" / "libmpi.so.12")
    if contender.implementation == "intel":
        return common | {"I_MPI_ROOT": str(home), "I_MPI_FABRICS": "shm"}
    return common | {"FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo", "UCX_NET_DEVICES": "lo"}


def _is_oversubscribed(size: int) -> bool:
    return size > len(os.sched_getaffinity(0))
