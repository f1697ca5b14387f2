"""Counting the CPUs and the CPU quota that ranks share."""

import os

import numpy as np
import pytest

import hcomm
from harness import Setup
from harness.cluster import Job
from hcomm._communicator import state_of
from hcomm._ops.jobs import make_call
from hcomm_proto.collective.staging import Geometry
from hcomm_proto.config.settings import Settings
from hcomm_proto.ipc.cores import CpuShare, Quota, describe_cores, divide_cpus, find_quota, share_of
from hcomm_proto.ops import Op
from hcomm_proto.v1.rendezvous_pb2 import Cores, MemberInfo, Membership
from hcomm_service.algorithms.choice import Layout
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.engine.compiler import Compiler

V2_MOUNT = "30 24 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1_MOUNTS = """\
24 1 8:1 / / rw,relatime - ext4 /dev/sda1 rw
31 24 0:27 {0} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset
32 24 0:28 {0} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
33 24 0:29 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"""


def make_tree(root, own, mounts, files):
    """`files` are under /sys/fs/cgroup."""
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": own, "proc/self/mountinfo": mounts}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n", errors="surrogateescape")
    return root


def v1_files(directory, quota_us, period_us=100_000):
    return {f"{directory}/cpu.cfs_quota_us": str(quota_us), f"{directory}/cpu.cfs_period_us": str(period_us)}


def quota_at(root, directory, cores):
    return Quota(cores, (root / "sys/fs/cgroup" / directory).stat().st_ino)


@pytest.mark.parametrize(
    ("outer", "inner", "cgroup", "cores"),
    [
        ("150000 100000", "max 100000", "job", 1.5),
        ("150000 100000", "100000 50000", "job", 1.5),
        ("150000 100000", "100000 200000", "job/rank", 0.5),
        ("150000 100000", "15000 10000", "job", 1.5),
        ("nonsense", "200000 100000", "job/rank", 2),
    ],
)
def test_the_tightest_quota_of_cgroup_v2_counts(tmp_path, outer, inner, cgroup, cores):
    files = {"job/cpu.max": outer, "job/rank/cpu.max": inner, "job/other/cpu.max": "1000 100000"}
    make_tree(tmp_path, "0::/job/rank", V2_MOUNT.format("/"), files)
    assert find_quota(tmp_path) == quota_at(tmp_path, cgroup, cores)


def test_the_tightest_quota_of_cgroup_v1_counts(tmp_path):
    files = v1_files("cpu,cpuacct", -1) | v1_files("cpu,cpuacct/job", 125_000, 50_000)
    files |= v1_files("cpu,cpuacct/job/rank", -1) | v1_files("cpuset/job", 1000)
    make_tree(tmp_path, "3:cpuset:/other\n2:cpu,cpuacct:/job/rank\n0::/", V1_MOUNTS.format("/"), files)
    assert find_quota(tmp_path) == quota_at(tmp_path, "cpu,cpuacct/job", 2.5)


@pytest.mark.parametrize(
    ("own", "mounts", "files", "cgroup"),
    [
        ("0::/", V2_MOUNT.format("/"), {"cpu.max": "50000 100000"}, ""),
        ("2:cpu,cpuacct:/docker/1f", V1_MOUNTS.format("/docker/1f"), v1_files("cpu,cpuacct", 50_000), "cpu,cpuacct"),
        ("0::/my pod/a:b", V2_MOUNT.format(r"/my\040pod"), {"a:b/cpu.max": "50000 100000"}, "a:b"),
    ],
    ids=["namespace", "subtree", "odd names"],
)
def test_a_container_finds_its_quota(tmp_path, own, mounts, files, cgroup):
    assert find_quota(make_tree(tmp_path, own, mounts, files)) == quota_at(tmp_path, cgroup, 0.5)


@pytest.mark.parametrize(
    "text", ["max 100000", "", "5", "1 2 3", "0 100", "100 0", "nan 1", "\udcff", "9" * 400 + " 1"]
)
def test_an_odd_quota_file_means_no_quota(tmp_path, text):
    assert find_quota(make_tree(tmp_path, "0::/", V2_MOUNT.format("/"), {"cpu.max": text})) is None


@pytest.mark.parametrize(
    ("own", "mounts"),
    [
        ("0::/../elsewhere", V2_MOUNT.format("/")),
        ("0::/elsewhere", V2_MOUNT.format("/job")),
        ("\udcff nonsense", V2_MOUNT.format("/")),
        ("0::/", "\udcff - cgroup2"),
    ],
)
def test_a_cgroup_that_cannot_be_found_means_no_quota(tmp_path, own, mounts):
    assert find_quota(tmp_path) is None
    assert find_quota(make_tree(tmp_path, own, mounts, {"cpu.max": "50000 100000"})) is None


def on(*cpus, quota=0, cgroup=0, daemon=False):
    mask = sum(1 << cpu for cpu in cpus).to_bytes(max(cpus) // 8 + 1, "little")
    return Cores(cpu_mask=mask, quota_cores=quota, quota_cgroup_id=cgroup, has_local_client=daemon)


@pytest.mark.parametrize(
    ("ranks", "share"),
    [
        ([on(0), on(1)], CpuShare(1, False)),
        ([on(200), on(200), on(8)], CpuShare(2, False)),
        ([on(0, 1)] * 4, CpuShare(2, False)),
        ([on(0, 1, 2, 3), on(3, 4), on(4)], CpuShare(0.5, False)),
        ([on(0, 1), on(0, 1, daemon=True)], CpuShare(1.5, False)),
        ([on(0, quota=2, cgroup=7), on(1, quota=2, cgroup=7)], CpuShare(1, False)),
        ([on(0, quota=1.5, cgroup=7), on(1, quota=1.5, cgroup=7)], CpuShare(1, True)),
        ([on(0, quota=1.5, cgroup=7), on(1, quota=1.5, cgroup=8)], CpuShare(1, False)),
        ([on(0, 1, quota=2, cgroup=7)] * 4, CpuShare(2, False)),
        ([on(0, 1, quota=1, cgroup=7, daemon=True)], CpuShare(1, True)),
        ([on(0, quota=0.5, cgroup=7)], CpuShare(1, True)),
        ([Cores()], CpuShare(1, False)),
    ],
)
def test_the_first_ranks_share(ranks, share):
    assert share_of(ranks[0], ranks) == share


def test_only_ranks_on_one_kernel_compete():
    keys = ["first/4/1", "first/4/2", "second/4/1"]
    membership = Membership(members=[MemberInfo(host_keys=[key], cores=on(0, 1, quota=1, cgroup=7)) for key in keys])
    shares = [Peers(rank, membership, [""] * 3, b"", Settings()).cpu_share for rank in range(3)]
    assert shares == [CpuShare(1, True), CpuShare(1, True), CpuShare(0.5, False)]


def test_a_description_takes_a_bit_for_each_cpu_and_little_else():
    assert describe_cores(has_local_client=True).ByteSize() <= max(os.sched_getaffinity(0)) // 8 + 28


def processes_per_core(comm):
    return state_of(comm).session._member.peers.cpu_share.processes_per_core


def join_pinned(cpus, *joining):
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        with hcomm.comm_init_root_info(*joining) as comm, comm.split(comm.rank) as alone:
            return None if joining[-1].daemon else (processes_per_core(comm), processes_per_core(alone))
    finally:
        os.sched_setaffinity(0, before)


def shares_when_pinned(cluster, cpus_by_rank, configs):
    workers = [cluster.worker() for _ in configs]
    workers[0].start(hcomm.get_root_info, configs[0])
    job = Job(workers)
    (root_info,) = job.results([0])
    for rank, worker in enumerate(workers):
        worker.start(join_pinned, cpus_by_rank[rank], len(workers), root_info, rank, configs[rank])
    return job.results()


@pytest.mark.parametrize(
    ("pins", "expected"),
    [([[0], [1]], [1, 1]), ([[1], [1]], [2, 2]), ([[0, 1]] * 4, [2] * 4), ([[0], [0], [1]], [2, 2, 1])],
)
def test_pinned_ranks_and_their_sub_communicators_count_the_whole_job(cluster, pins, expected):
    if len(cpus := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("this test needs two CPUs")
    cpus_by_rank = [[cpus[index] for index in pin] for pin in pins]
    shares = shares_when_pinned(cluster, cpus_by_rank, cluster.configs(Setup(len(pins))))
    assert shares == [(each, each) for each in expected]


def test_a_rank_with_a_separate_daemon_counts_twice(cluster):
    one_cpu = [min(os.sched_getaffinity(0))]
    shares = shares_when_pinned(cluster, [one_cpu] * 3, cluster.configs(Setup(3, hosting="mixed")))
    assert shares == [None, (5, 5), None]


@pytest.mark.parametrize(
    ("op", "algorithm", "rounds"),
    [("all_reduce", None, (16, 64)), ("all_reduce", "ring", (16, 16)), ("reduce_scatter", None, (32, 128))],
)
def test_small_frames_cut_only_calls_whose_sums_do_not_depend_on_it(op, algorithm, rounds):
    call, geometry = make_call(Op(op), np.dtype(np.float32), 4 << 20, None, "sum"), Geometry.for_buffer(0, 2, 128 << 20)
    layouts = [Layout(2, True, algorithm, False, small_frames=is_small) for is_small in (False, True)]
    assert tuple(Compiler(layout, geometry).explain(call).rounds for layout in layouts) == rounds


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (1, [set(range(8))]),
        (2, [{0, 4, 2, 6}, {1, 5, 3, 7}]),
        (3, [{0, 4}, {2, 6}, {1, 5, 3, 7}]),
        (8, [{cpu} for cpu in (0, 4, 2, 6, 1, 5, 3, 7)]),
        (16, [{cpu} for cpu in (0, 4, 2, 6, 1, 5, 3, 7) for _ in range(2)]),
    ],
)
def test_cpus_are_divided_by_package_and_then_by_core(tmp_path, size, expected):
    for cpu in range(8):
        (topology := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (topology / "physical_package_id").write_text(f"{cpu % 2}\n")
        (topology / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    assert divide_cpus(range(8), size, tmp_path) == expected


def test_cpus_that_the_kernel_does_not_describe_are_divided_in_order(tmp_path):
    assert divide_cpus({9, 3, 5, 7}, 2, tmp_path) == [{3, 5}, {7, 9}]
