"""`hcomm health`: for a container's health check."""

import click

from hcomm._remote.connection import Connection
from hcomm_proto.config.settings import Config, Settings


@click.command()
@click.option("--daemon", metavar="ADDRESS", help="unix:PATH or HOST:PORT.  [default: HCOMM_DAEMON]")
def health(daemon: str | None) -> None:
    """Exit with 0 if a separate daemon is serving."""
    settings = Settings.resolve(Config(daemon=daemon))
    if not settings.daemon:
        raise click.UsageError("give --daemon, or set HCOMM_DAEMON")
    Connection(settings).close()
    click.echo("serving")
