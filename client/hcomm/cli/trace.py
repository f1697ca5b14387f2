"""`hcomm trace`: every rank's flight recorder, in the Chrome trace format."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import click

from hcomm.cli.survey import Target, ask, target_options
from hcomm_proto.errors import NotFoundError, name_ranks, printable
from hcomm_proto.limits import RECORDS_MAX
from hcomm_proto.v1.status_pb2 import RankStatus


@click.command()
@target_options
@click.option("-o", "--output", type=click.File("w", atomic=True), default="hcomm-trace.json", help="- for stdout.")
def trace(daemon: str | None, pid: int | None, name: str | None, output: TextIO) -> None:
    """Write all ranks' recent collectives as one timeline, for Perfetto or chrome://tracing."""
    comms = ask(Target(daemon, pid, name), RECORDS_MAX)
    if not comms:
        raise NotFoundError("no communicator is open here; trace a job while it runs, or give --daemon")
    json.dump({"traceEvents": list(trace_events([status for ranks in comms for status in ranks]))}, output)
    for ranks in comms:
        if missing := [each.rank for each in ranks if not each.HasField("report")]:
            click.echo(f"hcomm: no record from {name_ranks(missing)} of {printable(ranks[0].comm_name)}", err=True)


def trace_events(statuses: Sequence[RankStatus]) -> Iterator[dict[str, Any]]:
    """A rank is a process, and a stream a thread. Times count from the earliest call, by each host's own clock."""
    starts_ns = (call.start_ns for each in statuses for stream in each.report.streams for call in stream.calls)
    origin_ns, thread_ids = min(starts_ns, default=0), itertools.count(len(statuses) + 1)
    for process_id, status in enumerate(statuses, 1):
        title = f"{status.comm_name} rank {status.rank} ({status.host_name}, pid {status.pid})"
        yield {"ph": "M", "name": "process_name", "pid": process_id, "args": {"name": title}}
        for stream in status.report.streams:
            place = {"pid": process_id, "tid": next(thread_ids)}
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": stream.name}}
            for call in stream.calls:
                details = {
                    "call": call.description,
                    "sequence": call.sequence,
                    "signature": call.signature.hex(),
                    "algorithm": call.algorithm,
                    "bytes": call.size_bytes,
                    "finished": bool(call.end_ns),
                }
                yield {
                    "ph": "X",
                    "name": call.description.partition("(")[0].partition(",")[0],
                    "cat": "hcomm",
                    **place,
                    "ts": (call.start_ns - origin_ns) / 1e3,
                    "dur": (call.end_ns - call.start_ns) / 1e3 if call.end_ns else stream.waited * 1e6,
                    "args": details if call.end_ns else details | {"waiting_for": list(stream.waiting_for)},
                }
