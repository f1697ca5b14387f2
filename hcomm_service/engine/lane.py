"""One stream's collectives: the Python half, with the cache of programs, the status reports and the errors.

The compiled half, which moves the data, is executor.pyx. When a call cannot go on, the lane reports the symptom to the
control plane and waits for the *verdict*: the error that the communicator fails with.
"""

import itertools
import threading
import time
import weakref
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple, NoReturn

from hcomm_proto.collective.buffers import private_buffer
from hcomm_proto.collective.call import SIGNATURE_BYTES, Call
from hcomm_proto.collective.parts import Part
from hcomm_proto.collective.staging import StagedCall
from hcomm_proto.dtypes import Array
from hcomm_proto.errors import HcommError, printable
from hcomm_proto.limits import PLAN_CALLS_MAX
from hcomm_proto.resources import shortage_behind
from hcomm_proto.v1 import peer_pb2
from hcomm_service.engine.compiler import Compiler, scratch_bytes
from hcomm_service.engine.context import Context, Symptom, Trouble
from hcomm_service.engine.executor import Executor
from hcomm_service.engine.program import Program
from hcomm_service.engine.stalls import Wait, list_lane, waited_since_s
from hcomm_service.links.frames import Header
from hcomm_service.links.group import LinkGroup
from hcomm_service.links.link import LinkClosedError

PROGRAMS_MAX = PLAN_CALLS_MAX + 256  # So that replaying a user's plan never compiles anything.
# Ranks that all refused a call are in step, whatever their reasons.
_REFUSED_SIGNATURE = bytes(SIGNATURE_BYTES)


class _StoppedError(Exception):
    """The call cannot go on. Without `trouble`, the verdict is already in."""

    def __init__(self, trouble: Trouble | None = None) -> None:
        self.trouble = trouble


class _Described(NamedTuple):
    """What the flight recorder's serial number stands for. A call that was refused has only its description."""

    call: Call | str
    algorithm: str = ""
    size_bytes: int = 0


class _Record(NamedTuple):
    """One entry of the flight recorder. `end_ns` is 0 while the call is running."""

    sequence: int
    serial: int
    start_ns: int
    end_ns: int


