"""Serves a client whose collectives and transfers arrive as protobuf messages.

An attachment is one `Collectives` or `Transfers` call of a client, and each has a thread of its own. v1/daemon.proto
has the protocol.
"""

import concurrent.futures
import queue
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from hcomm_proto.collective.buffers import private_buffer
from hcomm_proto.collective.call import Call
from hcomm_proto.collective.parts import NO_MATCH, Action, Part, Purpose, Transfer
from hcomm_proto.collective.staging import Segment, StagedCall
from hcomm_proto.config.settings import checked_timeout
from hcomm_proto.dtypes import BYTE, Array
from hcomm_proto.errors import HcommError, InvalidArgumentError, error_to_proto
from hcomm_proto.limits import EAGER_BYTES_MAX
from hcomm_proto.session import Steps
from hcomm_proto.v1 import common_pb2, daemon_pb2
from hcomm_proto.v1.daemon_pb2 import (
    CollectiveReply,
    CollectiveRequest,
    Empty,
    Placement,
    Span,
    TransferReply,
    TransferRequest,
)
from hcomm_service.engine.engine import Engine
from hcomm_service.engine.lane import PROGRAMS_MAX
from hcomm_service.frontend.errors import ClientGoneError
from hcomm_service.frontend.pipes import Pipe

_DONE = CollectiveReply()
_KNOWN_STEPS_MAX = 32


class CollectiveServer:
    """Runs the collectives that a client sends for one stream, one after another."""

    def __init__(self, engine: Engine, stream: str, pipe: Pipe, staging: Array | None) -> None:
        """`staging` is a buffer that the client shares. If it is None, data travels in the messages."""
        self._lane = engine.lane(stream)
        self._geometry = engine.context.geometry
        self._pipe = pipe
        self._shared = staging is not None
        self._staging = private_buffer(self._geometry.staging_bytes) if staging is None else staging
        self._known_steps: dict[int, Steps] = {}
        self._stage = lru_cache(PROGRAMS_MAX)(partial(_stage, engine, self._staging))

    def serve(self) -> None:
        while request := self._pipe.receive(CollectiveRequest):
            if request.HasField("refused"):
                self._lane.refuse(request.refused)
                continue
            try:
                self._prepare(request)()
            except HcommError as error:
                self._pipe.send(CollectiveReply(error=error_to_proto(error)))

    def _prepare(self, request: CollectiveRequest) -> Callable[[], None]:
        """Checks a request, and returns the function that runs it. A bad request still uses up a sequence number."""
        try:
            timeout_s = checked_timeout(request.timeout) if request.HasField("timeout") else None
            if request.steps:
                return partial(self._run_in_place, self._checked_steps(request), timeout_s)
            staged = self._stage(request.call.SerializeToString())
            if request.placements:
                placed = staged.call, self._placed_parts(staged.call, request.placements, self._pipe.find)
                return partial(self._run_in_place, Steps(self._staging[:0], [placed]), timeout_s)
            self._load(request, staged.segment(0).all_inputs)
        except HcommError as error:
            self._lane.refuse(f"refused: {error}")
            raise
        return partial(self._run_staged, staged, timeout_s)

    def _run_staged(self, staged: StagedCall, timeout_s: float | None) -> None:
        last_offset_bytes = staged.offsets[-1]

        def receive_unless_first(segment: Segment) -> None:
            if segment.start_bytes:  # The first segment's inputs came with the call.
                self._receive_inputs(segment)

        def send_unless_last(segment: Segment) -> None:
            if segment.start_bytes != last_offset_bytes:
                self._send_outputs(segment)

        segments = staged.segments(receive_unless_first, send_unless_last)
        self._lane.run_segments(staged.call, (segment.span for segment in segments), timeout_s)
        # The last reply waits until now, or the client could see its call done before the lane has counted it.
        self._send_outputs(staged.segment(last_offset_bytes))

    def _run_in_place(self, steps: Steps, timeout_s: float | None) -> None:
        self._lane.run_steps(steps, timeout_s)
        self._pipe.send(CollectiveReply(data=steps.staging.tobytes()))

    def _checked_steps(self, request: CollectiveRequest) -> Steps:
        """The calls of a plan, with its data loaded. They are checked once, and then remembered by `steps_id`."""
        if not (steps := self._known_steps.get(request.steps_id)):
            steps = Steps(self._staging[: 0 if self._shared else len(request.data)])
            find = self._pipe.find if self._shared else partial(_find_in, steps.staging)
            for step in request.steps:
                call = self._stage(step.call.SerializeToString()).call
                steps.calls.append((call, self._placed_parts(call, step.placements, find)))
            if request.steps_id:
                if len(self._known_steps) == _KNOWN_STEPS_MAX:
                    del self._known_steps[next(iter(self._known_steps))]
                self._known_steps[request.steps_id] = steps
        self._load(request, steps.staging)
        return steps

    def _placed_parts(
        self, call: Call, placements: Sequence[Placement], find: Callable[[Placement, int], Array]
    ) -> list[Array]:
        input_bytes, output_bytes = call.part_bytes(self._geometry.rank, self._geometry.size)
        if len(placements) != len(input_bytes + output_bytes):
            raise InvalidArgumentError(f"{call} needs a placement for each of its parts")
        pairs = zip(placements, input_bytes + output_bytes, strict=True)
        return [find(placement, size_bytes).view(call.wire_dtype) for placement, size_bytes in pairs]

    def _receive_inputs(self, segment: Segment) -> None:
        if not (request := self._pipe.receive(CollectiveRequest)):
            raise ClientGoneError
        self._load(request, segment.all_inputs)

    def _send_outputs(self, segment: Segment) -> None:
        self._pipe.send(_DONE if self._shared else CollectiveReply(data=segment.all_outputs.tobytes()))

    def _load(self, request: CollectiveRequest, inputs: Array) -> None:
        """Copies the request's data to `inputs`, unless the client has already put it in shared memory."""
        if not self._shared:
            inputs[:] = _exactly(request.data, len(inputs))


