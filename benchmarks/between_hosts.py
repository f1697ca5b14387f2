"""All-reduces between hosts: over a long link, with TLS, and over a slow link. It needs root."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import click

from benchmarks import delay_line, hosts, report, speed, timing, wire
from benchmarks.contenders import MIB, PEERS, SIZES, Cell, Contender
from benchmarks.job import Job
from benchmarks.options import choose, list_option, refuse_wrong
from hcomm.cli.bench import ByteSize

CLEAR, TLS = Contender("tcp", "hcomm", "auto"), Contender("tcp with TLS", "hcomm", "auto", tls=True)
GLOO, OPEN_MPI = PEERS["gloo"], PEERS["mpi-tcp"]
EXCHANGE = "tcp, only exchanging"
ROUND_TRIP_S = 0.1
WIRE_BYTES_PER_S = 1e9 / 8
# With TLS, by size: the least share of the speed of Gloo in clear.
_TLS_OVER_GLOO_TARGETS = dict(zip(SIZES, (1, 1, 1, 0.7, 0.7), strict=True))
_TLS_TURN_S = 0.06
# More than any contender has, so that they carry more too.
_CEILING_CONNECTIONS = 48
# A connection takes the first calls to open its window.
_WARMUP_CALLS = 2

_seeds = itertools.count()


@dataclass(frozen=True)
class Row:
    """A figure, and the bound that is its target."""

    text: str
    value: float
    target: float | None = None
    is_upper_bound: bool = False

    @property
    def is_met(self) -> bool:
        return self.target is None or (self.value <= self.target if self.is_upper_bound else self.value >= self.target)

    def texts(self) -> list[str]:
        if self.target is None:
            return [self.text, f"{self.value:.3f}", "", ""]
        bound = f"at {'most' if self.is_upper_bound else 'least'} {self.target:g}"
        return [self.text, f"{self.value:.3f}", bound, "met" if self.is_met else "MISSED"]


@dataclass
class Bench:
    """Each part prints its times, and yields its rows."""

    peers: list[Contender]
    turns: int
    nbytes_max: int
    versions: set[str] = field(default_factory=set)

    def long_pair(self) -> Iterator[Row]:
        cell, label = self._cell(2, 16 * MIB, f"2 hosts, {ROUND_TRIP_S * 1000:g} ms")
        with delay_line.distant_hosts(2, ROUND_TRIP_S) as line:
            _describe(line)
            with self._jobs([CLEAR], line.hosts) as jobs, _watched(line):
                exchange = {EXCHANGE: (jobs[0], Cell("exchange", cell.dtype, cell.ranks, cell.nbytes))}
                times_s = self._median_times_s(label, _entries(jobs, cell) | exchange, calls_per_turn=2)
        yield Row(f"{label}: time over that of exchanging the bytes", times_s[CLEAR.name] / times_s[EXCHANGE], 2, True)
        yield Row(f"{label}: seconds", times_s[CLEAR.name], 1, True)
        yield from _over_peers(label, CLEAR, times_s)

    def long_four(self) -> Iterator[Row]:
        cell, label = self._cell(4, 64 * MIB, f"4 hosts, {ROUND_TRIP_S * 1000:g} ms")
        with delay_line.distant_hosts(4, ROUND_TRIP_S) as line, self._jobs([CLEAR], line.hosts) as jobs, _watched(line):
            times_s = self._median_times_s(label, _entries(jobs, cell), calls_per_turn=1)
        yield from _over_peers(label, CLEAR, times_s, gloo_target=2)

    def tls(self) -> Iterator[Row]:
        with hosts.two_hosts() as placed, self._jobs([CLEAR, TLS], placed) as jobs:
            for nbytes in (nbytes for nbytes in SIZES if nbytes <= self.nbytes_max):
                cell, label = self._cell(2, nbytes, "2 hosts")
                entries = {each.contender.name: speed.Entry(each, cell) for each in jobs}
                speed.take_turns(list(entries.values()), self.turns, _TLS_TURN_S)
                figures = {name: entry.figures() for name, entry in entries.items()}
                refuse_wrong([f"{name} ({label})" for name, each in figures.items() if not each.correct])
                times_s = {name: each.median_us / 1e6 for name, each in figures.items()}
                texts = (f"{name} {report.time_text(each.median_us)} µs" for name, each in figures.items())
                click.echo(f"{label}: {'; '.join(texts)}")
                yield Row(f"{label}: {TLS.name}, speed over tcp", times_s[CLEAR.name] / times_s[TLS.name], 0.3)
                yield from _over_peers(label, TLS, times_s, _TLS_OVER_GLOO_TARGETS[nbytes])

    def gigabit(self) -> Iterator[Row]:
        """The wire's rate counts the headers, which leave 95.6% of it to TCP's payload."""
        cell, label = self._cell(4, 64 * MIB, "2 hosts of 2 ranks, 1 Gbit/s")
        with hosts.two_hosts() as (first, second):
            for host in (first, second):
                host.run(f"tc qdisc add dev {hosts.INTERFACE} root tbf rate 1gbit burst 256kb latency 50ms")
            with self._jobs([CLEAR, TLS], [first, first, second, second]) as jobs:
                times_s = self._median_times_s(label, _entries(jobs, cell), calls_per_turn=2)
        for ours, target in ((CLEAR, 0.95), (TLS, 0.9)):
            share = cell.nbytes / WIRE_BYTES_PER_S / times_s[ours.name]
            yield Row(f"{label}: {ours.name}, share of the wire", share, target)
        yield from _over_peers(label, CLEAR, times_s, gloo_target=1.35)

    def _cell(self, ranks: int, nbytes: int, where: str) -> tuple[Cell, str]:
        nbytes = min(nbytes, self.nbytes_max)
        return Cell("all_reduce", "float32", ranks, nbytes), f"{report.size_text(nbytes)}, {where}"

    @contextlib.contextmanager
    def _jobs(self, ours: list[Contender], placed: Sequence[hosts.Host]) -> Iterator[list[Job]]:
        """Ours, and then the peers'. Their links are checked last too, when the timed calls have made them all."""
        with speed.joined_jobs(ours + self.peers, len(placed), self.versions, placed) as jobs:
            for each in jobs:
                wire.check(each, placed)
            yield jobs
            for each in jobs[: len(ours)]:
                wire.check(each, placed)

    def _median_times_s(
        self, label: str, entries: dict[str, tuple[Job, Cell]], calls_per_turn: int
    ) -> dict[str, float]:
        """For calls that take most of a second. A call's time is that of its slowest rank."""
        times_s: dict[str, list[float]] = {name: [] for name in entries}
        for turn in range(self.turns):
            for name, (each, cell) in entries.items():
                by_rank = each.call(timing.take_turn, cell, 0 if turn else _WARMUP_CALLS, calls_per_turn, next(_seeds))
                refuse_wrong([] if all(rank.correct for rank in by_rank) else [f"{name} ({label})"])
                times_s[name] += map(max, zip(*(rank.times_s for rank in by_rank), strict=True))
        medians_s = {name: statistics.median(each) for name, each in times_s.items()}
        texts = (f"{name} {medians_s[name]:.3f} s ({min(s):.3f} to {max(s):.3f})" for name, s in times_s.items())
        click.echo(f"{label}: {'; '.join(texts)}")
        return medians_s