class Lane(Executor):
    """Runs the collectives of one stream, one at a time, on the thread that calls it."""

    def __init__(self, stream: str, context: Context, group: LinkGroup) -> None:
        scratch = private_buffer(scratch_bytes(context.geometry))
        super().__init__(group, scratch, context.first_sequences.get(stream, 0), context.timeout_s)
        self.stream = stream
        self._context = context
        self._compiler = Compiler(context.layout, context.geometry)
        self._programs: dict[tuple[bytes, str], Program] = {}
        self._serials = itertools.count(1)
        self._described: dict[int, _Described] = {}
        # Callers keep programs too, and may run them again.
        self._live_programs: weakref.WeakValueDictionary[int, Program] = weakref.WeakValueDictionary()
        self._preparing = threading.RLock()
        self._failure: HcommError | None = None
        self._failed = threading.Event()
        list_lane(self, context)

    def prepare(self, call: Call) -> Program:
        key = call.signature, call.plan_key
        if program := self._programs.get(key):
            return program
        with self._preparing:
            try:
                program = self._compiler.compile(call, self)
            except BaseException as error:  # Peers must not be left waiting for the call.
                self.stop(call, error, False)
            program.serial = self._describe(_Described(call, program.algorithm, program.size_bytes))
            if len(self._programs) >= PROGRAMS_MAX:
                del self._programs[next(iter(self._programs))]
            self._programs[key] = self._live_programs[program.serial] = program
        return program

    def run_indirect(self, call: Call, parts: Sequence[Part], timeout_s: float | None) -> None:
        try:
            staged = StagedCall(call, self._context.geometry, self._staging)
        except MemoryError as error:  # Peers must not be left waiting for the call.
            self.stop(call, error, False)
        self.run_segments(call, (segment.span for segment in staged.segments_of(parts)), timeout_s)

    def refuse(self, description: str) -> None:
        with self._preparing:
            serial = self._describe(_Described(printable(description)))
        self.record_refusal(serial)

    def interrupted(self, description: str, error: BaseException) -> None:
        """Ends this rank, so that no peer is left waiting for the call. A shortage only breaks the communicator."""
        shortage = shortage_behind(error)
        self._context.report(Trouble(Symptom.INTERRUPT, description, None, detail=repr(error), shortage=shortage))

    def fail(self, error: HcommError) -> None:
        """Ends the running call and every later one with `error`. Any thread may call this."""
        self._failure = error
        self._failed.set()
        self.stop_calls()

    def report(self, *, sequence: int | None = None, latest_calls: int = 0) -> peer_pb2.StreamReport:
        """Describes how far this stream has got, for status and diagnosis. Any thread may call this."""
        described, finished, records, peer = self._described, self.sequence, self._records(), self.awaited_peer
        running = records[-1] if records and not records[-1].end_ns else None
        if records:  # The lane's thread may have gone on meanwhile, and this goes with the records.
            is_counted = not running and not _is_preamble(described.get(records[-1].serial))
            finished = records[-1].sequence + is_counted
        to_wall_clock_ns = time.time_ns() - time.monotonic_ns()
        chosen = [record for record in records if record.sequence == sequence]
        return peer_pb2.StreamReport(
            name=self.stream,
            started=records[-1].sequence + 1 if records else finished,
            finished=finished,
            waiting_for=[peer] if running and peer >= 0 else [],
            waited=waited_since_s(running.start_ns) if running else 0,
            calls=[
                _to_proto(record, what, to_wall_clock_ns)
                for record in chosen or records[max(len(records) - latest_calls, 0) :]
                if (what := described.get(record.serial))
            ],
        )

    def longest_wait(self) -> Wait | None:
        """Returns the running call, or None if there is none. Any thread may call this."""
        if not self.is_running or not (records := self._records()) or records[-1].end_ns:
            return None
        record, peer = records[-1], self.awaited_peer
        call = str(self._described[record.serial].call)
        stall = Trouble(Symptom.STALL, call, peer, self.stream, record.sequence) if peer >= 0 else None
        return Wait(record.start_ns, stall)

    def free_buffers(self) -> None:
        """Frees the lane's memory now, since users may hold on to a communicator long after it has ended."""
        super().free_buffers()
        self._programs.clear()
        self.__dict__.pop("_staging", None)

    # The executor calls the next four, on the thread that runs the call.

    def await_link(self, peer: int) -> None:
        self.group.wait(partial(self.group.link, peer), (), self.check_waiting, spin=False)

    def check_waiting(self) -> float:
        """Raises if the call must end, and otherwise gives the seconds until it times out."""
        if self._failure:
            raise _StoppedError
        left_s = self.timeout_s - waited_since_s(self._records()[-1].start_ns)
        if left_s <= 0:
            raise _StoppedError(self._trouble(Symptom.TIMEOUT, self.awaited_peer, waited_s=self.timeout_s))
        return left_s

    def refuse_frame(self, peer: int, found_header: bytes, expected_header: bytes) -> NoReturn:
        found, expected, rank = Header.parse(found_header), Header.parse(expected_header), self._context.geometry.rank
        if found.sequence != expected.sequence:
            detail = f"rank {peer} sent data of call {found.sequence} to rank {rank}, in call {expected.sequence}"
        elif found.signature == expected.signature and found.whole_bytes != expected.whole_bytes:
            detail = f"rank {peer} sends {found.whole_bytes} bytes to rank {rank}, which expects {expected.whole_bytes}"
        else:
            detail = f"rank {peer} sent rank {rank} a frame that does not belong to its call"
        sequence = min(found.sequence, expected.sequence)
        raise _StoppedError(Trouble(Symptom.MISMATCH, self._running_call(), peer, self.stream, sequence, detail=detail))

    def stop(self, call: Call, error: BaseException | None, has_started: bool) -> NoReturn:
        """Reports what stopped a call, and raises the verdict. `error` is None if that was already in."""
        try:
            if isinstance(error, LinkClosedError):
                self._context.report(self._trouble(Symptom.LINK_CLOSED, error.peer, detail=str(error)))
            elif isinstance(error, _StoppedError):
                if error.trouble:
                    self._context.report(error.trouble)
            elif error is not None:
                self.interrupted(str(call), error)
            self._failed.wait()
        finally:
            if has_started:
                self.stop_calls()  # A second Ctrl-C may have come before the verdict.
                self.group.poison()
        if error is not None and not isinstance(error, LinkClosedError | _StoppedError) and not shortage_behind(error):
            raise error
        assert self._failure is not None
        where = f"rank {self._context.geometry.rank} was in {call}, call {self.sequence} of stream {self.stream!r}"
        raise self._failure.with_message(f"{self._failure}\n({where})") from None

    @cached_property
    def _staging(self) -> Array:
        return private_buffer(self._context.geometry.staging_bytes)

    def _describe(self, what: _Described) -> int:
        if len(self._described) >= len(self._live_programs) + PROGRAMS_MAX:
            needed = {*self._live_programs, *(record.serial for record in self._records())}
            self._described = {serial: known for serial, known in self._described.items() if serial in needed}
        serial = next(self._serials)
        self._described[serial] = what
        return serial

    def _records(self) -> list[_Record]:
        return list(map(_Record._make, self.recorder.latest()))

    def _running_call(self) -> str:
        return str(self._described[self._records()[-1].serial].call)

    def _trouble(self, symptom: Symptom, peer: int, *, waited_s: float = 0.0, detail: str = "") -> Trouble:
        return Trouble(symptom, self._running_call(), peer, self.stream, self.sequence, waited_s, detail)


def _is_preamble(what: _Described | None) -> bool:
    return bool(what and isinstance(what.call, Call) and what.call.preamble_of)


def _to_proto(record: _Record, what: _Described, to_wall_clock_ns: int) -> peer_pb2.CallRecord:
    return peer_pb2.CallRecord(
        sequence=record.sequence,
        signature=what.call.signature if isinstance(what.call, Call) else _REFUSED_SIGNATURE,
        description=str(what.call),
        algorithm=what.algorithm,
        size_bytes=what.size_bytes,
        start_ns=record.start_ns + to_wall_clock_ns,
        end_ns=record.end_ns and record.end_ns + to_wall_clock_ns,
    )
