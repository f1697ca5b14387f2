"""What the benchmarks' commands share."""

import importlib.util
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click

from benchmarks import contenders, job
from benchmarks.contenders import PATHS, PEERS, Contender


class CommaList(click.ParamType):
    name = "list"

    def __init__(self, item: click.ParamType) -> None:
        self._item = item

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[Any]:
        return list(dict.fromkeys(self._item.convert(text, param, ctx) for text in value.split(",")))


def list_option(flag: str, name: str, item: click.ParamType, default: Iterable[object], text: str) -> Callable:
    return click.option(flag, name, type=CommaList(item), default=",".join(map(str, default)), help=text)


def paths_option(default: Iterable[str]) -> Callable:
    return list_option("--path", "paths", click.Choice(list(PATHS)), default, f"Of {', '.join(PATHS)}.")


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def choose(paths: Sequence[str], peers: Sequence[str]) -> list[Contender]:
    ours = [PATHS[name] for name in paths]
    theirs = [
        peer for peer in PEERS.values() if peer.name in peers and any(peer in contenders.peers_of(p) for p in ours)
    ]
    for peer in ours + theirs:
        module = {"hcomm": "hcomm", "torch": "torch", "gloo": "torch", "mpi": "mpi4py"}[peer.library]
        if importlib.util.find_spec(module) is None or (peer.library == "mpi" and not job.MPIRUN.exists()):
            raise click.UsageError(f"{peer.name} is not in this environment. Use `make bench`, or --peer none.")
    return ours + theirs


def verdict(met: bool, target: str) -> str:
    return f" ({'target' if met else 'MISSED'}: under {target})"


def refuse_wrong(wrong: Sequence[str]) -> None:
    if wrong:
        raise click.ClickException(f"wrong results from {'; '.join(wrong)}")
