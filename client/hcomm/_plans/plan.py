"""`Plan`: recording calls, compiling them at the first run, and replaying them."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, overload

import numpy as np

from hcomm._ops.arrays import as_output
from hcomm._ops.jobs import Job, Place, Recorder
from hcomm._plans import handoffs, steps
from hcomm._plans.claims import Claim
from hcomm._plans.recorded_operations import RecordedOperations
from hcomm._streams.interrupts import abort_interrupted
from hcomm._streams.queue import CallQueue
from hcomm._streams.stream import Stream, queue_of
from hcomm._streams.work import Work
from hcomm_proto.config.settings import checked_timeout
from hcomm_proto.dtypes import BYTE, Array
from hcomm_proto.errors import ClosedError, HcommError, InvalidArgumentError
from hcomm_proto.ipc.regions import Region, locate
from hcomm_proto.limits import PLAN_CALLS_MAX
from hcomm_proto.session import Lane, Reach, Session


class _Compiled(NamedTuple):
    """A plan that is ready to replay."""

    handoffs: list[handoffs.Handoff]
    scratch: Array
    used_helpers: frozenset[CallQueue]


class Plan(RecordedOperations):
    """Collectives on fixed arrays, recorded once and replayed with no checks. Get one from `Communicator.plan`.

    Each operation only records its call, and returns the array that `run` will fill. A recorded call must be complete,
    or it raises `InvalidArgumentError`: it takes no scalars, the `_v` calls need their counts or an `out` that shows
    them, and `out` may overlap the input only where the call runs in place.

    Every rank must record the same plan under the same tag. Small all-reduces that follow each other are fused into one
    call. The end of a `with` block closes the plan.
    """

    def __init__(
        self,
        tag: str,
        queue: CallQueue,
        scratch: Any,
        helpers: Sequence[Stream],
        forget: Callable[[], object],
    ) -> None:
        self._tag = tag
        session = queue.session
        self._place = Place(session.rank, session.size)
        self._queue = queue
        self._scratch = None if scratch is None else _checked_scratch(scratch, session)
        self._helpers = list(helpers)
        self._forget = forget
        self._recorded: list[steps.Recorded] = []
        self._compiled: _Compiled | None = None
        self._closed = False
        self._lock = threading.Lock()

    @property
    def tag(self) -> str:
        """The name that the plan was made with."""
        return self._tag

    @overload
    def run(self, stream: None = None, *, timeout: float | None = None) -> None: ...

    @overload
    def run(self, stream: Stream, *, timeout: float | None = None) -> Work[None]: ...

    def run(self, stream: Stream | None = None, *, timeout: float | None = None) -> Work[None] | None:
        """Replays the recorded calls in order. After the first run, no more can be recorded.

        Args:
            stream: The stream to queue the run on. With None, it blocks, and runs on the default stream.
            timeout: Seconds to wait for each call. None is the config's `timeout`.

        Returns:
            A `Work` if `stream` was given, and otherwise None.

        Raises:
            MismatchError: Ranks recorded different plans.
            InvalidArgumentError: The scratch is too small, `stream` is not suitable, or a plan that is running has this
                one's scratch or helper streams.
            ClosedError: The plan or its communicator is closed.
        """
        if stream is not None and not (isinstance(stream, Stream) and queue_of(stream).session is self._queue.session):
            raise InvalidArgumentError(f"stream={stream!r:.100} must be a stream of the plan's communicator")
        queue = queue_of(stream) if stream else self._queue
        try:
            queue.check_room()
            if any(queue_of(helper) is queue for helper in self._helpers):
                raise InvalidArgumentError(f"plan {self._tag!r} cannot run on one of its own helper streams")
            timeout_s, ready = checked_timeout(timeout), self._compiled or self._compile()
        except Exception as error:
            queue.refuse(f"plan {self._tag}", error)
            raise

        def replay(lane: Lane) -> None:
            claim = Claim(self, self._tag, ready.scratch, queue, ready.used_helpers)
            try:
                if complaint := claim.take():
                    lane.refuse(complaint)
                    raise InvalidArgumentError(complaint)
                refusal = None
                for handoff in ready.handoffs:
                    refusal = handoff(lane, timeout_s) or refusal
                if refusal:
                    raise refusal
            except BaseException as error:
                abort_interrupted(queue.abort, error, f"in plan {self._tag!r}", unless=HcommError)
                raise
            finally:
                claim.drop()

        if stream:
            return Work(queue.submit(replay))
        queue.run(replay)
        return None

    def close(self) -> None:
        """Frees the tag, the scratch and the hold on the arrays. Queued runs still finish. It is safe to repeat."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._recorded, self._compiled, self._scratch, self._helpers = [], None, None, []
                self._forget()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<hcomm.Plan {self._tag!r}, {'closed' if self._closed else f'{len(self._recorded)} calls'}>"

    def _check_open(self) -> None:
        self._queue.check_open()
        if self._closed:
            raise ClosedError(f"plan {self._tag!r} was closed")

    def _record(self, job: Job[Any]) -> Any:
        with self._lock:
            self._check_open()
            if self._compiled:
                raise InvalidArgumentError(f"plan {self._tag!r} has run, and takes no more calls; make another")
            if len(self._recorded) == PLAN_CALLS_MAX:
                raise InvalidArgumentError(f"a plan has at most {PLAN_CALLS_MAX} calls; split it")
            result = job(recorder := Recorder())
            call, parts = recorder.calls[-1]  # The plan's digest makes an exchange of counts needless.
            input_count = len(call.part_bytes(*self._place)[0])
            recorded = steps.Recorded(call, parts[:input_count], parts[input_count:])
            if self._scratch is not None and recorded.touches(self._scratch):
                raise InvalidArgumentError(f"an array overlaps the scratch of plan {self._tag!r}; keep them apart")
            self._recorded.append(recorded)
            return result

    def _compile(self) -> _Compiled:
        with self._lock:
            self._check_open()
            session, helpers = self._queue.session, [queue_of(helper) for helper in self._helpers]
            wire = steps.to_steps(
                self._tag, self._recorded, [each.name for each in self._helpers], session.round_bytes_max
            )
            sizes = [handoffs.staged_bytes(step, session) or 0 for step in wire]
            least_bytes = max(
                (size for size, step in zip(sizes, wire, strict=True) if len(step.members) > 1), default=0
            )
            most_bytes, scratch = 2 * session.segment_bytes, self._scratch
            if scratch is None:
                size_bytes = min(sum(size for size in sizes if size <= most_bytes), most_bytes)
                is_shared = session.reach is Reach.SHARED and size_bytes
                scratch = (
                    Region.create(size_bytes, discard=True).as_array() if is_shared else np.empty(size_bytes, BYTE)
                )
            elif len(scratch) < least_bytes:
                raise InvalidArgumentError(
                    f"plan {self._tag!r} needs {least_bytes} bytes of scratch, but has {len(scratch)}; "
                    "add up `scratch_bytes` from comm.explain for its calls"
                )
            usable = scratch[:most_bytes] if session.reach is Reach.NOTHING else scratch  # It travels in one message.
            used_helpers = frozenset(helpers[: max(steps.helper_streams_for(step.call) for step in wire)])
            self._compiled = self._compiled or _Compiled(
                handoffs.to_handoffs(wire, session, usable, helpers), usable, used_helpers
            )
            return self._compiled


def _checked_scratch(scratch: Any, session: Session) -> Array:
    array = as_output(scratch, "scratch")
    if not array.flags.c_contiguous or array.dtype.hasobject or (array.size and array.ctypes.data % 16):
        raise InvalidArgumentError("scratch must be a contiguous array that starts on a 16-byte boundary")
    if session.reach is Reach.SHARED and array.size and not locate(array):
        raise InvalidArgumentError("a separate daemon cannot reach this scratch; make it with comm.empty")
    return array.reshape(-1).view(BYTE)
