"""The committed stubs are what the .proto files give, and the dependencies' bounds are what the stubs need."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
PROTO = CHECKOUT / "proto"
STUBS = Path("hcomm_proto/v1")


def stubs_in(root):
    return {path.name: path.read_text() for path in (root / STUBS).glob("*_pb2*")}


def test_stubs_have_not_drifted(tmp_path):
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "pyi", "grpc_python")]
    sources = sorted((PROTO / STUBS).glob("*.proto"))
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO}", *outputs, *sources], check=True)
    assert len(stubs_in(tmp_path)) == 3 * len(sources) > 0
    assert stubs_in(PROTO) == stubs_in(tmp_path), "run `make proto`"


@pytest.mark.parametrize(
    ("package", "pattern"),
    [("grpcio", r"GRPC_GENERATED_VERSION = '(.+)'"), ("protobuf", r"# Protobuf Python Version: (.+)")],
)
def test_lower_bound_is_the_generators_version(package, pattern):
    (version,) = {found for text in stubs_in(PROTO).values() for found in re.findall(pattern, text)}
    dependencies = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"{package}>={version}" in dependencies
