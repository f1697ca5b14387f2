"""`hcomm trace`: every rank's flight recorder, in the Chrome trace format."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import click

from hcomm.cli.survey import Target, ask, target_options
from hcomm_proto.errors import NotFoundError, name_ranks, printable
from hcomm_proto.limits import RECORDS_MAX
from hcomm_proto.v1.peer_pb2 import RankReport, TransferReport
from hcomm_proto.v1.status_pb2 import RankStatus, StatusRequest


@click.command()
@target_options
@click.option("-o", "--output", type=click.File("w", atomic=True), default="hcomm-trace.json", help="- for stdout.")
def trace(daemon: str | None, pid: int | None, name: str | None, output: TextIO) -> None:
    """Write all ranks' recent calls as one timeline, for Perfetto or chrome://tracing."""
    comms = ask(Target(daemon, pid, name), StatusRequest(latest_calls=RECORDS_MAX, latest_transfers=RECORDS_MAX))
    if not comms:
        raise NotFoundError("no communicator is open here; trace a job while it runs, or give --daemon")
    json.dump({"traceEvents": list(trace_events([status for ranks in comms for status in ranks]))}, output)
    for ranks in comms:
        if missing := [each.rank for each in ranks if not each.HasField("report")]:
            click.echo(f"hcomm: no record from {name_ranks(missing)} of {printable(ranks[0].comm_name)}", err=True)


def trace_events(statuses: Sequence[RankStatus]) -> Iterator[dict[str, Any]]:
    """A rank is a process, and a stream a thread. Times count from the earliest call, by each host's own clock."""
    starts_ns = [call.start_ns for each in statuses for stream in each.report.streams for call in stream.calls]
    starts_ns += [transfer.start_ns for each in statuses for transfer in _transfers(each.report)]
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
        for row in _rows(status.report):
            place = {"pid": process_id, "tid": next(thread_ids)}
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": "sends and receives"}}
            yield from (_transfer_event(transfer, status.report.time_ns, origin_ns) | place for transfer in row)


def _transfers(report: RankReport) -> list[TransferReport]:
    return [*report.ended_transfers, *report.unfinished_transfers]


def _rows(report: RankReport) -> list[list[TransferReport]]:
    """Spreads a rank's transfers over rows, since a viewer cannot show two that overlap in one thread."""
    rows: list[list[TransferReport]] = []
    for transfer in sorted(_transfers(report), key=lambda transfer: transfer.start_ns):
        if not (row := next((row for row in rows if 0 < row[-1].end_ns <= transfer.start_ns), [])):
            rows.append(row)
        row.append(transfer)
    return rows


def _transfer_event(transfer: TransferReport, now_ns: int, origin_ns: int) -> dict[str, Any]:
    details = {"call": transfer.description, "bytes": transfer.size_bytes, "finished": transfer.has_succeeded}
    return {
        "ph": "X",
        "name": transfer.description.partition(" (")[0],
        "cat": "hcomm",
        "ts": (transfer.start_ns - origin_ns) / 1e3,
        "dur": max((transfer.end_ns or now_ns) - transfer.start_ns, 0) / 1e3,
        "args": details if transfer.end_ns else details | {"waiting_for": list(transfer.waiting_for)},
    }
