"""The time of one rendezvous, by its size. Its host is a real daemon, and its members are calls over real gRPC."""

import asyncio
import os
import resource
import secrets
import subprocess
import tempfile
import time
from dataclasses import dataclass

import hcomm
from benchmarks.timing import cpu_s_of
from hcomm.cli.launcher import HCOMM_COMMAND
from hcomm_proto.config import routes
from hcomm_proto.config.settings import Settings
from hcomm_proto.limits import PROTOCOL_VERSION
from hcomm_proto.root_info import Root, find_root
from hcomm_proto.v1.rendezvous_pb2 import JoinRequest, MemberInfo
from hcomm_service.bootstrap.first_join import Retries, join_rendezvous
from hcomm_service.net.dialing import Callee


@dataclass(frozen=True)
class Timing:
    size: int
    wall_s: float  # With all members in one process, which real ones are not.
    host_cpu_s: float


def measure(sizes: list[int], turns: int) -> list[Timing]:
    """The middle turn of each size."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as directory:
        path = os.path.join(directory, "host.sock")
        with subprocess.Popen([*HCOMM_COMMAND, "daemon", "--socket", path], stdout=subprocess.PIPE) as host:

            async def meet(size: int) -> Timing:
                root = find_root(hcomm.get_root_info(hcomm.Config(daemon=f"unix:{path}")), "", "")
                start_s, start_cpu_s = time.perf_counter(), cpu_s_of(host.pid)
                await asyncio.gather(*(_join(root, rank, size) for rank in range(size)))
                return Timing(size, time.perf_counter() - start_s, cpu_s_of(host.pid) - start_cpu_s)

            async def meet_all() -> list[Timing]:
                timings = [[await meet(size) for _ in range(turns)] for size in sizes]
                return [sorted(each, key=lambda timing: timing.wall_s)[turns // 2] for each in timings]

            try:
                host.stdout.readline()
                return asyncio.run(meet_all())
            finally:
                host.terminate()


async def _join(root: Root, rank: int, size: int) -> None:
    info = MemberInfo(
        rank=rank,
        member_id=secrets.token_hex(16),
        participant_id=secrets.token_hex(16),
        host="127.0.0.1",
        shm_sockets=[f"@hcomm-{secrets.token_hex(16)}"],
        host_name=f"node{rank // 8}",
        host_keys=routes.host_keys(None),
    )
    request, settings = JoinRequest(protocol_version=PROTOCOL_VERSION, size=size, info=info), Settings()
    callee = Callee(root.address, root.rendezvous_id, root.secret, settings)
    membership = await join_rendezvous(root, callee, request, Retries(settings.connect_timeout))
    if len(membership.members) != size or membership.members[rank] != info:
        raise AssertionError(f"rank {rank} of {size} got a wrong table")