PARTS = {"long-2": Bench.long_pair, "long-4": Bench.long_four, "tls": Bench.tls, "gigabit": Bench.gigabit}


def _entries(jobs: Sequence[Job], cell: Cell) -> dict[str, tuple[Job, Cell]]:
    return {each.contender.name: (each, cell) for each in jobs}


def _over_peers(
    label: str, ours: Contender, times_s: dict[str, float], gloo_target: float | None = None
) -> Iterator[Row]:
    for peer, name, target in ((GLOO, "Gloo", gloo_target), (OPEN_MPI, "Open MPI", None)):
        if peer.name in times_s:
            yield Row(f"{label}: {ours.name}, speed over {name}", times_s[peer.name] / times_s[ours.name], target)


def _describe(line: delay_line.DelayLine) -> None:
    settings = (
        f"{name} {' '.join(line.hosts[0].call(Path('/proc/sys/net/ipv4', name).read_text).split())}"
        for name in ("tcp_wmem", "tcp_rmem", "tcp_congestion_control")
    )
    click.echo(f"The delay line has an MTU of {delay_line.MTU_BYTES:,}, and the default {', '.join(settings)}")
    round_trip_s, one, many = line.measure_round_trip_s(), line.measure_rate(1), line.measure_rate(_CEILING_CONNECTIONS)
    click.echo(
        f"Its round trip is {round_trip_s * 1000:.1f} ms. One plain connection carries {one.bytes_per_s / MIB:,.0f} "
        f"MiB/s, and {_CEILING_CONNECTIONS} carry {many.bytes_per_s / MIB:,.0f} MiB/s. "
        f"Its own ceiling, at a whole core, is {many.bytes_per_cpu_s / MIB:,.0f} MiB/s"
    )


@contextlib.contextmanager
def _watched(line: delay_line.DelayLine) -> Iterator[None]:
    start_s, cpu_s, dropped = time.monotonic(), line.cpu_s(), line.dropped_packets()
    yield
    share, dropped = (line.cpu_s() - cpu_s) / (time.monotonic() - start_s), line.dropped_packets() - dropped
    click.echo(f"Meanwhile the delay line used {share:.1%} of a core, and dropped {dropped} packets")


@click.command("hosts")
@list_option("--part", "parts", click.Choice(list(PARTS)), PARTS, f"Of {', '.join(PARTS)}.")
@list_option(
    "--peer", "peers", click.Choice([GLOO.name, OPEN_MPI.name, "none"]), [GLOO.name, OPEN_MPI.name], "To compare with."
)
@click.option("--turns", type=click.IntRange(1), default=3, help="Turns of each contender.")
@click.option("--up-to", "nbytes_max", type=ByteSize(), default="128M", help="A smaller size only tries the parts out.")
def hosts_command(parts: list[str], peers: list[str], turns: int, nbytes_max: int) -> None:
    """Time all-reduces between hosts: at a round trip of 100 ms, with TLS, and at 1 Gbit/s. It needs root.

    Gloo and Open MPI send in clear. hcomm's ranks take other settings from the environment, as in HCOMM_CONNECTIONS=4.
    """
    if nbytes_max < SIZES[0]:
        raise click.BadParameter(f"must be at least {SIZES[0]}", param_hint="--up-to")
    bench = Bench(choose(["tcp"], peers)[1:], turns, nbytes_max)
    rows = [row for part in parts for row in PARTS[part](bench)]
    click.echo(f"\n{report.markdown_table(['all-reduce', 'measured', 'target', ''], [row.texts() for row in rows])}")
    click.echo("; ".join([speed.machine_text(), *sorted(bench.versions)]))
    judged = [row for row in rows if row.target is not None]
    caveat = ", but they are set for the full sizes" * (nbytes_max < SIZES[-1])
    click.echo(f"{sum(row.is_met for row in judged)} of {len(judged)} targets met{caveat}")
