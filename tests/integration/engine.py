"""The Docker engine, its Compose tool, and the image under test."""

import contextlib
import functools
import json
import os
import platform
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).parents[2]
DEADLINE_S = 90
BUILD_DEADLINE_S = 600
WHEELS = "build/wheels"


class Image(NamedTuple):
    tag: str
    build_arguments: dict[str, str]


class NoBaseImageError(Exception):
    pass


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
    if not compose_tools():
        return "neither `docker compose` nor `docker-compose` is installed"
    try:
        _bases()
    except NoBaseImageError as error:
        return f"no base image can be had ({error}); set HCOMM_BASE to an image that has Python"
    return None


@contextlib.contextmanager
def built_image(*, quickly=False):
    """Builds the Dockerfile, with no registry if mmdebstrap works here. `quickly` gives slower code, sooner."""
    arguments = dict(_bases())
    if arguments:
        _gather_wheels(arguments["HCOMM_BASE"])
        arguments["HCOMM_WHEELS"] = WHEELS
    tag = f"hcomm-test:{secrets.token_hex(4)}"
    with contextlib.ExitStack() as cleanup:
        if quickly and arguments:
            arguments["HCOMM_BUILD_BASE"] = _quick_build_base(arguments["HCOMM_BUILD_BASE"], f"{tag}-base")
            cleanup.callback(docker, "rmi", arguments["HCOMM_BUILD_BASE"])
        flags = [f"--build-arg={name}={value}" for name, value in arguments.items()]
        # The first stage gets a tag too, or it could not be removed.
        for name, target in ((f"{tag}-build", ["--target=build"]), (tag, [])):
            docker("build", "--force-rm", *flags, *target, "--tag", name, CHECKOUT, timeout_s=BUILD_DEADLINE_S)
            cleanup.callback(docker, "rmi", name)
        yield Image(tag, arguments)


def _quick_build_base(base, tag):
    """In it, the compiler does not optimise, and Cython skips what it has translated here from the same sources."""
    with tempfile.TemporaryDirectory() as folder:
        if (translations := CHECKOUT / "build/translations").exists():
            shutil.copytree(translations, folder, dirs_exist_ok=True)
        lines = f"FROM {base}", "COPY . /translations", "ENV HCOMM_CFLAGS=-O0 HCOMM_TRANSLATIONS=/translations"
        Path(folder, "Dockerfile").write_text("\n".join(lines))
        docker("build", "--force-rm", "--tag", tag, folder, timeout_s=BUILD_DEADLINE_S)
    return tag


@functools.cache
def _bases():
    """The build arguments that name base images, which the engine then has. It is empty for the Dockerfile's own."""
    if base := os.environ.get("HCOMM_BASE"):
        bases = {"HCOMM_BASE": base, "HCOMM_BUILD_BASE": os.environ.get("HCOMM_BUILD_BASE") or base}
        for image in bases.values():
            _pull(image)
        return bases
    try:
        with ThreadPoolExecutor() as threads:
            base = threads.submit(_local_image, "hcomm-base", [])
            build_base = threads.submit(_local_image, "hcomm-build-base", ["gcc", "libc6-dev", "python3-dev"])
        return {"HCOMM_BASE": base.result(), "HCOMM_BUILD_BASE": build_base.result()}
    except NoBaseImageError as error:
        local_failure = error
    try:
        _pull(re.search(r"^ARG HCOMM_BASE=(\S+)", (CHECKOUT / "Dockerfile").read_text(), re.MULTILINE)[1])
    except NoBaseImageError as error:
        raise NoBaseImageError(f"{local_failure}, and {error}") from None
    return {}


@contextlib.contextmanager
def _getting_an_image(tool):
    try:
        yield
    except (OSError, RuntimeError, subprocess.TimeoutExpired) as error:
        raise NoBaseImageError(f"{tool} failed: {str(error).strip().splitlines()[-1]}") from error


def _pull(image):
    if not succeeds("docker", "image", "inspect", image):
        with _getting_an_image(f"`docker pull {image}`"):
            docker("pull", image, timeout_s=BUILD_DEADLINE_S)


def _local_image(name, packages):
    """This machine's distribution with Python, from its own apt sources. The image is kept for the next run."""
    if not shutil.which("mmdebstrap"):
        raise NoBaseImageError("mmdebstrap is not installed")
    suite = platform.freedesktop_os_release().get("VERSION_CODENAME", "unstable")
    tag = f"{name}:{suite}"
    if not succeeds("docker", "image", "inspect", tag):
        patterns = ("sources.list", "sources.list.d/*.list", "sources.list.d/*.sources")
        sources = [path for pattern in patterns for path in Path("/etc/apt").glob(pattern)]
        options = ["--variant=essential", f"--include={','.join(['python3', 'python3-venv', 'libstdc++6', *packages])}"]
        options += [f"--dpkgopt=path-exclude=/usr/share/{folder}/*" for folder in ("doc", "man", "locale")]
        with tempfile.TemporaryDirectory() as folder, _getting_an_image("mmdebstrap"):
            run("mmdebstrap", *options, suite, f"{folder}/base.tar", *sources, timeout_s=BUILD_DEADLINE_S)
            docker("import", f"{folder}/base.tar", tag, timeout_s=BUILD_DEADLINE_S)
    return tag


def _gather_wheels(base):
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    requirements = project["build-system"]["requires"] + project["project"]["dependencies"]
    version = docker("run", "--rm", "--network=none", base, "python3", "--version").split()[1]
    options = ["--only-binary=:all:", f"--python-version={version}", f"--dest={CHECKOUT / WHEELS}"]
    run(sys.executable, "-m", "pip", "download", *options, *requirements, timeout_s=BUILD_DEADLINE_S)
