"""Runs one stream's collectives on a daemon that shares no memory with this process."""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from hcomm._remote.connection import Pipe
from hcomm._remote.owner import Owner
from hcomm_proto.collective.buffers import private_buffer
from hcomm_proto.collective.call import Call
from hcomm_proto.collective.lane import CompiledLane
from hcomm_proto.collective.parts import Part
from hcomm_proto.collective.staging import Geometry, StagedCall
from hcomm_proto.dtypes import BYTE, Array
from hcomm_proto.errors import error_from_proto, printable
from hcomm_proto.session import Steps
from hcomm_proto.v1.daemon_pb2 import CollectiveReply, CollectiveRequest, Placement, Step

T = TypeVar("T")

_STAGED_CALLS_MAX = 256


class _CallFailedError(Exception):
    """Carries an error that the daemon caused, to tell it from an HcommError that a signal handler raised."""


class GrpcLane(CompiledLane):
    """A `Lane` that sends each segment's inputs in a gRPC message, and gets its outputs in the reply.

    `attach` opens the pipe, at the first call.
    """

    def __init__(self, geometry: Geometry, attach: Callable[[], Pipe], owner: Owner) -> None:
        self._geometry = geometry
        self._attach = attach
        self._owner = owner
        self._pipe: Pipe | None = None
        self._staging = np.empty(0, BYTE)
        self._staged: dict[Call, StagedCall] = {}
        self._described: weakref.WeakKeyDictionary[Steps, CollectiveRequest] = weakref.WeakKeyDictionary()
        self._steps_ids = itertools.count(1)
        self._running = threading.Lock()
        self._closed = False

    def run(self, call: Call, parts: Sequence[Part], timeout_s: float | None) -> None:
        self._run_on_pipe(self._run, call, parts, timeout_s)

    run_indirect = run

    def run_steps(self, steps: Steps, timeout_s: float | None) -> None:
        self._run_on_pipe(self._run_steps, steps.calls[0][0], steps, timeout_s)

    def _run_on_pipe(
        self, act: Callable[[Pipe, Call, T, float | None], None], call: Call, data: T, timeout_s: float | None
    ) -> None:
        """Runs `act` with the pipe to itself, and aborts this rank if it is interrupted."""
        try:
            with self._running:
                act(self._pipe or self._open(), call, data, timeout_s)
        except _CallFailedError as failed:
            raise failed.args[0] from None
        except BaseException as error:
            self._owner.abort_interrupted(error, call)
            raise
        finally:
            if self._closed:
                self.close()

    def refuse(self, description: str) -> None:
        with self._running:
            (self._pipe or self._open()).send(CollectiveRequest(refused=printable(description)[:1000]))

    def close(self) -> None:
        """Closes the pipe and frees the buffers. Any thread may call it; a running call does so when it ends."""
        self._closed = True
        if self._running.acquire(blocking=False):
            if self._pipe:
                self._pipe.close()
            self._pipe, self._staging = None, np.empty(0, BYTE)
            self._staged.clear()
            self._running.release()

    def _open(self) -> Pipe:
        self._pipe = self._attach()
        self._staging = private_buffer(self._geometry.staging_bytes)
        return self._pipe

    def _run(self, pipe: Pipe, call: Call, parts: Sequence[Part], timeout_s: float | None) -> None:
        staged = self._staged.get(call) or self._stage(call)
        request = CollectiveRequest(call=call.proto, timeout=timeout_s)  # Only the first request describes the call.
        for segment in staged.segments_of(parts):
            request.data = segment.all_inputs.tobytes()
            segment.all_outputs[:] = np.frombuffer(self._ask(pipe, request).data, BYTE)
            request = CollectiveRequest()

    def _run_steps(self, pipe: Pipe, first_call: Call, steps: Steps, timeout_s: float | None) -> None:
        if steps not in self._described:
            described = [Step(call=call.proto, placements=_placements(steps, parts)) for call, parts in steps.calls]
            self._described[steps] = CollectiveRequest(steps=described, steps_id=next(self._steps_ids))
        known, data = self._described[steps], steps.staging.tobytes()
        reply = self._ask(
            pipe, CollectiveRequest(steps=known.steps, steps_id=known.steps_id, timeout=timeout_s, data=data)
        )
        steps.staging[:] = np.frombuffer(reply.data, BYTE)

    def _stage(self, call: Call) -> StagedCall:
        if len(self._staged) == _STAGED_CALLS_MAX:
            del self._staged[next(iter(self._staged))]
        self._staged[call] = StagedCall(call, self._geometry, self._staging)
        return self._staged[call]

    def _ask(self, pipe: Pipe, request: CollectiveRequest) -> CollectiveReply:
        pipe.send(request)
        reply = pipe.receive(CollectiveReply)
        if reply is None:
            raise _CallFailedError(self._owner.why_ended())
        if reply.HasField("error"):
            raise _CallFailedError(error_from_proto(reply.error))
        return reply


def _placements(steps: Steps, parts: list[Array]) -> list[Placement]:
    """Where each of `parts` starts in the steps' staging buffer."""
    return [Placement(offset_bytes=part.ctypes.data - steps.staging.ctypes.data if part.size else 0) for part in parts]
