"""The Docker engine, its Compose tool, and the image under test."""

import contextlib
import functools
import json
import os
import platform
import secrets
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).parents[2]
DEADLINE_S = 90
BUILD_DEADLINE_S = 600
WHEELS = "build/wheels"


class Image(NamedTuple):
    tag: str
    build_arguments: dict[str, str]


def run(*command, timeout_s=DEADLINE_S, env=None):
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout_s, env=env
    )
    if result.returncode:
        raise RuntimeError(f"{command} exited with {result.returncode}:\n{result.stdout}{result.stderr}")
    return result.stdout.strip()


docker = functools.partial(run, "docker")


def inspect(name):
    return json.loads(docker("inspect", name))[0]


def succeeds(*command):
    return bool(shutil.which(command[0])) and not subprocess.run(command, capture_output=True, timeout=60).returncode


@functools.cache
def compose_tools():
    return [tool for tool in ("docker compose", "docker-compose") if succeeds(*tool.split(), "version")]


def obstacle():
    """Why containers cannot be run here, or None."""
    if not shutil.which("docker"):
        return "Docker is not installed"
    if not succeeds("docker", "info"):
        return "no Docker engine answers this user; see `docker info`"
    return None if compose_tools() else "neither `docker compose` nor `docker-compose` is installed"


@contextlib.contextmanager
def built_image():
    """Builds the Dockerfile, with no registry if mmdebstrap is installed."""
    arguments = {}
    if base := os.environ.get("HCOMM_BASE") or (shutil.which("mmdebstrap") and _local_base()):
        _gather_wheels(base)
        arguments = {"HCOMM_BASE": base, "HCOMM_WHEELS": WHEELS}
    flags = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    tag = f"hcomm-test:{secrets.token_hex(4)}"
    with contextlib.ExitStack() as cleanup:
        # The first stage gets a tag too, or it could not be removed.
        for name, target in ((f"{tag}-build", ["--target=build"]), (tag, [])):
            docker("build", "--force-rm", *flags, *target, "--tag", name, CHECKOUT, timeout_s=BUILD_DEADLINE_S)
            cleanup.callback(docker, "rmi", name)
        yield Image(tag, arguments)


def _local_base():
    """This machine's distribution with Python, from its own apt sources. The image is kept for the next run."""
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
    tag = f"hcomm-base:{suite}"
    if not succeeds("docker", "image", "inspect", tag):
        patterns = ("sources.list", "sources.list.d/*.list", "sources.list.d/*.sources")
        sources = [path for pattern in patterns for path in Path("/etc/apt").glob(pattern)]
        options = ["--variant=essential", "--include=python3,python3-venv,libstdc++6"]
        options += [f"--dpkgopt=path-exclude=/usr/share/{folder}/*" for folder in ("doc", "man", "locale")]
        with tempfile.TemporaryDirectory() as folder:
            run("mmdebstrap", *options, suite, f"{folder}/base.tar", *sources, timeout_s=BUILD_DEADLINE_S)
            docker("import", f"{folder}/base.tar", tag, timeout_s=BUILD_DEADLINE_S)
    return tag


def _gather_wheels(base):
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    requirements = project["build-system"]["requires"] + project["project"]["dependencies"]
    version = docker("run", "--rm", "--network=none", base, "python3", "--version").split()[1]
    options = ["--only-binary=:all:", f"--python-version={version}", f"--dest={CHECKOUT / WHEELS}"]
    run(sys.executable, "-m", "pip", "download", *options, *requirements, timeout_s=BUILD_DEADLINE_S)
