"""Imports point one way: from the client to the daemon to the shared package, and downwards within each."""

import ast
import functools
import graphlib
import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
ROOTS = {"hcomm_proto": "proto", "hcomm_service": ".", "hcomm": "client"}
# The folders and top-level modules of each package, lowest first.
LAYERS = {
    package: names.split()
    for package, names in {
        "hcomm_proto": """v1 errors interrupts limits locks clock garbage resources threads ops dtypes ipc net config
            root_info topology collective session __init__""",
        "hcomm_service": """algorithms links engine loop tasks net bootstrap health reconfiguration membership
            observability endpoints epochs daemon frontend embedded server __init__""",
        "hcomm": """_remote _ops _streams _plans _one_sided _state _recovery _communicator _init _spawn aio __init__
            torch ray cli __main__""",
    }.items()
}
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


@functools.cache
def import_graph():
    """Each module of the three packages, and those that it imports. A .pyx and its .pxd are one module."""
    paths = [
        (".".join(path.relative_to(CHECKOUT / root).with_suffix("").parts).removesuffix(".__init__"), path)
        for package, root in ROOTS.items()
        for suffix in (".py", *COMPILED)
        for path in (CHECKOUT / root / package).rglob(f"*{suffix}")
    ]
    graph = {module: set() for module, _ in paths}
    for module, path in paths:
        for name in imports_of(path):
            # `from a import b` names either the module a.b, or something in the module a.
            graph[module] |= {name if name in graph else name.rpartition(".")[0]} & graph.keys() - {module}
    return graph


def layer_of(module):
    package, _, rest = module.partition(".")
    return list(LAYERS).index(package), LAYERS[package].index(rest.partition(".")[0] or "__init__")


def test_each_folder_imports_only_from_those_below_it():
    edges = [(module, imported) for module, each in import_graph().items() for imported in each]
    assert len(edges) > 500
    assert sorted((module, imported) for module, imported in edges if layer_of(imported) > layer_of(module)) == []


def test_no_modules_import_each_other_in_a_cycle():
    order = graphlib.TopologicalSorter(import_graph()).static_order()  # It raises an error that shows the cycle.
    assert set(order) == set(import_graph())


def test_each_folder_says_what_it_is_for():
    inits = [path for package, root in ROOTS.items() for path in (CHECKOUT / root / package).rglob("__init__.py")]
    assert [path for path in inits if len((ast.get_docstring(ast.parse(path.read_text())) or "").split()) < 5] == []


@pytest.mark.parametrize("forbidden", ["numpy", "asyncio", "socket", "grpc"])
def test_algorithms_are_pure(forbidden):
    assert importers("hcomm_service/algorithms", forbidden) == set()


@pytest.mark.parametrize("directory", ["client/hcomm", "hcomm_service", "proto/hcomm_proto"])
def test_only_the_torch_backend_and_the_way_to_join_under_torchrun_import_torch(directory):
    assert {path for path in importers(directory, "torch") if not path.startswith("torch/")} <= {"_init/torch_store.py"}


def test_the_clients_python_needs_the_daemons_code_only_to_embed_or_start_one():
    assert importers("client/hcomm", "hcomm_service", suffixes=[".py"]) == {"_state/process.py", "cli/daemon.py"}


def test_the_clients_compiled_modules_use_only_requests_links_and_transfer_frames():
    """They submit requests to a mailbox, and talk to a separate daemon over a shm link."""
    allowed = "hcomm_service.engine.p2p", "hcomm_service.links", "hcomm_service.frontend.transfer_frames"
    assert importers("client/hcomm", "hcomm_service", suffixes=COMPILED, allowed=allowed) == set()
    assert "_streams/runner.pxd" in importers("client/hcomm", "hcomm_service")


def test_every_form_of_import_is_read_from_cython(tmp_path):
    path = tmp_path / "module.pyx"
    path.write_text("cimport a.b as c\nfrom d cimport (\n    e,\n    f,\n)\ncdef g():\n    from h import i  # Late.\n")
    assert list(imports_of(path)) == ["a.b", "d.e", "d.f", "h.i"]
