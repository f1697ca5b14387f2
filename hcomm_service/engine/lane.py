"""The executor: runs one stream's collectives, on whichever thread calls it."""

import contextvars
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Literal, NoReturn, TypeVar

import numpy as np

from hcomm_proto.call import Call
from hcomm_proto.dtypes import BYTE, Array
from hcomm_proto.errors import HcommError, printable
from hcomm_proto.limits import PLAN_CALLS_MAX
from hcomm_proto.parts import Part
from hcomm_proto.session import Steps
from hcomm_proto.staging import StagedCall
from hcomm_proto.v1 import peer_pb2
from hcomm_service.engine.context import FIRST_STALL_REPORT_S, Context, Symptom, Trouble
from hcomm_service.engine.plan import (
    COPY,
    RECEIVE,
    RECEIVE_HEADER,
    RECEIVE_REDUCE,
    REDUCE,
    SEND,
    SEND_HEADER,
    Plan,
    Round,
    scratch_bytes,
)
from hcomm_service.engine.recorder import Record, new_recorder
from hcomm_service.links.frames import PREFIX, Header
from hcomm_service.links.group import LinkGroup
from hcomm_service.links.link import LinkClosedError

T = TypeVar("T")
# Each gives the offset of a segment, that of the next, and its parts. Outputs are ready when the next is asked for.
Segments = Iterator[tuple[int, int, list[Array]]]

PLANS_MAX = PLAN_CALLS_MAX + 256  # So that replaying a user's plan never compiles anything.
_BULK_BYTES = 2 << 20


class _StoppedError(Exception):
    """The call cannot go on. Without `trouble`, the verdict is already in."""

    def __init__(self, trouble: Trouble | None = None) -> None:
        self.trouble = trouble


