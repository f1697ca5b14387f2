"""`hcomm daemon`: a rank daemon in a process of its own."""

import asyncio
import logging
from pathlib import Path

import click

from hcomm_proto import garbage
from hcomm_proto.config.settings import Config, Settings, read_token
from hcomm_proto.limits import CONNECTIONS_PER_LINK_MAX
from hcomm_proto.net.address import UNIX_SCHEME, Address
from hcomm_service import server
from hcomm_service.loop import ControlLoop


@click.command()
@click.option("--socket", "socket_path", metavar="PATH", help="Serve clients on this machine through a Unix socket.")
@click.option("--listen", metavar="HOST:PORT", help="Serve clients and other ranks over TCP. Needs a token.")
@click.option(
    "--advertise", metavar="HOST[:PORT]", help="What other ranks should dial, if not the address listened on."
)
@click.option("--data-port", type=click.IntRange(0, 65535), help="The port for tcp links.  [default: any]")
@click.option(
    "--connections",
    type=click.IntRange(1, CONNECTIONS_PER_LINK_MAX),
    help="Connections for each tcp link, unless a client says.  [default: 1, or up to 8 on long links]",
)
@click.option(
    "--round-trip",
    type=float,
    metavar="SECONDS",
    help="The longest round trip between ranks, unless a client says.  [default: measured]",
)
@click.option(
    "--token-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A file that holds the secret.  [default: HCOMM_TOKEN or HCOMM_TOKEN_FILE]",
)
@click.option("--tls", metavar="DIRECTORY", help="Mutual TLS, from the ca.crt, tls.crt and tls.key there.")
@click.option(
    "--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics over HTTP, or HTTPS. They need no token."
)
@click.option("--log-level", type=click.Choice(["error", "warning", "info"], case_sensitive=False), default="warning")
def daemon(
    socket_path: str | None,
    listen: str | None,
    advertise: str | None,
    data_port: int | None,
    connections: int | None,
    round_trip: float | None,
    token_file: Path | None,
    tls: str | None,
    metrics: str | None,
    log_level: str,
) -> None:
    """Run a rank daemon, for any number of clients and communicators, until SIGTERM."""
    token = read_token(token_file, source="--token-file") if token_file else None
    config = Config(listen=listen, advertise=advertise, data_port=data_port, token=token, tls=tls)
    settings = Settings.resolve(config).updated(Config(connections=connections, round_trip=round_trip))
    if not socket_path and not settings.listen:
        raise click.UsageError("clients need a way in: give --socket, --listen, or both")
    try:
        metrics_address = Address.parse(metrics) if metrics else None
    except ValueError as error:
        raise click.BadParameter(f"{metrics!r} {error}", param_hint="--metrics") from None
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=log_level.upper())
    garbage.use_one_arena()
    path = socket_path and socket_path.removeprefix(UNIX_SCHEME)
    with asyncio.Runner(loop_factory=ControlLoop) as runner:
        runner.run(
            server.serve(
                settings,
                path,
                metrics_address,
                lambda addresses: click.echo(f"hcomm daemon ready on {' '.join(addresses)}"),
            )
        )
