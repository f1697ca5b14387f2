"""`hcomm run`: start the ranks of a job on this machine."""

import os
import shutil
import sys

import click

from hcomm.cli.launcher import RANKS_MAX, launch


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-n", "--ranks", type=click.IntRange(1, RANKS_MAX), required=True, help="How many ranks to start.")
@click.option("--daemons", is_flag=True, help="Give each rank a daemon process of its own.")
@click.option(
    "--max-failures",
    type=click.IntRange(0),
    default=0,
    help="How many ranks may fail while the others go on, for programs that call shrink.",
)
@click.option("-m", "--module", "is_module", is_flag=True, help="PROGRAM is a module, as for `python -m`.")
@click.argument("program")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(ranks: int, daemons: bool, max_failures: int, is_module: bool, program: str, args: tuple[str, ...]) -> None:
    """Run a job's ranks on this machine.

    PROGRAM is a Python script or any executable, and hcomm.init() in it joins the job. When more ranks fail than
    --max-failures, the others are stopped, and the first one's exit code becomes this command's.
    """
    sys.exit(launch([*_command(program, is_module), *args], ranks, daemons=daemons, failures_max=max_failures))


def _command(program: str, is_module: bool) -> list[str]:
    if is_module:
        return [sys.executable, "-m", program]
    if not program.endswith(".py") and shutil.which(program):
        return [program]
    if os.path.exists(program):
        return [sys.executable, "--", program]
    raise click.UsageError(f"{program!r} is neither a file nor a program on PATH. To run a module, put -m before it.")
