"""hcomm installs from a wheel and from a git URL, and then works with no checkout."""

import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parent.parent
PACKAGES = {"hcomm": "client/hcomm", "hcomm_service": "hcomm_service", "hcomm_proto": "proto/hcomm_proto"}
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]

PROGRAM = """
import sys, numpy, hcomm, hcomm_proto, hcomm_service
assert all(package.__file__.startswith(sys.prefix) for package in (hcomm, hcomm_proto, hcomm_service))
with hcomm.init() as comm:
    print(comm.all_reduce(numpy.array([1, 10]) * (comm.rank + 1)))
"""


def run(*command, cwd=None):
    # A git hook's variables would point git at the checkout's own repository.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHONPATH"))}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the working tree's sources as they are now."""
    path = tmp_path_factory.mktemp("repository")
    for folder in PACKAGES.values():
        shutil.copytree(CHECKOUT / folder, path / folder)
    for file in CHECKOUT.iterdir():
        if file.is_file() and file.name != ".git":
            shutil.copy(file, path)
    run("git", "init", cwd=path)
    run("git", "add", ".", cwd=path)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    run("git", *identity, "commit", "--no-gpg-sign", "--no-verify", "-m", "Sources", cwd=path)
    return path


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, repository)
    [path] = folder.iterdir()
    return path


def test_the_wheel_is_pure_and_holds_every_source_file(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = {
        f"{package}/{file.relative_to(CHECKOUT / folder)}"
        for package, folder in PACKAGES.items()
        for file in (CHECKOUT / folder).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert wheel.name.endswith("-py3-none-any.whl")
    assert held == sources
    assert {f"{package}/py.typed" for package in PACKAGES} <= held
    assert any(name.endswith(".proto") for name in held)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_two_ranks_run_from_an_installation(origin, wheel, repository, tmp_path):
    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    # This lends it our dependencies. The editable hcomm stays out, since .pth files do not nest.
    [site_packages] = environment.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    requirement = wheel if origin == "wheel" else f"git+{repository.as_uri()}"
    run(environment / "bin/python", *PIP[1:], "install", *OFFLINE, "--ignore-installed", "--no-compile", requirement)

    (tmp_path / "program.py").write_text(PROGRAM)
    output = run(environment / "bin/hcomm", "run", "-n", "2", "program.py", cwd=tmp_path)
    assert sorted(output.splitlines()) == ["[0] [ 3 30]", "[1] [ 3 30]"]
