"""The .proto files are enough to write a client."""

import subprocess
import sys
from pathlib import Path

from harness import TOKEN

TESTS = Path(__file__).parents[1]
PROTO = TESTS.parent / "proto"


def test_generated_stubs_alone_drive_an_all_reduce(cluster, tmp_path):
    daemons = [cluster.daemon(), cluster.daemon()]
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "grpc_python")]
    sources = PROTO.glob("hcomm_proto/v1/*.proto")
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO}", *outputs, *sources], check=True)
    for package in ("hcomm_proto", "hcomm_proto/v1"):  # Or Python would prefer the installed one.
        (tmp_path / package / "__init__.py").touch()
    addresses = [daemon.address("remote") for daemon in daemons]
    client = cluster.python(TESTS / "stub_client.py", tmp_path, *addresses, env={"DAEMON_TOKEN": TOKEN})
    assert client.wait() == 0, client.stderr
    assert client.stdout.splitlines() == ["rank 0 of 2: 3 segments", "rank 1 of 2: 3 segments", "ClosedError"]
