"""The `hcomm` command.

Each subcommand has a module of its name: `run`, `daemon`, `health`, `bench`, `status`, `trace` and `topo`. `launcher`
starts a job's processes for `run` and `bench`, with `relay` to merge their output and `sweeper` to clean up. `survey`
queries daemons for `status` and `trace`, `waits` and `stragglers` draw conclusions from the answers, and `workload`
makes and checks the arrays of `bench`. This package may import the rest of `hcomm`, `hcomm_proto` and `hcomm_service`.
"""

from typing import Any

import click

import hcomm
from hcomm.cli import bench, daemon, health, run, status, topo, trace


class _Commands(click.Group):
    """Prints an `HcommError` as one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except hcomm.HcommError as error:
            raise click.ClickException(" ".join([f"{type(error).__name__}:", *str(error).splitlines()])) from error


@click.group(
    cls=_Commands,
    commands=[bench.bench, daemon.daemon, health.health, run.run, status.status, topo.topo, trace.trace],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 120},
)
@click.version_option(package_name="hcomm", message="hcomm %(version)s")
def main() -> None:
    """Collective communication on host memory."""