def _stage(engine: Engine, staging: Array, encoded_call: bytes) -> StagedCall:
    call = Call.from_proto(common_pb2.Call.FromString(encoded_call))
    call.check_fits(engine.context.layout.size)
    return StagedCall(call, engine.context.geometry, staging)


def _find_in(data: Array, placement: Placement, size_bytes: int) -> Array:
    if placement.offset_bytes + size_bytes > len(data) or placement.offset_bytes % 16:
        raise InvalidArgumentError(f"a part at offset {placement.offset_bytes} is outside `data`, or not aligned")
    return data[placement.offset_bytes : placement.offset_bytes + size_bytes]


def _exactly(data: bytes, size_bytes: int) -> Array:
    if len(data) != size_bytes:
        raise InvalidArgumentError(f"a message has {len(data)} bytes of data where {size_bytes} are due")
    return np.frombuffer(data, BYTE)


class TransferServer:
    """Posts a client's sends and receives to the engine, and reports each outcome as it comes."""

    def __init__(self, engine: Engine, pipe: Pipe, staging: Array | None) -> None:
        self._engine = engine
        self._pipe = pipe
        self._staging = staging
        self._sending = threading.Lock()
        self._answers: queue.SimpleQueue[bytes | ClientGoneError] = queue.SimpleQueue()
        self._unfinished: dict[int, Transfer] = {}
        self._unreported: set[concurrent.futures.Future[None]] = set()

    def serve(self) -> None:
        loss = ClientGoneError()
        try:
            while request := self._pipe.receive(TransferRequest):
                if request.HasField("answer"):
                    self._answers.put(request.answer)
                    continue
                if not request.HasField("transfer"):
                    self._reply(TransferReply())
                    continue
                try:
                    self._start(request.transfer)
                except HcommError as error:
                    self._reply(TransferReply(id=request.transfer.id, error=error_to_proto(error)))
        except ClientGoneError as error:
            loss = error
        finally:
            self._answers.put(loss)
            concurrent.futures.wait(self._unreported.copy())

    def fetch(self, transfer_id: int, offset_bytes: int, into: Array) -> None:
        """Asks the client for a piece of a large send, and waits for it."""
        answer = self._ask(TransferReply(id=transfer_id, fetch=Span(offset_bytes=offset_bytes, size_bytes=len(into))))
        into[:] = _exactly(answer, len(into)) if self._staging is None else self._staging[: len(into)]

    def store(self, transfer_id: int, offset_bytes: int, data: Array) -> None:
        """Gives the client a piece of a large receive, and waits until it has taken it."""
        reply = TransferReply(id=transfer_id, store=Span(offset_bytes=offset_bytes, size_bytes=len(data)))
        if transfer := self._unfinished.get(transfer_id):
            reply.size_bytes = transfer.size_bytes
        if self._staging is None:
            reply.data = data.tobytes()
        else:
            self._staging[: len(data)] = data
        self._ask(reply)

    def _ask(self, reply: TransferReply) -> bytes:
        self._reply(reply)
        if isinstance(answer := self._answers.get(), ClientGoneError):
            self._answers.put(answer)  # Another transfer may ask too, and would wait for ever.
            raise answer
        return answer

    def _reply(self, reply: TransferReply) -> None:
        with self._sending:
            self._pipe.send(reply)

    def _start(self, message: daemon_pb2.Transfer) -> None:
        transfer_id, size = message.id, self._engine.context.layout.size
        peer = message.peer if message.HasField("peer") else None
        if (peer or 0) >= size or (message.sending and peer is None):
            raise InvalidArgumentError(f"peer={peer} is out of range: ranks run from 0 to {size - 1}")
        if message.purpose not in daemon_pb2.Transfer.Purpose.values():
            raise InvalidArgumentError(f"purpose={message.purpose} is unknown to this daemon")
        _check_matching(message)
        timeout_s = checked_timeout(message.timeout) if message.HasField("timeout") else None
        is_placed = message.HasField("placement")
        part: Part
        if is_placed:
            part = self._pipe.find(message.placement, message.size_bytes)
        elif message.size_bytes > EAGER_BYTES_MAX or message.any_size:
            part = _ClientPart(self, transfer_id)
        elif message.sending:
            part = _exactly(message.data, message.size_bytes)
        else:
            part = np.empty(message.size_bytes, BYTE)
        transfer = Transfer(
            message.sending,
            peer,
            None if message.any_tag else message.tag,
            message.dtype,
            message.size_bytes,
            part,
            timeout_s,
            Purpose(message.purpose),
            Action(message.action),
            message.any_size,
        )
        if transfer.action is Action.CANCEL:
            transfer.tag, transfer.target = 0, self._unfinished.get(message.target)
        reported: concurrent.futures.Future[None] = concurrent.futures.Future()

        def report(outcome: concurrent.futures.Future[int]) -> None:
            self._unfinished.pop(transfer_id, None)
            self._reply(_last_reply(transfer_id, transfer, is_placed))
            self._unreported.discard(reported)
            reported.set_result(None)

        mailbox = self._engine.mailbox()
        self._unfinished[transfer_id] = transfer
        self._unreported.add(reported)
        transfer.outcome.add_done_callback(report)
        mailbox.post([transfer])


