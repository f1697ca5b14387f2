"""Counts cores as the scheduler does, so that a waiting rank knows whether it can afford to spin.

Spinning is harmful in two cases: when another of the job's processes needs the same CPU, and when it uses up a cgroup's
CPU quota, after which the kernel stops every process in that cgroup. Each rank describes its own CPUs and quota at the
rendezvous, and then works out its share from the descriptions of all the ranks on its kernel.

A launcher divides its own cores among the ranks by the same counts.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, reduce
from operator import or_
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from hcomm_proto.v1.rendezvous_pb2 import Cores


@dataclass(frozen=True)
class CpuShare:
    """How much competition a rank has for CPU time, which decides whether it spins while it waits."""

    # The job's processes that may run on any of this rank's CPUs, divided by the number of those CPUs.
    processes_per_core: float
    # Whether the processes under this rank's CPU quota could spend more than it allows by spinning.
    is_over_quota: bool


class Quota(NamedTuple):
    """A cgroup's limit on CPU time."""

    # Seconds of CPU time in each second.
    cores: float
    # The inode of the cgroup's directory. Unlike its path, it is the same in every container on one kernel.
    cgroup_id: int


def describe_cores(*, has_local_client: bool) -> Cores:
    """This process's CPUs and quota. `has_local_client` says that it is a separate daemon on its client's machine."""
    # The main thread's CPUs, since a program that pins itself leaves the threads that it already has as they were.
    mask = sum(1 << cpu for cpu in os.sched_getaffinity(os.getpid()))
    cores = Cores(cpu_mask=mask.to_bytes((mask.bit_length() + 7) // 8, "little"), has_local_client=has_local_client)
    cores.has_slow_shared_cache = _is_intel()
    if quota := find_quota():
        cores.quota_cores, cores.quota_cgroup_id = quota
    return cores


@cache
def _is_intel() -> bool:
    """Whether the CPU is Intel's, on whose servers the level 3 cache is hardly faster than memory.

    The vendor has to stand in for that, since the kernel reports the sizes of caches but not their speeds.
    """
    with suppress(OSError), open("/proc/cpuinfo", "rb") as description:
        return b"GenuineIntel" in description.read(256)
    return False


def share_of(own: Cores, on_kernel: Sequence[Cores]) -> CpuShare:
    """The share of the rank that `own` describes. `on_kernel` describes every rank on its kernel, itself included."""
    own_mask = _mask_of(own)
    competitors = _count_processes([cores for cores in on_kernel if _mask_of(cores) & own_mask])
    under_quota = [cores for cores in on_kernel if cores.quota_cgroup_id == own.quota_cgroup_id]
    # However many they are, processes cannot keep more CPUs busy than they may run on.
    busy_cores = min(_count_processes(under_quota), reduce(or_, map(_mask_of, under_quota), 0).bit_count())
    return CpuShare(competitors / own_mask.bit_count() if own_mask else 1.0, 0 < own.quota_cores < busy_cores)


def find_quota(root: Path = Path("/")) -> Quota | None:
    """The tightest CPU quota of this process's cgroup and of the ancestors that it can see in the file system `root`.

    Of equal quotas it gives the outermost, which more ranks may share. A file that is unreadable or odd sets no quota.
    """
    try:
        quotas = [quota for directory, is_v2 in _cgroups(root) if (quota := _read_quota(directory, is_v2=is_v2))]
    except OSError:
        return None
    return min(quotas, key=lambda quota: quota.cores, default=None)


def threads_per_rank(size: int) -> int:
    """How many threads each of `size` ranks can keep busy, within this process's CPUs and quota. At least one."""
    cpu_count = len(os.sched_getaffinity(0))
    return max(1, int(min(cpu_count, quota.cores) if (quota := find_quota()) else cpu_count) // size)


def divide_cpus(cpus: Iterable[int], size: int, root: Path = Path("/")) -> list[set[int]]:
    """The CPUs of each of `size` ranks. They share a core only if cores are too few, and likewise a CPU.

    Neighbouring ranks get cores of one package, as the file system `root` describes them.
    """
    places = sorted((_core_of(cpu, root), cpu) for cpu in cpus)
    units = [{cpu for _, cpu in core} for _, core in itertools.groupby(places, key=lambda place: place[0])]
    if len(units) < size:
        units = [{cpu} for _, cpu in places]
    bounds = [rank * len(units) // size for rank in range(size + 1)]
    return [set().union(*units[start : max(stop, start + 1)]) for start, stop in itertools.pairwise(bounds)]


def _core_of(cpu: int, root: Path) -> tuple[int, int]:
    """The CPU's package, and the first CPU of its core. One that the kernel does not describe is a core by itself."""
    topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
    try:
        siblings = (topology / "thread_siblings_list").read_text()
        return int((topology / "physical_package_id").read_text()), int(re.split("[,-]", siblings)[0])
    except (OSError, ValueError):
        return 0, cpu


def _mask_of(cores: Cores) -> int:
    return int.from_bytes(cores.cpu_mask, "little")


def _count_processes(ranks: Sequence[Cores]) -> int:
    return sum(1 + cores.has_local_client for cores in ranks)


def _cgroups(root: Path) -> Iterator[tuple[Path, bool]]:
    """The directories from the outermost cgroup down to this process's own, and whether each is of cgroup v2."""
    # A line is "id:controllers:path". That of cgroup v2 lists no controllers.
    own_paths = {
        controller: PurePosixPath(fields[2])
        for line in _read_lines(root / "proc/self/cgroup")
        if len(fields := line.split(":", 2)) == 3
        for controller in fields[1].split(",")
    }
    for line in _read_lines(root / "proc/self/mountinfo"):
        # A line is "id parent device subtree mount-point ... - type source options".
        mount = re.fullmatch(r"\S+ \S+ \S+ (\S+) /(\S*) .* - (cgroup2?) \S* (\S+)", line)
        if not mount:
            continue
        subtree, mount_point, is_v2 = _unescape(mount[1]), _unescape(mount[2]), mount[3] == "cgroup2"
        own = own_paths.get("" if is_v2 else "cpu")
        # A container may be given only a subtree of the hierarchy.
        if own and own.is_relative_to(subtree) and (is_v2 or "cpu" in mount[4].split(",")):
            inner = own.relative_to(subtree)
            if ".." not in inner.parts:  # The kernel's way to say that the cgroup is outside this namespace.
                yield from ((root / mount_point / path, is_v2) for path in (*reversed(inner.parents), inner))


def _read_quota(directory: Path, *, is_v2: bool) -> Quota | None:
    names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    try:
        # For no quota, cgroup v2 writes "max" and cgroup v1 writes -1.
        quota_us, period_us = (int(word) for name in names for word in (directory / name).read_text().split())
        return Quota(quota_us / period_us, directory.stat().st_ino) if quota_us > 0 and period_us > 0 else None
    except (OSError, ValueError, OverflowError):
        return None


def _read_lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).split("\n")


def _unescape(path: str) -> str:
    """mountinfo writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)
