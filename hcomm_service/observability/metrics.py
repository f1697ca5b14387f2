"""A separate daemon's Prometheus metrics. They are gathered when scraped, so they add no work to a call."""

import collections
import io
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hcomm_proto.errors import ConnectError
from hcomm_proto.limits import HANDSHAKE_S
from hcomm_proto.net.address import Address
from hcomm_proto.net.tls import Tls
from hcomm_service.membership.member import Member
from hcomm_service.membership.registry import Registry
from hcomm_service.net.dialing import reason_of

# How many scrapes may be open at once. Beyond that, the oldest is closed.
SCRAPES_MAX = 16
REQUEST_BYTES_MAX = 16 << 10
_RANK_LABELS = ["communicator", "rank"]
_STREAM_LABELS = [*_RANK_LABELS, "stream"]


class _DaemonCollector(Collector):
    """Reads the metrics from the daemon's members, on the scraping thread."""

    def __init__(self, registry: Registry, failure_counts: collections.Counter[str]) -> None:
        self._registry = registry
        self._failure_counts = failure_counts

    def collect(self) -> Iterator[Metric]:
        # Two jobs may use one name, and a series must not appear twice: the later one shows.
        members = {(m.peers.membership.name, str(m.peers.rank)): m for m in self._registry.members}
        yield GaugeMetricFamily("hcomm_communicators", "Ranks that this daemon hosts.", len(self._registry.members))
        failures = CounterMetricFamily("hcomm_failures", "Communicators that broke here.", labels=["error"])
        for name, count in self._failure_counts.copy().items():
            failures.add_metric([name], count)
        links = GaugeMetricFamily("hcomm_links", "Open links.", labels=[*_RANK_LABELS, "kind"])
        retries = CounterMetricFamily("hcomm_retries", "Connections replaced.", labels=[*_RANK_LABELS, "kind"])
        started = CounterMetricFamily("hcomm_calls_started", "Collectives begun.", labels=_STREAM_LABELS)
        finished = CounterMetricFamily("hcomm_calls_finished", "Collectives ended.", labels=_STREAM_LABELS)
        sizes = CounterMetricFamily("hcomm_call_bytes", "Sizes of the collectives begun.", labels=_STREAM_LABELS)
        age = GaugeMetricFamily("hcomm_running_call_seconds", "Age of the running collective.", labels=_STREAM_LABELS)
        for place, member in members.items():
            kinds = collections.Counter(link.kind for g in member.engine.groups for link in g.links.copy().values())
            for kind, count in kinds.items():
                links.add_metric([*place, kind], count)
            for kind in ("control", "tcp", "grpc"):
                retries.add_metric([*place, kind], member.broker.reconnections.counts[kind])
            for lane in member.engine.lanes:
                report, labels = lane.report(), [*place, lane.stream]
                started.add_metric(labels, report.started)
                finished.add_metric(labels, report.finished)
                sizes.add_metric(labels, lane.total_bytes)
                age.add_metric(labels, report.waited)
        yield from (failures, links, retries, started, finished, sizes, age)
        yield from _transfer_metrics(members)


def _transfer_metrics(members: dict[tuple[str, str], Member]) -> Iterator[Metric]:
    labels = [*_RANK_LABELS, "direction"]
    counts = CounterMetricFamily("hcomm_transfers", "Sends and receives that succeeded.", labels=labels)
    sizes = CounterMetricFamily("hcomm_transfer_bytes", "Sizes of those sends and receives.", labels=labels)
    unfinished = GaugeMetricFamily("hcomm_unfinished_transfers", "Sends and receives under way.", labels=_RANK_LABELS)
    age = GaugeMetricFamily("hcomm_oldest_transfer_seconds", "Age of the oldest of those.", labels=_RANK_LABELS)
    for place, member in members.items():
        if mailbox := member.engine.started_mailbox:
            for index, direction in enumerate(("recv", "send")):
                counts.add_metric([*place, direction], mailbox.recorder.counts[index])
                sizes.add_metric([*place, direction], mailbox.recorder.total_bytes[index])
            unfinished.add_metric(place, mailbox.unfinished_count)
            age.add_metric(place, oldest.waited if (oldest := mailbox.report()) else 0)
    yield from (counts, sizes, unfinished, age)


class _QuietHandler(WSGIRequestHandler):
    """Limits the size of a request, and does not log it."""

    raw_requestline: bytes

    def parse_request(self) -> bool:
        # The standard library would keep up to 100 lines of 64 KiB.
        headers = b""
        while (line := self.rfile.readline(REQUEST_BYTES_MAX)).strip() and len(headers) < REQUEST_BYTES_MAX:
            headers += line
        if len(self.raw_requestline) + len(headers) >= REQUEST_BYTES_MAX:
            return False
        self.rfile.close()
        self.rfile = io.BytesIO(headers)
        return super().parse_request()

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(ThreadingMixIn, WSGIServer):
    """An HTTP server that limits the number of its callers and their time.

    prometheus_client's own server waits for ever on any number of callers, and with TLS one silent caller stops it.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, address: Address, tls: Tls | None) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self._context = tls.ssl_context(server_side=True) if tls else None
        self._deadlines_s: dict[socket.socket, float] = {}  # Oldest first.
        super().__init__(address, _QuietHandler)

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's would look the host's name up.
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, caller = self.socket.accept()
        if self._context:
            connection = self._context.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        self._deadlines_s[connection] = time.monotonic() + HANDSHAKE_S
        return connection, caller

    def service_actions(self) -> None:
        for connection, deadline_s in list(self._deadlines_s.items()):
            if len(self._deadlines_s) > SCRAPES_MAX or deadline_s < time.monotonic():
                del self._deadlines_s[connection]
                with suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)  # SSLSocket's own would turn TLS off first.

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # Logging those would let any caller fill the log.
            super().handle_error(request, client_address)


@contextmanager
def serving(
    registry: Registry, failure_counts: collections.Counter[str], address: Address, tls: Tls | None
) -> Iterator[str]:
    """Serves metrics on a thread of its own, and yields their URL. `failure_counts` is by the error's type name."""
    collectors = prometheus_client.CollectorRegistry()
    collectors.register(_DaemonCollector(registry, failure_counts))
    prometheus_client.ProcessCollector(registry=collectors)
    try:
        server = _Server(address, tls)
    except OSError as error:
        raise ConnectError(f"cannot serve metrics on {address}: {reason_of(error)}; choose another port") from None
    server.set_app(prometheus_client.make_wsgi_app(collectors))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"{'https' if tls else 'http'}://{Address(address.host, server.server_port)}/metrics"
    finally:
        server.shutdown()
        server.server_close()
