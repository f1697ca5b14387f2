"""Groups a plan's steps into hand-offs, each of which passes several steps to the daemon at once.

Arrays that the daemon cannot reach, and fused calls, are staged: copied through the plan's scratch. The grouping
depends on this rank's arrays, so ranks may differ in it.
"""

import concurrent.futures
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hcomm._ops.jobs import job
from hcomm._ops.outputs import is_buffered, rounding_tolerance, store
from hcomm._plans.steps import Footprint, Step, aligned, helper_streams_for
from hcomm._streams.interrupts import abort_interrupted
from hcomm._streams.queue import CallQueue
from hcomm_proto.collective.parts import Part, StridedPart, read_part, write_part
from hcomm_proto.collective.replay import CopyList
from hcomm_proto.dtypes import Array
from hcomm_proto.errors import HcommError, InvalidArgumentError
from hcomm_proto.ipc.regions import locate
from hcomm_proto.ops import SINGLE_PART_OPS
from hcomm_proto.session import Lane, Reach, Session, Steps

# A hand-off that cannot store its result returns the error. The plan raises it only at its end, since other ranks are
# waiting for the later steps.
Handoff = Callable[[Lane, float | None], InvalidArgumentError | None]

# These bound the message that describes a hand-off to a daemon over gRPC.
_STEPS_PER_HANDOFF_MAX = 128
PLACEMENTS_MAX = 1024


def staged_bytes(step: Step, session: Session) -> int | None:
    """The scratch that a step takes: 0 if the daemon reaches its arrays, and None if it must run by itself."""
    parts = [part for member in step.members for part in (*member.inputs, *member.outputs)]
    if len(step.members) == 1 and all(_is_reached(part, session.reach) for part in parts):
        return 0
    if len(step.members) == 1 and session.reach is Reach.EVERYTHING:
        return None
    input_bytes, output_bytes = step.call.part_bytes(session.rank, session.size)
    if step.call.op in SINGLE_PART_OPS:
        return aligned(max(input_bytes + output_bytes))
    return sum(map(aligned, input_bytes + output_bytes))


def to_handoffs(steps: Sequence[Step], session: Session, scratch: Array, helpers: Sequence[CallQueue]) -> list[Handoff]:
    """As few hand-offs as run `steps` in order. `scratch` must have room for any fused step."""
    handoffs: list[Handoff] = []
    batch: _Batch | None = None
    for step in steps:
        size_bytes, used_helpers = staged_bytes(step, session), helpers[: helper_streams_for(step.call)]
        parts = [*step.members[0].inputs, *step.members[0].outputs]
        if used_helpers or size_bytes is None or size_bytes > len(scratch) or len(parts) > PLACEMENTS_MAX:
            handoffs.append(partial(_run_in_slices, step, parts, used_helpers))
            batch = None
        else:
            if not batch or not batch.takes(step, size_bytes):
                batch = _Batch(session, scratch)
                handoffs.append(batch.run)
            batch.add(step, size_bytes)
        # A later step that joins the batch runs before this, but then it touches none of this step's outputs.
        handoffs += [
            partial(_store, member.outputs[0], rounding_tolerance(member.call, session.size))
            for member in step.members
            if is_buffered(member.outputs)
        ]
    return handoffs


def _store(output: Part, tolerance: float, lane: Lane, timeout_s: float | None) -> InvalidArgumentError | None:
    try:
        store(output, tolerance)
    except InvalidArgumentError as refusal:
        return refusal
    return None


