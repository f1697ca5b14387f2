"""The `Daemon` and `Session` interfaces of `hcomm_proto.session`, implemented by calls to a separate daemon."""

import copy
import json
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

from google.protobuf.message import Message

from hcomm._remote.connection import Connection, Pipe
from hcomm._remote.grpc_lane import GrpcLane
from hcomm._remote.grpc_mailbox import GrpcMailbox
from hcomm._remote.ring_lane import RingLane
from hcomm._remote.ring_mailbox import RingMailbox
from hcomm._remote.thread_reports import start_reporting_threads
from hcomm_proto import clock, garbage
from hcomm_proto.collective.call import Call
from hcomm_proto.collective.staging import Geometry
from hcomm_proto.collective.staging_ring import NOTE_BYTES_MAX, StagingRing
from hcomm_proto.config.settings import Settings
from hcomm_proto.dtypes import Array
from hcomm_proto.errors import (
    ClosedError,
    DaemonLostError,
    HcommError,
    MismatchError,
    ResourceError,
    error_from_proto,
    error_to_proto,
    printable,
)
from hcomm_proto.interrupts import interruption_reason
from hcomm_proto.ipc.cores import CpuShare
from hcomm_proto.ipc.packets import PacketSocket
from hcomm_proto.ipc.regions import Region, mapped_only
from hcomm_proto.ipc.ring import RingEnd, create_ring
from hcomm_proto.limits import DATA_PROTOCOL_VERSION, PROTOCOL_VERSION, REASON_CHARS_MAX
from hcomm_proto.locks import process_lock
from hcomm_proto.net import rpc
from hcomm_proto.resources import (
    STARTING_DESCRIPTORS,
    check_descriptors,
    current_shortage,
    reporting_shortage,
    resource_error,
    shortage_behind,
)
from hcomm_proto.root_info import Root
from hcomm_proto.session import Explanation, Lane, Mailbox, Reach, Session
from hcomm_proto.v1 import daemon_pb2 as pb
from hcomm_proto.v1.rendezvous_pb2 import Past, Regrouping, TableClaim

# When a pipe closes, how long to wait for the lease to end too. They travel separately, and only the lease says why.
_LEASE_END_WAIT_S = 1.0
# An abort, as after Ctrl-C, waits no longer than this for a daemon that answers nothing.
_ABORT_SILENCE_S_MAX = 2.0

# Many threads that checked at once, as in `comm_init_all`, would themselves use the descriptors up.
_checking_descriptors = process_lock()


