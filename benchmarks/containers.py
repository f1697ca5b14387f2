"""The image's size, an idle daemon's memory, and all-reduce between containers: `python -m benchmarks.containers`."""

import json
import statistics
import time

import click

from benchmarks.contenders import MIB
from benchmarks.report import size_text
from tests.integration.engine import built_image, docker, inspect, obstacle
from tests.integration.stack import CLIENTS, DAEMONS, SIDECAR_RANKS, Stack

# The link to ask for, and how to set the containers up.
PATHS = {
    "tcp": ("tcp", {}),
    "tcp with TLS": ("tcp", {"tls": True}),
    "grpc": ("grpc", {}),
    "grpc with TLS": ("grpc", {"tls": True}),
    "shm": ("shm", {"one_socket_volume": True}),
}
BENCH = ["hcomm", "bench", "all_reduce", "-b", "1M", "-e", "64M", "-f", "8", "-n", "5", "-w", "2", "--json"]
IDLE_DAEMON_TARGET_BYTES = 100 * MIB


@click.command()
@click.option("--turns", type=click.IntRange(1), default=3, show_default=True, help="Jobs for each path.")
def main(turns: int) -> None:
    """Measure two sidecar clients of docker-compose.yml and their daemons. A wrong result gives exit code 1."""
    if reason := obstacle():
        raise click.ClickException(reason)
    with built_image() as image:
        line = f"image: {inspect(image.tag)['Size'] / 1e6:.0f} MB"
        if base := image.build_arguments.get("HCOMM_BASE"):
            line += f", of which {base} is {inspect(base)['Size'] / 1e6:.0f} MB"
        click.echo(line)
        for name, (link, options) in PATHS.items():
            with Stack(image, **options) as stack:
                stack.create().start(*(names[rank] for rank in SIDECAR_RANKS for names in (DAEMONS, CLIENTS)))
                if name == "tcp":
                    click.echo(_idle_memory_line(stack))
                cells = zip(*(_bench(stack, link) for _ in range(turns)), strict=True)
                click.echo(f"{name}: {'; '.join(map(_cell_text, cells))}")


def _idle_memory_line(stack: Stack) -> str:
    time.sleep(1)
    _, *rows = docker("top", stack.container("daemon0"), "-o", "pid,rss").splitlines()
    resident_bytes = sum(int(row.split()[1]) for row in rows) * 1024
    verdict = "target" if resident_bytes < IDLE_DAEMON_TARGET_BYTES else "MISSED"
    return (
        f"idle daemon: {resident_bytes / MIB:.0f} MiB resident ({verdict}: under {size_text(IDLE_DAEMON_TARGET_BYTES)})"
    )


def _bench(stack: Stack, link: str) -> list[dict]:
    variables = {"HCOMM_SIZE": len(SIDECAR_RANKS), "HCOMM_LINK": link}
    clients = [stack.execute(CLIENTS[rank], *BENCH, **variables) for rank in SIDECAR_RANKS]
    outputs = [client.finish() for client in clients]
    return json.loads(outputs[0])["results"]


def _cell_text(rows: tuple[dict, ...]) -> str:
    gb_per_s = statistics.median(row["algorithm_gb_per_s"] for row in rows)
    return f"{gb_per_s:.2f} GB/s at {size_text(rows[0]['size_bytes'])}"


if __name__ == "__main__":
    main()
