"""The committed stubs are what the .proto files give, and the dependencies' bounds are enough for them."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

CHECKOUT = Path(__file__).parents[2]
PROTO = CHECKOUT / "proto"
STUBS = Path("hcomm_proto/v1")


def stubs_in(root):
    return {path.name: path.read_text() for path in (root / STUBS).glob("*_pb2*")}


def test_stubs_have_not_drifted(tmp_path):
    subprocess.run(["make", "proto", f"VENV={sys.prefix}", f"STUBS_ROOT={tmp_path}"], cwd=CHECKOUT, check=True)
    sources = sorted((PROTO / STUBS).glob("*.proto"))
    assert len(stubs_in(tmp_path)) == 3 * len(sources) > 0
    assert stubs_in(PROTO) == stubs_in(tmp_path), "run `make proto`"


@pytest.mark.parametrize(
    ("package", "pattern"),
    [("grpcio", r"GRPC_GENERATED_VERSION = '(.+)'"), ("protobuf", r"# Protobuf Python Version: (.+)")],
)
def test_no_lower_bound_is_older_than_the_generator(package, pattern):
    (version,) = {found for text in stubs_in(PROTO).values() for found in re.findall(pattern, text)}
    dependencies = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    [allowed] = [requirement.specifier for requirement in map(Requirement, dependencies) if requirement.name == package]
    [bound] = [clause.version for clause in allowed if clause.operator == ">="]
    assert Version(bound) >= Version(version)
