"""The `Daemon` service of v1/daemon.proto, for clients of a separate daemon."""

import asyncio
import dataclasses
import functools
import json
import os
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from google.protobuf.message import DecodeError

from hcomm_proto import auth, monitors
from hcomm_proto.call import Call
from hcomm_proto.config import Settings, checked_name
from hcomm_proto.errors import ClosedError, HcommError, InvalidArgumentError, error_to_proto
from hcomm_proto.limits import PIECE_BYTES
from hcomm_proto.root_info import Root
from hcomm_proto.v1 import daemon_pb2 as pb
from hcomm_proto.v1 import daemon_pb2_grpc
from hcomm_proto.v1.status_pb2 import StatusRequest
from hcomm_service.control import gate, monitor
from hcomm_service.control.attachments import ClientGoneError, CollectiveServer, TransferServer
from hcomm_service.control.member import Member
from hcomm_service.control.pipes import MemoryPipe, Pipe, StreamPipe
from hcomm_service.control.rendezvous import check_protocol
from hcomm_service.daemon import Client, Daemon

T = TypeVar("T")
Handler = Callable[[Any, Any, gate.RpcContext], Awaitable[T]]

_HANDLE_BYTES = 16


def _carrying_errors(handler: Handler[T]) -> Handler[T]:
    @functools.wraps(handler)
    async def handle(self: Any, request: Any, context: gate.RpcContext) -> T:
        try:
            return await handler(self, request, context)
        except HcommError as error:
            await gate.abort(context, error)

    return handle


@dataclasses.dataclass
class Lease:
    """A member, and the pipes of the client that holds it: one for each stream, and "" for transfers."""

    member: Member
    pipes: dict[str, Pipe] = dataclasses.field(default_factory=dict)
    destroyed: bool = False

    def abort(self, reason: str, error: HcommError | None = None) -> None:
        self.member.abort(reason, error)
        self.stop_pipes()

    def stop_pipes(self) -> None:
        for pipe in list(self.pipes.values()):
            pipe.stop_receiving()


