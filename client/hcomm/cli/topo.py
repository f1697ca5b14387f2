"""`hcomm topo`: checks a rank table, and draws it."""

import json
from collections.abc import Iterator, Sequence

import click

from hcomm_proto.errors import name_ranks, printable
from hcomm_proto.topology.model import Entry, host_of
from hcomm_proto.topology.table import RankTable, entries_of, group_by

_Branch = tuple[str, Sequence["_Branch"]]


@click.command()
@click.argument("file")
@click.option("--topo", "topo_file", metavar="FILE", help="A topo file to check with it.")
@click.option("--json", "as_json", is_flag=True, help="Print ranks, servers and super_pods as JSON.")
def topo(file: str, topo_file: str | None, as_json: bool) -> None:
    """Check a rank table, and draw it as a tree. No address in it is dialled."""
    table = RankTable.load(file, topo_file)
    if as_json:
        click.echo(json.dumps({"ranks": table.size, "servers": table.servers, "super_pods": table.super_pods}))
        return
    counts = {"rank": table.size, "server": len(table.servers), "super pod": len(table.super_pods)}
    click.echo(", ".join(f"{count} {what}{'s' * (count > 1)}" for what, count in counts.items() if count))
    entries = entries_of(table)
    # rich's tree takes a minute for the largest tables.
    click.echo("\n".join(_lines(_branches(entries, [_ancestors(entry) for entry in entries], range(table.size), 0))))


def _ancestors(entry: Entry) -> list[str]:
    """The labels of the groups that a rank is in, from the outermost down to its server."""
    layers = [f"layer {level.layer} {level.instance}" for level in reversed(entry.levels[1:])]
    host = f" ({entry.host})" if entry.host and not entry.levels else ""
    return [*layers, *([f"super pod {entry.super_pod}"] if entry.super_pod else []), f"server {entry.server}{host}"]


def _branches(entries: Sequence[Entry], ancestors: list[list[str]], ranks: Sequence[int], depth: int) -> list[_Branch]:
    branches: list[_Branch] = []
    for name, indices in group_by(next(iter(ancestors[rank][depth:]), None) for rank in ranks).items():
        members = [ranks[index] for index in indices]
        if name is None:
            branches += [(_describe(rank, entries[rank]), ()) for rank in members]
        else:
            branches.append((f"{name}: {name_ranks(members)}", _branches(entries, ancestors, members, depth + 1)))
    return branches


def _describe(rank: int, entry: Entry) -> str:
    details = [f"device {entry.device_id}", *entry.device_ips]
    details += [f"host {host_of(entry)}"] * bool(entry.levels and entry.host) + [f"port {entry.port}"] * bool(
        entry.port
    )
    return f"rank {rank}: {', '.join(details)}"


def _lines(branches: Sequence[_Branch], indent: str = "") -> Iterator[str]:
    for number, (label, children) in enumerate(branches, 1):
        is_last = number == len(branches)
        yield f"{indent}{'└── ' if is_last else '├── '}{printable(label)}"
        yield from _lines(children, indent + ("    " if is_last else "│   "))
