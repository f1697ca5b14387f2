"""What the benchmarks' commands share."""

import importlib.util
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click

from benchmarks import contenders, mpi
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
    require_installed(ours + theirs, "Use `make bench`, or --peer none.")
    return ours + theirs


def require_installed(chosen: Iterable[Contender], advice: str) -> None:
    for each in chosen:
        module = {"hcomm": "hcomm", "torch": "torch", "gloo": "torch", "mpi": "mpi4py"}[each.library]
        lacks_mpi = each.library == "mpi" and mpi.can_run(each, size=1) and not mpi.is_installed(each)
        if importlib.util.find_spec(module) is None or lacks_mpi:
            raise click.UsageError(f"{each.name} is not in this environment. {advice}")


def verdict(met: bool, target: str) -> str:
    return f" ({'target' if met else 'MISSED'}: under {target})"


def refuse_wrong(wrong: Sequence[str]) -> None:
    if wrong:
        raise click.ClickException(f"wrong results from {'; '.join(wrong)}")
