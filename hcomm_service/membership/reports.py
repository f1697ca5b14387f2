"""What a rank says about itself: to other ranks, to `hcomm status`, and to `Communicator.describe`."""

import time
from typing import Any

from hcomm_proto.errors import SuspendedError, printable
from hcomm_proto.v1.peer_pb2 import InspectRequest, RankReport
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.engine.engine import Engine
from hcomm_service.links.striped import StripedLink
from hcomm_service.membership import client_threads


def inspect(peers: Peers, engine: Engine, request: InspectRequest) -> RankReport:
    """Reports what this rank is doing, for diagnosis and for `hcomm status`."""
    if request.HasField("stream"):
        reports = [lane.report(sequence=request.sequence) for lane in engine.lanes if lane.stream == request.stream]
    else:
        reports = [lane.report(latest_calls=request.latest_calls) for lane in engine.lanes]
    mailbox, failure = engine.started_mailbox, engine.failure
    report = RankReport(
        rank=peers.rank,
        streams=reports,
        transfer=mailbox.report() if mailbox else None,
        error=printable(str(failure), keep="\n") if failure else None,
        is_suspended=isinstance(failure, SuspendedError),
        threads=client_threads.report(peers, engine, with_stacks=request.stacks) if request.threads else None,
        time_ns=time.time_ns(),
    )
    if mailbox and request.latest_transfers:
        report.unfinished_transfers.extend(mailbox.report_unfinished(request.latest_transfers))
        report.unfinished_transfer_count = mailbox.unfinished_count
        report.ended_transfers.extend(mailbox.report_ended(request.latest_transfers))
    return report


def describe(peers: Peers, engine: Engine, retries: dict[str, int]) -> dict[str, Any]:
    """What `Communicator.describe` returns."""
    membership, geometry = peers.membership, engine.context.geometry
    streams, carried_over = inspect(peers, engine, InspectRequest()).streams, engine.context.first_sequences
    links = [link for group in engine.groups for link in group.links.copy().values()]
    return {
        "name": membership.name,
        "rank": peers.rank,
        "size": peers.size,
        "epoch": membership.epoch,
        "ranks": peers.describe(),
        "local_ranks": list(peers.local_ranks),
        "links": {peer: link.kind for group in engine.groups for peer, link in sorted(group.links.copy().items())},
        "connections": max((len(link.stripes) for link in links if isinstance(link, StripedLink)), default=1),
        "round_trip": peers.round_trip_s,
        "has_long_links": peers.has_long_links,
        "retries": dict(retries),
        "buffer_size": peers.settings.buffer_size,
        "segment_bytes": geometry.segment_bytes,
        "streams": {name: {"started": count, "finished": count} for name, count in carried_over.items()}
        | {stream.name: {"started": stream.started, "finished": stream.finished} for stream in streams},
        "error": str(engine.failure) if engine.failure else None,
    }