class Lane:
    def __init__(self, stream: str, context: Context, group: LinkGroup) -> None:
        self.stream = stream
        self.running = threading.Lock()
        self.total_bytes = 0
        self._context = context
        self._group = group
        self._sequence = context.first_sequences.get(stream, 0)
        self._records = new_recorder()
        self._plans: dict[str, Plan] = {}
        self._scratch = np.empty(scratch_bytes(context.geometry), BYTE)
        self._failure: HcommError | None = None
        self._failed = threading.Event()
        self._timeout_s: float | None = None
        self._awaited_peer: int | None = None
        self._reported: tuple[Record | None, float] = None, 0.0
        # The caller's np.seterr must not turn an overflow into a warning or an exception on one rank alone.
        self._quiet_arithmetic = contextvars.Context()
        self._quiet_arithmetic.run(np.seterr, all="ignore")

    def run(self, call: Call, parts: list[Array], timeout_s: float | None, segments: Segments | None = None) -> None:
        """Runs `call` on `parts`, or else on `segments`."""
        with self.running:
            if self._failure:
                self._raise_failure(call)
            record = Record(self._sequence, call, time.monotonic_ns())
            try:
                self._records.append(record)
                self._timeout_s = timeout_s
                plan = self._plans.get(call.plan_key) or self._prepare(call)
                record.algorithm = plan.algorithm
                record.size_bytes = plan.size_bytes
                self.total_bytes += plan.size_bytes
                prefix = PREFIX.pack(self._context.epoch, self._group.lane_id, self._sequence, call.signature)
                if segments is None:
                    self._quiet_arithmetic.run(self._run_span, plan, prefix, parts, 0, plan.length)
                else:
                    item_bytes = plan.dtype.itemsize
                    for start_bytes, stop_bytes, parts in segments:
                        start, stop = start_bytes // item_bytes, min(stop_bytes // item_bytes, plan.length)
                        self._quiet_arithmetic.run(self._run_span, plan, prefix, parts, start, stop)
                if not call.preamble_of:
                    self._sequence += 1
                record.end_ns = time.monotonic_ns()
            except BaseException as error:
                self._stop(call, error)

    def run_indirect(self, call: Call, parts: Sequence[Part], timeout_s: float | None) -> None:
        staged = StagedCall(call, self._context.geometry, self._staging)

        def segments() -> Segments:
            for offset_bytes in staged.offsets:
                segment = staged.segment(offset_bytes)
                staged.copy_in(offset_bytes, segment, parts)
                yield offset_bytes, offset_bytes + staged.offsets.step, segment.parts
                staged.copy_out(offset_bytes, segment, parts)

        self.run(call, [], timeout_s, segments())

    def run_steps(self, steps: Steps, timeout_s: float | None) -> None:
        for call, parts in steps.calls:
            self.run(call, parts, timeout_s)

    def refuse(self, description: str) -> None:
        with self.running:
            now_ns = time.monotonic_ns()
            self._records.append(Record(self._sequence, printable(description), now_ns, now_ns))
            self._sequence += 1

    def fail(self, error: HcommError) -> None:
        """From any thread."""
        self._failure = error
        self._failed.set()
        self._group.wake()

    def report(self, *, sequence: int | None = None, latest_calls: int = 0) -> peer_pb2.StreamReport:
        """From any thread."""
        records = list(self._records.copy())
        peer = self._awaited_peer
        running = records[-1] if records and not records[-1].end_ns else None
        to_wall_clock_ns = time.time_ns() - time.monotonic_ns()
        chosen = [record for record in records if record.sequence == sequence]
        return peer_pb2.StreamReport(
            name=self.stream,
            started=records[-1].sequence + 1 if records else self._sequence,
            finished=self._sequence,
            waiting_for=[] if peer is None or not running else [peer],
            waited=(time.monotonic_ns() - running.start_ns) / 1e9 if running else 0,
            calls=[
                record.to_proto(to_wall_clock_ns) for record in chosen or records[max(len(records) - latest_calls, 0) :]
            ],
        )

    def free_buffers(self) -> None:
        """Users may hold on to a communicator long after it has ended."""
        self._plans.clear()
        self._scratch = np.empty(0, BYTE)
        self.__dict__.pop("_staging", None)

    @cached_property
    def _staging(self) -> Array:
        return np.empty(self._context.geometry.staging_bytes, BYTE)

    def _prepare(self, call: Call) -> Plan:
        plan = Plan(call, self._context.layout, self._context.geometry, self._scratch)
        missing = [peer for peer in plan.peers if not self._group.link(peer)]  # All are dialled at once.
        for peer in missing:
            self._wait(partial(self._group.link, peer), peer, reading=False)
        plan.bind({peer: self._group.links[peer].kind for peer in plan.peers})
        if len(self._plans) == PLANS_MAX:
            del self._plans[next(iter(self._plans))]
        self._plans[call.plan_key] = plan
        return plan

    def _run_span(self, plan: Plan, prefix: bytes, parts: list[Array], start: int, stop: int) -> None:
        """`parts` begin at element `start` of the call's."""
        if plan.first_round.slices is None:
            self._run_round(plan, plan.first_round, prefix, parts)
        else:
            for offset in range(start, max(stop, 1), plan.window):
                if self._failure:
                    raise _StoppedError
                round_, shift = plan.round_at(offset), offset - start
                blocks = [parts[part][shift + first : shift + last] for part, first, last in round_.slices or ()]
                self._run_round(plan, round_, prefix, blocks + round_.scratch)
        while self._group.backlog:
            link = next(iter(self._group.backlog))
            if not link.flush():
                self._wait(link.flush, link.peer, reading=False)
        for finish in plan.finishers:
            finish(parts[-1])

    def _run_round(self, plan: Plan, round_: Round, prefix: bytes, blocks: list[Array]) -> None:
        links = self._group.links
        for action, peer, tail, size_bytes, target, left, right, mode in round_.instructions:
            if action == SEND or action == SEND_HEADER:  # noqa: SIM109
                link, payload = links[peer], blocks[left] if size_bytes else None
                if not link.try_send(prefix + tail, payload, mode):
                    self._wait(partial(link.try_send, prefix + tail, payload, mode), peer, reading=False)
            elif action == COPY:
                blocks[target][...] = blocks[left]
            elif action == REDUCE:
                plan.kernel(blocks[left], blocks[right], out=blocks[target])
            else:
                link = links[peer]
                # The frame tends to be a moment away, and getting ready to wait takes longer than that.
                for _ in self._group.first_attempts:
                    if header := link.peek(size_bytes):
                        break
                else:
                    header = self._wait(partial(link.peek, size_bytes), peer)
                if header != prefix + tail:
                    self._refuse_frame(peer, Header.parse(header), Header.parse(prefix + tail))
                if action == RECEIVE:
                    if not link.read_into(blocks[target]):
                        self._wait(partial(link.read_into, blocks[target]), peer)
                    continue
                if action != RECEIVE_HEADER:
                    received = link.view(plan.dtype, size_bytes)
                    if received is None:
                        received = self._wait(partial(link.view, plan.dtype, size_bytes), peer)
                    if action == RECEIVE_REDUCE:
                        plan.kernel(blocks[left], received, out=blocks[target])
                    else:
                        plan.kernel(received, blocks[left], out=blocks[target])
                link.release()

    def _wait(self, attempt: Callable[[], T | Literal[False] | None], peer: int, *, reading: bool = True) -> T:
        self._awaited_peer = peer
        link = self._group.links.get(peer)
        bulk = link is not None and link.kind == "tcp" and self._records[-1].size_bytes > _BULK_BYTES
        result = self._group.wait(
            attempt, (link,) if link else (), self._check_waiting, reading=reading, spin=bool(link), bulk=bulk
        )
        self._awaited_peer = None
        return result

    def _check_waiting(self) -> float:
        """Raises if the call must end, reports a stall, and gives the seconds until either is next due."""
        if self._failure:
            raise _StoppedError
        record = self._records[-1]
        waited_s = (time.monotonic_ns() - record.start_ns) / 1e9
        timeout_s = self._timeout_s or self._context.timeout_s
        if waited_s >= timeout_s:
            raise _StoppedError(self._trouble(Symptom.TIMEOUT, self._awaited_peer, waited_s=timeout_s))
        report_s = self._reported[1] if self._reported[0] is record else FIRST_STALL_REPORT_S
        if waited_s >= report_s:
            self._context.report(self._trouble(Symptom.STALL, self._awaited_peer, waited_s=waited_s))
            report_s = self._context.next_stall_report_s(waited_s)
            self._reported = record, report_s
        return min(timeout_s, report_s) - waited_s

    def _refuse_frame(self, peer: int, found: Header, expected: Header) -> NoReturn:
        rank = self._context.geometry.rank
        if found.sequence != expected.sequence:
            detail = f"rank {peer} sent data of call {found.sequence} to rank {rank}, in call {expected.sequence}"
        elif found.signature == expected.signature and found.whole_bytes != expected.whole_bytes:
            detail = f"rank {peer} sends {found.whole_bytes} bytes to rank {rank}, which expects {expected.whole_bytes}"
        else:
            detail = f"rank {peer} sent rank {rank} a frame that does not belong to its call"
        sequence = min(found.sequence, expected.sequence)
        raise _StoppedError(
            Trouble(Symptom.MISMATCH, str(self._records[-1].call), peer, self.stream, sequence, detail=detail)
        )

    def _trouble(self, symptom: Symptom, peer: int | None, *, waited_s: float = 0.0, detail: str = "") -> Trouble:
        return Trouble(symptom, str(self._records[-1].call), peer, self.stream, self._sequence, waited_s, detail)

    def _stop(self, call: Call, error: BaseException) -> NoReturn:
        try:
            if isinstance(error, LinkClosedError):
                self._context.report(self._trouble(Symptom.LINK_CLOSED, error.peer, detail=str(error)))
            elif not isinstance(error, _StoppedError):
                self._context.report(Trouble(Symptom.INTERRUPT, str(call), None, detail=repr(error)))
            elif error.trouble:
                self._context.report(error.trouble)
            self._failed.wait()
        finally:
            self._group.poison()
        if isinstance(error, LinkClosedError | _StoppedError):
            self._raise_failure(call)
        raise error

    def _raise_failure(self, call: Call) -> NoReturn:
        assert self._failure is not None
        where = f"rank {self._context.geometry.rank} was in {call}, call {self._sequence} of stream {self.stream!r}"
        raise type(self._failure)(f"{self._failure}\n({where})", self._failure.ranks) from None
