"""Imports point one way: hcomm -> hcomm_service -> hcomm_proto."""

import ast
import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
COMPILED = (".pyx", ".pxd")
CYTHON_IMPORT = re.compile(r"^[ \t]*((?:from [\w.]+ )?)c?import (\([^)]*\)|.*)", re.MULTILINE)


def as_python(path):
    """Of a Cython file, only the imports and cimports."""
    if path.suffix not in COMPILED:
        return path.read_text()
    return "\n".join(f"{source}import {names}" for source, names in CYTHON_IMPORT.findall(path.read_text()))


def imports_of(path):
    for node in ast.walk(ast.parse(as_python(path))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def importers(directory, package, *, suffixes=(".py", *COMPILED), allowed=()):
    paths = [path for suffix in suffixes for path in (CHECKOUT / directory).rglob(f"*{suffix}")]
    assert paths
    return {
        str(path.relative_to(CHECKOUT / directory))
        for path in paths
        if any(is_within(name, package) and not is_within(name, *allowed) for name in imports_of(path))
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


def test_the_clients_python_needs_the_daemons_code_only_to_embed_or_start_one():
    assert importers("client/hcomm", "hcomm_service", suffixes=[".py"]) == {"_process.py", "cli/daemon.py"}


def test_the_clients_compiled_modules_use_only_requests_links_and_transfer_frames():
    """They submit requests to a mailbox, and talk to a separate daemon over a shm link."""
    allowed = "hcomm_service.engine.p2p", "hcomm_service.links", "hcomm_service.frontend.transfer_frames"
    assert importers("client/hcomm", "hcomm_service", suffixes=COMPILED, allowed=allowed) == set()
    assert "_streams/runner.pxd" in importers("client/hcomm", "hcomm_service")


def test_every_form_of_import_is_read_from_cython(tmp_path):
    path = tmp_path / "module.pyx"
    path.write_text("cimport a.b as c\nfrom d cimport (\n    e,\n    f,\n)\ncdef g():\n    from h import i  # Late.\n")
    assert list(imports_of(path)) == ["a.b", "d.e", "d.f", "h.i"]
