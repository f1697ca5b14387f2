"""The `Daemon` service of v1/daemon.proto, for clients of a separate daemon."""

import asyncio
import dataclasses
import json
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError

from hcomm_proto.collective.call import Call
from hcomm_proto.collective.staging_ring import NOTE_BYTES_MAX
from hcomm_proto.config.settings import Settings, checked_name, checked_timeout
from hcomm_proto.dtypes import Array
from hcomm_proto.errors import HcommError, InvalidArgumentError, MismatchError, error_from_proto, error_to_proto
from hcomm_proto.ipc.regions import Region
from hcomm_proto.ipc.ring import RING_MEMORY_BYTES
from hcomm_proto.limits import PIECE_BYTES, PROTOCOL_VERSION
from hcomm_proto.net import auth, monitors
from hcomm_proto.resources import resource_error, shortage_behind
from hcomm_proto.root_info import Root
from hcomm_proto.v1 import daemon_pb2 as pb
from hcomm_proto.v1 import daemon_pb2_grpc
from hcomm_proto.v1.status_pb2 import StatusRequest
from hcomm_service.daemon import Client, Daemon
from hcomm_service.engine.engine import Engine
from hcomm_service.frontend.attachments import CollectiveServer, TransferServer
from hcomm_service.frontend.errors import ClientGoneError
from hcomm_service.frontend.leases import Lease, Leases
from hcomm_service.frontend.pipes import MemoryPipe, Pipe, StreamPipe, first_message
from hcomm_service.frontend.ring_collectives import RingCollectiveServer
from hcomm_service.frontend.ring_transfers import RingTransferServer
from hcomm_service.membership import client_threads
from hcomm_service.net import interceptor
from hcomm_service.net.calls import shielded
from hcomm_service.net.listener import OWN_USER_PATIENCE_S
from hcomm_service.observability import monitor


