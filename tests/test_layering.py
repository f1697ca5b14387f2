"""Imports point one way: hcomm -> hcomm_service -> hcomm_proto."""

import ast
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parent.parent


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def importers(directory, package):
    paths = list((CHECKOUT / directory).rglob("*.py"))
    assert paths
    return {
        str(path.relative_to(CHECKOUT / directory))
        for path in paths
        if any(f"{name}.".startswith(f"{package}.") for name in imports_of(path))
    }


@pytest.mark.parametrize(
    ("directory", "package"),
    [
        ("proto", "hcomm"),
        ("proto", "hcomm_service"),
        ("hcomm_service", "hcomm"),
        ("hcomm_service/engine", "hcomm_service.control"),
        ("hcomm_service/links", "hcomm_service.control"),
        ("hcomm_service/links", "hcomm_service.engine"),
        *(("hcomm_service/algorithms", name) for name in ("hcomm_service.engine", "numpy", "asyncio", "socket")),
    ],
)
def test_no_import_points_the_wrong_way(directory, package):
    assert importers(directory, package) == set()


@pytest.mark.parametrize("directory", ["proto", "hcomm_service", "client/hcomm"])
def test_only_the_torch_backend_imports_torch(directory):
    assert {path for path in importers(directory, "torch") if not path.startswith("torch/")} == set()


def test_the_client_needs_the_daemons_code_only_to_embed_or_start_one():
    assert importers("client/hcomm", "hcomm_service") == {"_process.py", "cli/daemon.py"}