class RemoteDaemon:
    """The daemon that `settings.daemon` names. Each session gets a connection of its own to it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def get_root_info(self, settings: Settings, root_host: str = "") -> Root:
        with closing(self._connect()) as connection:
            reply = connection.start(
                "GetRootInfo", pb.GetRootInfoRequest(config=settings.to_proto(), root_host=root_host)
            )
            return Root.from_proto(reply, connection.key)

    def join(
        self, root: Root, rank: int, size: int, settings: Settings, table: TableClaim | None, past: Past | None = None
    ) -> Session:
        return self._join("CommInitRootInfo", root, settings, n_ranks=size, rank=rank, table=table, past=past)

    def join_running(self, root: Root, settings: Settings) -> Session:
        return self._join("CommJoin", root, settings)

    def attach(self, name: str, rank: int | None) -> "RemoteSession":
        request = pb.CommAttachRequest(name=name, rank=rank, **_client_identity())
        return RemoteSession(self._settings, self._connect(), "CommAttach", request)

    def _connect(self) -> Connection:
        with reporting_shortage(None), _checking_descriptors:
            check_descriptors(STARTING_DESCRIPTORS)
        return Connection(self._settings)

    def _join(self, method: str, root: Root, settings: Settings, **fields: Any) -> Session:
        connection = self._connect()
        request = pb.CommInitRootInfoRequest(
            root_info=root.to_proto(connection.key), config=settings.to_proto(), **fields, **_client_identity()
        )
        return RemoteSession(self._settings, connection, method, request)


def _client_identity() -> dict[str, Any]:
    return {"protocol_version": PROTOCOL_VERSION, "host_name": socket.gethostname(), "pid": os.getpid()}


class RemoteSession:
    """One rank of one communicator, held by a separate daemon.

    The RPC that joins stays open for as long as the rank lives, and is called its lease. When the lease ends, each side
    knows that the other has gone.
    """

    def __init__(self, daemon_settings: Settings, connection: Connection, method: str, request: Message) -> None:
        """Joins by calling `method` with `request`. The session owns `connection`, and closes it even if that fails."""
        with ExitStack() as on_failure, connection.translating_errors():
            on_failure.callback(connection.close)
            self._lease = connection.start(method, request)
            info: pb.CommInfo = next(self._lease)
            if connection.is_local and info.data_protocol_version != DATA_PROTOCOL_VERSION:
                raise MismatchError(
                    f"the daemon at {connection.address} speaks data protocol version "
                    f"{info.data_protocol_version or 1}, and this client {DATA_PROTOCOL_VERSION}; "
                    "use one release of hcomm for both"
                )
            on_failure.pop_all()
        self.name, self.rank, self.size = info.name, info.rank, info.size
        self._geometry = Geometry._make(getattr(info, name) for name in Geometry._fields)
        self.reach = Reach.SHARED if connection.is_local else Reach.NOTHING
        self.segment_bytes = info.segment_bytes
        self.round_bytes_max = info.round_bytes_max or info.segment_bytes  # An older daemon sends none.
        self.previous: Sequence[Past] = info.previous
        self.config, self.client_state = info.config, info.client_state
        self._handle = info.handle
        self._share = CpuShare(info.processes_per_core, info.is_over_quota)
        self._daemon_settings = daemon_settings
        self._connection = connection
        self._lock = threading.RLock()
        self._lanes: list[RingLane | GrpcLane] = []
        self._pipes: list[Pipe] = []
        self._mailbox: RingMailbox | GrpcMailbox | None = None
        self._failure: HcommError | None = None
        self._shortage: ResourceError | None = None  # One that has kept a pipe from being attached.
        self._has_ended_transfers = False
        self._ended = threading.Event()
        self._lease.add_done_callback(self._lease_ended)
        start_reporting_threads(connection, self._handle, lambda: [*self._lanes, self._mailbox])

    def lane(self, stream: str) -> Lane:
        lane: RingLane | GrpcLane
        if self._connection.is_local:
            lane = RingLane(self._geometry, partial(self._attach_staging_ring, stream), self)
        else:
            lane = GrpcLane(self._geometry, partial(self._attach_stream, stream), self)
        self._lanes.append(lane)
        return lane

    def mailbox(self) -> Mailbox:
        if self._mailbox:  # Without the lock, which a stream that is attaching holds while it waits for the daemon.
            return self._mailbox
        with self._lock, self._attaching(""):
            if not self._mailbox and self._connection.is_local:
                pipe = self._open_pipe("")
                end = self._attach_ring(pipe, "")
                self._mailbox = RingMailbox(pipe, end, self.size, self._share, self)
            self._mailbox = self._mailbox or GrpcMailbox(self._attach(""), self)
            return self._mailbox

    def create_sub(self, ranks: Sequence[int], settings: Settings, past: Past | None = None) -> Session:
        self._check_open()
        request = pb.CreateSubCommRequest(handle=self._handle, ranks=ranks, config=settings.to_proto(), past=past)
        with self._sharing_shortage():
            return RemoteSession(self._daemon_settings, Connection(self._daemon_settings), "CreateSubComm", request)

    def describe(self) -> dict[str, Any]:
        description: dict[str, Any] = json.loads(self._ask("Describe").json)
        description["links"] = {int(peer): kind for peer, kind in description["links"].items()}
        return description

    def explain(self, call: Call) -> Explanation:
        self._check_open()
        reply = self._connection.start("Explain", pb.ExplainRequest(handle=self._handle, call=call.proto))
        return Explanation(**{name: getattr(reply, name) for name in reply.DESCRIPTOR.fields_by_name})

    def end_transfers(self) -> None:
        self._send_after_transfers("EndTransfers")

    def destroy(self) -> None:
        self._send_after_transfers("CommDestroy")
        self._disconnect()

    def abort(self, reason: str, *, may_return: bool = False, error: HcommError | None = None) -> None:
        self._failure = self._failure or ClosedError(f"rank {self.rank} of {self.name} is over: {reason}")
        request = pb.CommAbortRequest(
            handle=self._handle,
            reason=printable(reason)[:REASON_CHARS_MAX],
            may_return=may_return,
            error=None if error is None else error_to_proto(error),
        )
        self._connection.limit_silence(_ABORT_SILENCE_S_MAX)
        try:
            self._send_if_reachable("CommAbort", request)
        except BaseException:  # Such as a second Ctrl-C.
            self._connection.abandon()
            raise
        finally:
            self._disconnect()

    def abort_interrupted(self, error: BaseException, call: object) -> None:
        if not (self._shortage and isinstance(error, ResourceError)):  # The other ranks have been told of that.
            self.abort(interruption_reason(error, f"in {call}"))

    def break_everywhere(self, error: HcommError) -> None:
        self._send_if_reachable("CommBreak", pb.CommBreakRequest(handle=self._handle, error=error_to_proto(error)))

    @property
    def is_abandoned(self) -> bool:
        return self._connection.is_abandoned

    def why_ended(self) -> HcommError:
        if not self._failure:
            clock.wait_for(self._ended.wait, _LEASE_END_WAIT_S)
        return copy.copy(self._failure or self._connection.unreachable("it closed the connection"))

    def suspend(self) -> None:
        self._ask("CommSuspend")

    def clean(self) -> None:
        self._ask("CommClean")

    def regroup(self, regrouping: Regrouping, timeout_s: float) -> Session:
        self._check_open()
        request = pb.CommRegroupRequest(handle=self._handle, regrouping=regrouping, timeout=timeout_s)
        successor = RemoteSession(self._daemon_settings, Connection(self._daemon_settings), "CommRegroup", request)
        self._disconnect()
        return successor

    def standing(self) -> pb.Standing:
        standing: pb.Standing = self._ask("GetStanding")
        return standing

    def root(self) -> Root:
        return Root.from_proto(self._ask("GetCommRootInfo"), self._connection.key)

    def remember(self, state: pb.ClientState) -> None:
        self._connection.start("SetClientState", pb.SetClientStateRequest(handle=self._handle, state=state))

    def lasting_workspace(self, tag: str, size_bytes: int) -> tuple[Array, bool] | None:
        if not (self.config.reattach_timeout and self._connection.is_local):
            return None
        workspace = pb.Workspace(tag=tag, size_bytes=size_bytes)
        with closing(self._open_pipe("-")) as pipe:
            assert isinstance(pipe, PacketSocket)
            self._send_attachment(pipe, pb.Attachment(stream="-", workspace=workspace))
            reply = pipe.receive(pb.CollectiveReply)
            self._pipes.remove(pipe)
            if not reply:
                raise self.why_ended()
            if reply.HasField("error"):
                raise error_from_proto(reply.error)
            if (memory := pipe.importer.find(reply.workspace.region_id, 0, reply.workspace.size_bytes)) is None:
                if shortage := current_shortage():
                    raise resource_error(shortage, self.rank)
                raise HcommError(f"cannot map workspace {tag!r}: no file descriptor was free (see `ulimit -n`)")
        return memory, reply.workspace.is_new

    def _ask(self, method: str) -> Any:
        self._check_open()
        try:
            return self._connection.start(method, pb.CommRequest(handle=self._handle))
        except ValueError:  # Another thread has closed the channel.
            self._check_open()
            raise

    def _send_after_transfers(self, method: str) -> None:
        if self._mailbox and not self._has_ended_transfers:  # Once they have ended, the daemon would not answer.
            self._mailbox.await_posted()
        self._has_ended_transfers = True
        self._send_if_reachable(method, pb.CommRequest(handle=self._handle))

    def _send_if_reachable(self, method: str, request: Message) -> None:
        with suppress(HcommError, ValueError):  # The daemon is gone, or another thread has closed the channel.
            if not self._ended.is_set():
                self._connection.start(method, request)

    def _disconnect(self) -> None:
        self._failure = self._failure or ClosedError(f"communicator {self.name} was destroyed")
        self._ended.set()  # The mailbox may be waiting to learn why its pipe closed.
        if self._mailbox and not self.is_abandoned:
            clock.wait_for(self._mailbox.join, _LEASE_END_WAIT_S)  # Its last replies may still be on their way.
        self._stop_pipes()
        self._connection.close()
        if self._mailbox:
            self._mailbox.join(None)
        for lane in self._lanes:
            lane.close()
        garbage.note_epoch_end()

    @contextmanager
    def _sharing_shortage(self) -> Iterator[None]:
        """For a step that other ranks may be waiting for: a shortage breaks the communicator, and names this rank."""
        try:
            yield
        except Exception as failure:
            shortage = shortage_behind(failure)  # One in the daemon has no cause here, and the daemon has shared it.
            if not shortage:
                raise
            self.break_everywhere(error := resource_error(shortage, self.rank))
            raise error from failure

    @contextmanager
    def _attaching(self, stream: str) -> Iterator[None]:
        """If a pipe cannot be attached, the daemon never hears of the call that needed it, so peers must be told."""
        if self._shortage:  # The daemon may have its end of that pipe, and would refuse another.
            raise copy.copy(self._shortage)
        try:
            with self._sharing_shortage():
                yield
        except ResourceError as error:
            self._shortage = copy.copy(error)
            raise
        except HcommError as error:
            if stream:
                if isinstance(error, DaemonLostError):  # Other calls must name that, and not this abort.
                    self._failure = self._failure or copy.copy(error)
                self.abort(f"it could not attach a stream: {error}")
            raise

    def _attach_stream(self, stream: str) -> Pipe:
        with self._attaching(stream):
            return self._attach(stream)

    def _attach(self, stream: str) -> Pipe:
        """Opens a pipe for the collectives of `stream`, or for sends and receives if that is empty."""
        return self._send_attachment(self._open_pipe(stream), pb.Attachment(stream=stream))

    def _attach_staging_ring(self, stream: str) -> tuple[Pipe, StagingRing]:
        with self._attaching(stream):
            pipe = self._open_pipe(stream)
            staging = Region.create(NOTE_BYTES_MAX + self._geometry.staging_bytes)
            end = self._attach_ring(pipe, stream, staging)
            return pipe, StagingRing(end, staging.as_array(), self._geometry, self._share)

    def _attach_ring(self, pipe: Pipe, stream: str, staging: Region | None = None) -> RingEnd:
        """Shares a new ring with a local daemon, and `staging` if given. Returns this end of the ring."""
        assert isinstance(pipe, PacketSocket)
        with ExitStack() as on_failure:
            on_failure.callback(pipe.close)
            ring = create_ring()
            for region in filter(None, (ring, staging)):
                pipe.share(region)
            staging_id = staging.id if staging else 0
            self._send_attachment(
                pipe, pb.Attachment(stream=stream, ring_region_id=ring.id, staging_region_id=staging_id)
            )
            reply = pipe.receive(pb.CollectiveReply) if stream else pipe.receive(pb.TransferReply)
            if not reply:
                raise self.why_ended()
            if reply.HasField("error"):
                raise error_from_proto(reply.error)
            end = pipe.switch_to_ring(mapped_only(ring).as_array(), is_first=True)
            on_failure.pop_all()
        return end

    def _open_pipe(self, stream: str) -> Pipe:
        with self._lock:
            self._check_open()
            self._pipes.append(self._connection.open_pipe("Collectives" if stream else "Transfers"))
            return self._pipes[-1]

    def _send_attachment(self, pipe: Pipe, attachment: pb.Attachment) -> Pipe:
        """Sends a pipe's first message, which tells the daemon which rank and stream the pipe is for."""
        attachment.handle = self._handle
        pipe.send((pb.CollectiveRequest if attachment.stream else pb.TransferRequest)(attachment=attachment))
        if self._ended.is_set():
            pipe.stop_receiving()
        return pipe

    def _check_open(self) -> None:
        if self._failure:
            raise copy.copy(self._failure)

    def _lease_ended(self, lease: Any) -> None:
        failed = lease.cancelled() or lease.exception()
        if failed and not self._failure:
            self._failure = rpc.carried_error(lease) or self._connection.unreachable(rpc.failure_reason(lease))
        if failed:
            self._stop_pipes()

    def _stop_pipes(self) -> None:
        self._ended.set()
        for pipe in list(self._pipes):
            pipe.stop_receiving()