class DaemonService(daemon_pb2_grpc.DaemonServicer):
    def __init__(self, daemon: Daemon, settings: Settings, leases: dict[bytes, Lease], mask_key: bytes) -> None:
        """There is one for the Unix socket and one for TCP. They share `leases`."""
        self._daemon = daemon
        self.settings = settings
        self._leases = leases
        self._mask_key = mask_key

    @_carrying_errors
    async def GetRootInfo(self, request: pb.GetRootInfoRequest, context: gate.RpcContext) -> pb.RootInfo:
        root = await self._daemon.get_root_info(self.settings.updated_from_proto(request.config), request.root_host)
        return root.to_proto(self._mask_key)

    @_carrying_errors
    async def CommInitRootInfo(self, request: pb.CommInitRootInfoRequest, context: gate.RpcContext) -> None:
        check_protocol(request.protocol_version, "the client")
        root = Root.from_proto(request.root_info, self._mask_key)
        if root.fixed and not root.secret:
            root = dataclasses.replace(root, secret=auth.secret_from_token(self.settings.token))
        settings = self.settings.updated_from_proto(request.config)
        client = Client(request.host_name[:255], request.pid, request.table if request.HasField("table") else None)
        await self._lease(await self._daemon.join(root, request.rank, request.n_ranks, settings, client), context)

    @_carrying_errors
    async def CreateSubComm(self, request: pb.CreateSubCommRequest, context: gate.RpcContext) -> None:
        parent = self._find(request.handle).member
        settings = dataclasses.replace(parent.peers.settings, name="").updated_from_proto(request.config)
        await self._lease(await self._daemon.create_sub(parent, list(request.ranks), settings), context)

    async def CommDestroy(self, request: pb.CommRequest, context: gate.RpcContext) -> pb.Empty:
        if lease := self._leases.get(request.handle):
            lease.destroyed = True
            await lease.member.leave()
        return pb.Empty()

    async def CommAbort(self, request: pb.CommAbortRequest, context: gate.RpcContext) -> pb.Empty:
        if lease := self._leases.get(request.handle):
            lease.abort(request.reason)
            await lease.member.ended.wait()
        return pb.Empty()

    @_carrying_errors
    async def Describe(self, request: pb.CommRequest, context: gate.RpcContext) -> pb.Description:
        return pb.Description(json=json.dumps(self._find(request.handle).member.describe()))

    async def Status(self, request: StatusRequest, context: gate.RpcContext) -> None:
        async for status in monitor.survey(self._daemon.seats.members, request):
            await context.write(status)

    @_carrying_errors
    async def Explain(self, request: pb.ExplainRequest, context: gate.RpcContext) -> pb.Explanation:
        member, call = self._find(request.handle).member, Call.from_proto(request.call)
        call.check_fits(member.peers.size)
        explanation = member.engine.explain(call)
        return pb.Explanation(**{name: getattr(explanation, name) for name in pb.Explanation.DESCRIPTOR.fields_by_name})

    @_carrying_errors
    async def Collectives(self, requests: Any, context: gate.RpcContext) -> None:
        await self._serve_stream(context, collectives=True)

    @_carrying_errors
    async def Transfers(self, requests: Any, context: gate.RpcContext) -> None:
        await self._serve_stream(context, collectives=False)

    async def adopt_memory_socket(self, connection: socket.socket) -> bool:
        if monitors.user_at_other_end(connection) not in (os.getuid(), 0):
            return False
        threading.Thread(target=self._serve_memory_pipe, args=(MemoryPipe(connection),), daemon=True).start()
        return True

    async def _lease(self, member: Member, context: gate.RpcContext) -> None:
        handle, geometry = secrets.token_bytes(_HANDLE_BYTES), member.engine.context.geometry
        lease = self._leases[handle] = Lease(member)
        try:
            await context.write(pb.CommInfo(handle=handle, name=member.peers.membership.name, **geometry._asdict()))
            await member.ended.wait()
        finally:
            del self._leases[handle]
            if not member.ended.is_set():
                member.abort("its client exited or was killed")
            lease.stop_pipes()
        if not lease.destroyed and member.engine.failure:
            raise member.engine.failure

    def _find(self, handle: bytes) -> Lease:
        if lease := self._leases.get(handle):
            return lease
        raise ClosedError("the daemon has no such communicator: it was destroyed or aborted")

    async def _serve_stream(self, context: gate.RpcContext, *, collectives: bool) -> None:
        first = await context.read()
        attachment = getattr(first, "attachment", pb.Attachment())
        if bool(attachment.stream) != collectives:
            raise InvalidArgumentError("the first message must have an attachment, with a stream only for Collectives")
        pipe, loop = StreamPipe(context), asyncio.get_running_loop()
        served: asyncio.Future[HcommError | None] = loop.create_future()

        def serve() -> None:
            failure = None
            try:
                self._serve_pipe(pipe, attachment, shared=False)
            except HcommError as error:
                failure = error
            finally:
                loop.call_soon_threadsafe(served.set_result, failure)

        threading.Thread(target=serve, daemon=True).start()
        try:
            if error := await asyncio.shield(served):
                raise error
        finally:
            pipe.stop_receiving()

    def _serve_memory_pipe(self, pipe: MemoryPipe) -> None:
        attachment = pb.Attachment()
        try:
            # A TransferRequest's attachment is the same field.
            if first := pipe.receive(pb.CollectiveRequest):
                attachment = first.attachment
                self._serve_pipe(pipe, attachment, shared=True)
        except HcommError as error:
            reply_type = pb.CollectiveReply if attachment.stream else pb.TransferReply
            pipe.send(reply_type(error=error_to_proto(error)))
        except DecodeError:
            pass
        finally:
            pipe.close()

    def _serve_pipe(self, pipe: Pipe, attachment: pb.Attachment, *, shared: bool) -> None:
        """On the pipe's own thread."""
        lease, stream = self._find(attachment.handle), attachment.stream
        engine = lease.member.engine
        if lease.pipes.setdefault(stream, pipe) is not pipe:
            raise InvalidArgumentError(f"stream {stream!r} is attached already")
        try:
            self._find(attachment.handle)  # Had the lease just ended, nobody would stop this pipe.
            staging_bytes = engine.context.geometry.staging_bytes if stream else PIECE_BYTES
            staging = pipe.find(pb.Placement(region_id=attachment.staging_region_id), staging_bytes) if shared else None
            with suppress(ClientGoneError):
                if stream:
                    CollectiveServer(engine, checked_name(stream, "stream name"), pipe, staging).serve()
                else:
                    TransferServer(engine, pipe, staging).serve()
        finally:
            del lease.pipes[stream]
