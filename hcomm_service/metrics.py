"""A separate daemon's Prometheus metrics. They are read when scraped, and cost a call nothing."""

import collections
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hcomm_proto.address import Address
from hcomm_proto.errors import ConnectError
from hcomm_proto.tls import CA_FILE, CERTIFICATE_FILE, KEY_FILE, Tls
from hcomm_service.control.dialing import reason_of
from hcomm_service.daemon import Daemon

_RANK_LABELS = ["communicator", "rank"]
_STREAM_LABELS = [*_RANK_LABELS, "stream"]


class _DaemonCollector(Collector):
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon

    def collect(self) -> Iterator[Metric]:
        # Two jobs may use one name, and a series must not appear twice: the later one shows.
        members = {(m.peers.membership.name, str(m.peers.rank)): m for m in self._daemon.seats.members}
        yield GaugeMetricFamily("hcomm_communicators", "Ranks that this daemon hosts.", len(self._daemon.seats.members))
        failures = CounterMetricFamily("hcomm_failures", "Communicators that broke here.", labels=["error"])
        for name, count in self._daemon.failure_counts.copy().items():
            failures.add_metric([name], count)
        links = GaugeMetricFamily("hcomm_links", "Open links.", labels=[*_RANK_LABELS, "kind"])
        started = CounterMetricFamily("hcomm_calls_started", "Collectives begun.", labels=_STREAM_LABELS)
        finished = CounterMetricFamily("hcomm_calls_finished", "Collectives ended.", labels=_STREAM_LABELS)
        sizes = CounterMetricFamily("hcomm_call_bytes", "Sizes of the collectives begun.", labels=_STREAM_LABELS)
        age = GaugeMetricFamily("hcomm_running_call_seconds", "Age of the running collective.", labels=_STREAM_LABELS)
        for place, member in members.items():
            kinds = collections.Counter(link.kind for g in member.engine.groups for link in g.links.copy().values())
            for kind, count in kinds.items():
                links.add_metric([*place, kind], count)
            for lane in member.engine.lanes:
                report, labels = lane.report(), [*place, lane.stream]
                started.add_metric(labels, report.started)
                finished.add_metric(labels, report.finished)
                sizes.add_metric(labels, lane.total_bytes)
                age.add_metric(labels, report.waited)
        yield from (failures, links, started, finished, sizes, age)


@contextmanager
def serving(daemon: Daemon, address: Address, tls: Tls | None) -> Iterator[str]:
    """Gives the URL."""
    files = {"certfile": CERTIFICATE_FILE, "keyfile": KEY_FILE, "client_cafile": CA_FILE}
    paths: dict[str, Any] = {option: str(tls.directory / name) for option, name in files.items()} if tls else {}
    registry = prometheus_client.CollectorRegistry()
    registry.register(_DaemonCollector(daemon))
    prometheus_client.ProcessCollector(registry=registry)
    try:
        server, _ = prometheus_client.start_http_server(
            address.port, address.host, registry, client_auth_required=bool(tls), **paths
        )
    except OSError as error:
        raise ConnectError(f"cannot serve metrics on {address}: {reason_of(error)}; choose another port") from None
    try:
        yield f"{'https' if tls else 'http'}://{Address(address.host, server.server_port)}/metrics"
    finally:
        server.shutdown()
        server.server_close()