class _Batch:
    """Steps that are handed off together.

    All inputs are staged before the first step, and all outputs copied back after the last. So a staged step must not
    depend on another step of the batch.
    """

    def __init__(self, session: Session, scratch: Array) -> None:
        self._place = session.rank, session.size
        self._scratch = scratch
        self._steps = Steps(scratch[:0])
        self._part_count = 0
        self._staged, self._unstaged = Footprint(), Footprint()
        self._copies_in, self._copies_out = _Copies(outward=False), _Copies(outward=True)

    def takes(self, step: Step, size_bytes: int) -> bool:
        first = step.members[0]
        return (
            len(self._steps.calls) < _STEPS_PER_HANDOFF_MAX
            and self._part_count + len(first.inputs) + len(first.outputs) <= PLACEMENTS_MAX
            and len(self._steps.staging) + size_bytes <= len(self._scratch)
            and not self._staged.depends_on(step.members)
            and not (size_bytes and self._unstaged.depends_on(step.members))
        )

    def add(self, step: Step, size_bytes: int) -> None:
        first = step.members[0]
        (self._staged if size_bytes else self._unstaged).add(step.members)
        parts = self._stage(step, size_bytes) if size_bytes else [*first.inputs, *first.outputs]
        arrays = [part if isinstance(part, np.ndarray) else np.empty(0, step.call.wire_dtype) for part in parts]
        self._steps.calls.append((step.call, arrays))
        self._part_count += len(arrays)

    def run(self, lane: Lane, timeout_s: float | None) -> None:
        self._copies_in.run()
        lane.run_steps(self._steps, timeout_s)
        self._copies_out.run()

    def _stage(self, step: Step, size_bytes: int) -> list[Part]:
        start = len(self._steps.staging)
        self._steps.staging = self._scratch[: start + size_bytes]
        input_bytes, output_bytes = step.call.part_bytes(*self._place)
        slots = []
        for part_bytes in input_bytes + output_bytes:
            slots.append(self._scratch[start : start + part_bytes])
            start += 0 if step.call.op in SINGLE_PART_OPS else aligned(part_bytes)
        offset = 0
        for member in step.members:
            stop = offset + member.size_bytes if len(step.members) > 1 else None
            for part, slot in zip(member.inputs, slots, strict=False):
                self._copies_in.add(part, slot[offset:stop])
            for part, slot in zip(member.outputs, slots[len(input_bytes) :], strict=True):
                self._copies_out.add(part, slot[offset:stop])
            offset = stop or 0
        return [slot.view(step.call.wire_dtype) for slot in slots]


class _Copies:
    """The copies between the caller's arrays and their slots in the scratch."""

    def __init__(self, *, outward: bool) -> None:
        self._outward = outward
        self._contiguous = CopyList()
        self._strided: list[tuple[Part, Array]] = []

    def add(self, part: Part, slot: Array) -> None:
        if isinstance(part, np.ndarray):
            self._contiguous.add(*((part, slot) if self._outward else (slot, part)))
        else:
            self._strided.append((part, slot))

    def run(self) -> None:
        self._contiguous.run()
        for part, slot in self._strided:
            (write_part if self._outward else read_part)(part, 0, slot)


def _is_reached(part: Part, reach: Reach) -> bool:
    if not isinstance(part, np.ndarray):
        return False
    return reach is Reach.EVERYTHING or not part.size or (reach is Reach.SHARED and locate(part) is not None)


def _run_in_slices(
    step: Step, parts: Sequence[Part], helpers: Sequence[CallQueue], lane: Lane, timeout_s: float | None
) -> None:
    """Runs one step by itself, giving an equal slice of it to each helper stream."""
    if not helpers:
        job(step.call, parts, timeout_s, None)(lane)
        return
    bounds = [step.call.count * index // (len(helpers) + 1) for index in range(len(helpers) + 2)]
    own, *others = (
        job(
            dataclasses.replace(step.call, count=stop - start),
            [_slice(part, start, stop) for part in parts],
            timeout_s,
            None,
        )
        for start, stop in itertools.pairwise(bounds)
    )
    futures = []
    try:
        for helper, each in zip(helpers, others, strict=True):
            futures.append(helper.submit(each))
        own(lane)
        concurrent.futures.wait(futures)
    except BaseException as error:
        abort_interrupted(helpers[0].abort, error, f"in {step.call}", unless=HcommError)
        concurrent.futures.wait(futures)  # The array is about to be the caller's again.
        raise
    for future in futures:
        future.result()


def _slice(part: Part, start: int, stop: int) -> Part:
    if isinstance(part, StridedPart):
        return part.starting_at(start * part.array.itemsize)
    assert isinstance(part, np.ndarray)
    return part[start:stop]