class DaemonService(daemon_pb2_grpc.DaemonServicer):
    """Translates clients' calls for the `Daemon`. v1/daemon.proto documents each of them."""

    def __init__(self, daemon: Daemon, settings: Settings, leases: Leases, mask_key: bytes) -> None:
        """A daemon has one service for its Unix socket and one for TCP, and they share `leases`.

        `mask_key` hides the secret in root info on its way to and from clients.
        """
        self._daemon = daemon
        self.settings = settings
        self._leases = leases
        self._mask_key = mask_key
        self._loop = asyncio.get_running_loop()

    @interceptor.carrying_errors
    async def GetRootInfo(self, request: pb.GetRootInfoRequest, context: interceptor.RpcContext) -> pb.RootInfo:
        root = await self._daemon.get_root_info(self.settings.updated_from_proto(request.config), request.root_host)
        return root.to_proto(self._mask_key)

    @interceptor.carrying_errors
    async def CommInitRootInfo(self, request: pb.CommInitRootInfoRequest, context: interceptor.RpcContext) -> None:
        root, settings, client = self._read_joining(request, context)
        past = request.past if request.HasField("past") else None
        member = await self._daemon.join(root, request.rank, request.n_ranks, settings, client, past)
        await self._leases.hold(Lease(member), context, self.settings)

    @interceptor.carrying_errors
    async def CommJoin(self, request: pb.CommInitRootInfoRequest, context: interceptor.RpcContext) -> None:
        member = await self._daemon.join_running(*self._read_joining(request, context))
        await self._leases.hold(Lease(member), context, self.settings)

    @interceptor.carrying_errors
    async def CreateSubComm(self, request: pb.CreateSubCommRequest, context: interceptor.RpcContext) -> None:
        parent, past = self._leases[request.handle].member, request.past if request.HasField("past") else None
        settings = dataclasses.replace(parent.peers.settings, name="").updated_from_proto(request.config)
        member = await self._daemon.create_sub(parent, list(request.ranks), settings, past)
        await self._leases.hold(Lease(member), context, self.settings)

    @interceptor.carrying_errors
    async def CommRegroup(self, request: pb.CommRegroupRequest, context: interceptor.RpcContext) -> None:
        old = self._leases[request.handle]
        timeout_s = checked_timeout(request.timeout or None) or old.member.peers.settings.timeout
        was_well, old.ended_well = old.ended_well, True  # Its member may end before the successor has started.
        try:
            member = await self._daemon.epochs.regroup(old.member, request.regrouping, timeout_s)
        except BaseException:
            old.ended_well = was_well
            raise
        old.stop_pipes()
        await self._leases.hold(Lease(member, workspaces=old.workspaces), context, self.settings)

    @interceptor.carrying_errors
    async def CommAttach(self, request: pb.CommAttachRequest, context: interceptor.RpcContext) -> None:
        _check_client_protocol(request.protocol_version)
        lease = await self._leases.take_over(request.name, request.rank if request.HasField("rank") else None)
        info = self._daemon.epochs[lease.member].info
        info.host_name, info.pid = request.host_name[:255], request.pid
        await self._leases.hold(lease, context, self.settings)

    @interceptor.carrying_errors
    async def EndTransfers(self, request: pb.CommRequest, context: interceptor.RpcContext) -> pb.Empty:
        if mailbox := self._leases[request.handle].member.engine.started_mailbox:
            mailbox.leave()
        return pb.Empty()

    async def CommDestroy(self, request: pb.CommRequest, context: interceptor.RpcContext) -> pb.Empty:
        if lease := self._leases.get(request.handle):
            lease.ended_well = True
            await lease.member.leave()
        return pb.Empty()

    async def CommAbort(self, request: pb.CommAbortRequest, context: interceptor.RpcContext) -> pb.Empty:
        if lease := self._leases.get(request.handle):
            because_of = error_from_proto(request.error) if request.HasField("error") else None
            if request.may_return:
                self._leases.release(lease, request.reason, because_of)
            else:
                lease.abort(request.reason, because_of=because_of)
            if lease.releasing:
                await asyncio.shield(lease.releasing)
            if lease.member.is_ending:
                await lease.member.ended.wait()
        return pb.Empty()

    @interceptor.carrying_errors
    async def CommBreak(self, request: pb.CommBreakRequest, context: interceptor.RpcContext) -> pb.Empty:
        self._leases[request.handle].member.break_everywhere(error_from_proto(request.error))
        return pb.Empty()

    @interceptor.carrying_errors
    async def CommSuspend(self, request: pb.CommRequest, context: interceptor.RpcContext) -> pb.Empty:
        self._leases[request.handle].member.suspend()
        return pb.Empty()

    @interceptor.carrying_errors
    async def CommClean(self, request: pb.CommRequest, context: interceptor.RpcContext) -> pb.Empty:
        await self._leases[request.handle].member.clean()
        return pb.Empty()

    @interceptor.carrying_errors
    async def GetCommRootInfo(self, request: pb.CommRequest, context: interceptor.RpcContext) -> pb.RootInfo:
        return self._leases[request.handle].member.peers.root().to_proto(self._mask_key)

    @interceptor.carrying_errors
    async def GetStanding(self, request: pb.CommRequest, context: interceptor.RpcContext) -> pb.Standing:
        return self._daemon.epochs.standing(self._leases[request.handle].member)

    @interceptor.carrying_errors
    async def SetClientState(self, request: pb.SetClientStateRequest, context: interceptor.RpcContext) -> pb.Empty:
        self._leases[request.handle].state = request.state
        return pb.Empty()

    @interceptor.carrying_errors
    async def Describe(self, request: pb.CommRequest, context: interceptor.RpcContext) -> pb.Description:
        return pb.Description(json=json.dumps(self._leases[request.handle].member.describe()))

    async def Status(self, request: StatusRequest, context: interceptor.RpcContext) -> None:
        async for status in monitor.survey(self._daemon.registry.members, request):
            await shielded(context.write(status))

    @interceptor.carrying_errors
    async def ReportThreads(self, request: pb.ReportThreadsRequest, context: interceptor.RpcContext) -> pb.Empty:
        member, answer = self._leases[request.handle].member, request.report if request.HasField("report") else None
        await client_threads.await_question(member.engine, answer, member.ended)
        return pb.Empty()

    @interceptor.carrying_errors
    async def Explain(self, request: pb.ExplainRequest, context: interceptor.RpcContext) -> pb.Explanation:
        member, call = self._leases[request.handle].member, Call.from_proto(request.call)
        call.check_fits(member.peers.size)
        explanation = member.engine.explain(call)
        return pb.Explanation(**{name: getattr(explanation, name) for name in pb.Explanation.DESCRIPTOR.fields_by_name})

    @interceptor.carrying_errors
    async def Collectives(self, requests: Any, context: interceptor.RpcContext) -> None:
        await self._serve_stream(context, collectives=True)

    @interceptor.carrying_errors
    async def Transfers(self, requests: Any, context: interceptor.RpcContext) -> None:
        await self._serve_stream(context, collectives=False)

    async def adopt_memory_socket(self, connection: socket.socket) -> bool:
        """Serves a new connection to the memory socket on a thread of its own, if it is from this user or root."""
        if monitors.user_at_other_end(connection) not in (os.getuid(), 0):
            return False
        try:
            threading.Thread(target=lambda: self._serve_memory_pipe(MemoryPipe(connection)), daemon=True).start()
        except RuntimeError as failure:
            with suppress(DecodeError):
                async with asyncio.timeout(OWN_USER_PATIENCE_S):
                    attachment = (await first_message(connection, pb.CollectiveRequest)).attachment
                    reply = _error_reply(attachment, self._share_shortage(attachment, shortage_behind(failure)))
                    await self._loop.sock_sendall(connection, reply.SerializeToString())
            return False
        return True

    def _read_joining(
        self, request: pb.CommInitRootInfoRequest, context: interceptor.RpcContext
    ) -> tuple[Root, Settings, Client]:
        _check_client_protocol(request.protocol_version)
        root = Root.from_proto(request.root_info, self._mask_key)
        if root.fixed and not root.secret:
            root = dataclasses.replace(root, secret=auth.secret_from_token(self.settings.token))
        # A client in another container has another host name, but only this machine can reach a Unix socket.
        is_local = context.peer().startswith("unix") or request.host_name == socket.gethostname()
        table = request.table if request.HasField("table") else None
        client = Client(request.host_name[:255], request.pid, table, is_local)
        return root, self.settings.updated_from_proto(request.config), client

    async def _serve_stream(self, context: interceptor.RpcContext, *, collectives: bool) -> None:
        """Serves a `Collectives` or `Transfers` call on a thread of its own, since the engine's calls block."""
        first = await shielded(context.read())
        attachment = getattr(first, "attachment", pb.Attachment())
        if bool(attachment.stream) != collectives:
            raise InvalidArgumentError("the first message must have an attachment, with a stream only for Collectives")
        pipe, loop = StreamPipe(context), self._loop
        served: asyncio.Future[HcommError | None] = loop.create_future()

        def serve() -> None:
            failure = None
            try:
                with self._sharing_shortage(attachment):
                    self._serve_pipe(pipe, attachment, shared=False)
            except HcommError as error:
                failure = error
            finally:
                loop.call_soon_threadsafe(served.set_result, failure)

        with self._sharing_shortage(attachment):
            threading.Thread(target=serve, daemon=True).start()
        try:
            if error := await asyncio.shield(served):
                raise error
        finally:
            pipe.close()

    def _serve_memory_pipe(self, pipe: MemoryPipe) -> None:
        attachment = pb.Attachment()
        try:
            # A TransferRequest's attachment is the same field.
            if first := pipe.receive(pb.CollectiveRequest):
                attachment = first.attachment
                with self._sharing_shortage(attachment):
                    if attachment.HasField("workspace"):
                        self._share_workspace(pipe, self._leases[attachment.handle], attachment.workspace)
                    else:
                        self._serve_pipe(pipe, attachment, shared=True)
        except HcommError as error:
            pipe.send(_error_reply(attachment, error))
        except DecodeError:
            pass
        finally:
            pipe.close()

    @contextmanager
    def _sharing_shortage(self, attachment: pb.Attachment) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            if shortage := shortage_behind(failure):
                raise self._share_shortage(attachment, shortage) from failure
            raise

    def _share_shortage(self, attachment: pb.Attachment, shortage: str) -> HcommError:
        """The error for a pipe that cannot be served. Other ranks get it too, as they may be waiting for its calls."""
        member = self._leases[attachment.handle].member
        error = resource_error(shortage, member.peers.rank, f"the daemon of {member.peers.name(member.peers.rank)}")
        if not attachment.HasField("workspace"):
            self._loop.call_soon_threadsafe(member.break_everywhere, error)
        return error

    def _share_workspace(self, pipe: MemoryPipe, lease: Lease, wanted: pb.Workspace) -> None:
        """Gives the client the shared memory that is kept under a tag, creating it if the tag is new."""
        if is_new := wanted.tag not in lease.workspaces:
            lease.workspaces[wanted.tag] = Region.create(wanted.size_bytes), wanted.size_bytes
        region, size_bytes = lease.workspaces[wanted.tag]
        pipe.share(region)
        pipe.send(pb.CollectiveReply(workspace=pb.Workspace(size_bytes=size_bytes, region_id=region.id, is_new=is_new)))

    def _serve_pipe(self, pipe: Pipe, attachment: pb.Attachment, *, shared: bool) -> None:
        """Runs a client's calls until its pipe closes. It blocks, so each pipe has a thread."""
        lease, stream = self._leases[attachment.handle], attachment.stream
        engine = lease.member.engine
        if stream:
            checked_name(stream, "stream name")
        if lease.pipes.setdefault(stream, pipe) is not pipe:
            raise InvalidArgumentError(f"stream {stream!r} is attached already")
        try:
            self._leases[attachment.handle]  # Had the lease just ended, nobody would stop this pipe.
            staging_bytes = engine.context.geometry.staging_bytes if stream else PIECE_BYTES
            if attachment.ring_region_id:
                staging_bytes = (staging_bytes + NOTE_BYTES_MAX) * bool(stream)
            staging = pipe.find(pb.Placement(region_id=attachment.staging_region_id), staging_bytes) if shared else None
            with suppress(ClientGoneError):
                if isinstance(pipe, MemoryPipe) and attachment.ring_region_id:
                    assert staging is not None  # A memory pipe is always shared.
                    _serve_ring(engine, stream, pipe, attachment.ring_region_id, staging)
                elif stream:
                    CollectiveServer(engine, stream, pipe, staging).serve()
                else:
                    TransferServer(engine, pipe, staging).serve()
        finally:
            del lease.pipes[stream]


def _error_reply(attachment: pb.Attachment, error: HcommError) -> pb.CollectiveReply | pb.TransferReply:
    reply_type = pb.CollectiveReply if attachment.stream else pb.TransferReply
    return reply_type(error=error_to_proto(error))


def _serve_ring(engine: Engine, stream: str, pipe: MemoryPipe, region_id: int, staging: Array) -> None:
    """Switches a memory pipe over to a ring in shared memory, and serves the calls that come through that."""
    memory = pipe.find(pb.Placement(region_id=region_id), RING_MEMORY_BYTES)
    server = (
        partial(RingCollectiveServer, engine.lane(stream), engine.context.geometry, staging)
        if stream
        else partial(RingTransferServer, engine.mailbox())
    )
    pipe.send(pb.CollectiveReply())
    server(pipe.switch_to_ring(memory, is_first=False), engine.share).serve()


def _check_client_protocol(version: int) -> None:
    if version != PROTOCOL_VERSION:
        raise MismatchError(
            f"the client speaks protocol version {version}, and this daemon {PROTOCOL_VERSION}; "
            "use one release everywhere"
        )
