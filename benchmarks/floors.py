"""Builds and runs floors.c, which measures the physical limits that bound the cells."""

import contextlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

SOURCE = Path(__file__).with_suffix(".c")


@dataclass(frozen=True)
class Floor:
    name: str
    nbytes: int
    time_ns: float  # The median.


@contextlib.contextmanager
def built(source: Path = SOURCE) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=f"hcomm-{source.stem}-") as directory:
        program = Path(directory, source.stem)
        compiler = shlex.split(os.environ.get("CC", "cc"))
        _output_of([*compiler, "-std=c11", "-O2", "-Wall", "-Wextra", "-Werror", "-o", str(program), str(source)])
        yield program


def measure(program: Path, *arguments: str) -> list[Floor]:
    lines = (line.split("\t") for line in _output_of([str(program), *arguments]).splitlines())
    return [Floor(name, int(nbytes), float(time_ns)) for name, nbytes, time_ns in lines]


def cache_line_round_trip_ns(program: Path) -> float:
    """It is several times as long while the two cores share no cache, which on a virtual machine comes and goes."""
    [floor] = measure(program, "--cache-line")
    return floor.time_ns


def _output_of(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        raise click.ClickException(f"{command[0]} was not found: install a C compiler, or name one in CC") from None
    if result.returncode:
        raise click.ClickException(f"{command[0]} failed with status {result.returncode}: {result.stderr.strip()}")
    return result.stdout