def _check_matching(message: daemon_pb2.Transfer) -> None:
    if message.action not in daemon_pb2.Transfer.Action.values():
        raise InvalidArgumentError(f"action={message.action} is unknown to this daemon")
    if (message.any_tag or message.any_size or message.action) and (message.sending or message.purpose):
        raise InvalidArgumentError("any_tag, any_size and action are only for a receive of purpose MESSAGE")
    if (message.any_size or message.action) and (message.size_bytes or message.HasField("placement")):
        raise InvalidArgumentError("with any_size or an action, give no size_bytes and no placement")


def _last_reply(transfer_id: int, transfer: Transfer, is_placed: bool) -> TransferReply:
    if isinstance(error := transfer.outcome.exception(), HcommError):
        return TransferReply(id=transfer_id, error=error_to_proto(error))
    if (peer := transfer.outcome.result()) == NO_MATCH:
        return TransferReply(id=transfer_id, no_match=Empty())
    if transfer.sending or transfer.action is Action.CANCEL:
        return TransferReply(id=transfer_id, done=peer)
    reply = TransferReply(id=transfer_id, done=peer, size_bytes=transfer.size_bytes, tag=transfer.tag)
    if transfer.action:
        reply.dtype = transfer.dtype
    elif isinstance(transfer.part, np.ndarray) and not is_placed:
        reply.data = transfer.part.tobytes()
    return reply


class _ClientPart:
    """The data of a large transfer, which stays in the client and is read or written piece by piece."""

    def __init__(self, server: TransferServer, transfer_id: int) -> None:
        self._server = server
        self._transfer_id = transfer_id

    def read(self, offset_bytes: int, into: Array) -> None:
        self._server.fetch(self._transfer_id, offset_bytes, into)

    def write(self, offset_bytes: int, data: Array) -> None:
        self._server.store(self._transfer_id, offset_bytes, data)
