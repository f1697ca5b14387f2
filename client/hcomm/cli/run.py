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
@click.option(
    "--stdin",
    "stdin_rank",
    type=click.IntRange(0),
    metavar="RANK",
    help="The rank that reads standard input, as a debugger does. The default is 0.",
)
@click.option("--bind", is_flag=True, help="Pin each rank, and its daemon, to its share of the cores.")
@click.option("-m", "--module", "is_module", is_flag=True, help="PROGRAM is a module, as for `python -m`.")
@click.argument("program")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    ranks: int,
    daemons: bool,
    max_failures: int,
    stdin_rank: int | None,
    bind: bool,
    is_module: bool,
    program: str,
    args: tuple[str, ...],
) -> None:
    """Run a job's ranks on this machine.

    PROGRAM is a Python script or any executable, and hcomm.init() in it joins the job. When more ranks fail than
    --max-failures, the others are stopped, and the first one's exit code becomes this command's.
    """
    if stdin_rank is not None and stdin_rank >= ranks:
        raise click.UsageError(f"--stdin {stdin_rank} is out of range: ranks run from 0 to {ranks - 1}.")
    command = [*_command(program, is_module), *args]
    sys.exit(launch(command, ranks, daemons=daemons, failures_max=max_failures, stdin_rank=stdin_rank, bind=bind))


def _command(program: str, is_module: bool) -> list[str]:
    if is_module:
        return [sys.executable, "-m", program]
    if not program.endswith(".py") and shutil.which(program):
        return [program]
    if os.path.exists(program):
        return [sys.executable, "--", program]
    raise click.UsageError(f"{program!r} is neither a file nor a program on PATH. To run a module, put -m before it.")
