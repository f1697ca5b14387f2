"""The gRPC channel to a separate daemon, and the pipes that carry a stream's messages to it."""

import os
import queue
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol, TypeVar

import grpc
from google.protobuf.message import Message

from hcomm._remote.heartbeat import Heartbeat
from hcomm_proto import clock
from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import AuthError, ConnectError, DaemonLostError, HcommError, ResourceError, error_to_proto
from hcomm_proto.ipc import forks
from hcomm_proto.ipc.packets import PacketSocket
from hcomm_proto.net import rpc
from hcomm_proto.net.address import CLIENT_SOCKET_SUFFIX, UNIX_SCHEME, Address, socket_address
from hcomm_proto.resources import check_descriptors, reporting_shortage, resource_error, shortage_behind
from hcomm_proto.v1 import daemon_pb2_grpc

M = TypeVar("M", bound=Message)

# Closing takes no time, unless a message is stuck on its way to a daemon that does not read.
_CLOSE_WAIT_S = 2.0


class Pipe(Protocol):
    """An ordered, two-way stream of protobuf messages between this client and its daemon."""

    def send(self, message: Message) -> None:
        """Sends a message. If the daemon has gone, the next `receive` tells so."""

    def receive(self, message_type: type[M]) -> M | None:
        """Waits for the next message. Returns None once the pipe has ended."""

    def stop_receiving(self) -> None:
        """Ends any `receive`, now or later. Any thread may call it."""

    def close(self) -> None: ...


class StreamPipe:
    """A `Pipe` over a streaming gRPC call, for a daemon that is reached over TCP."""

    def __init__(self, connection: "Connection", method: str) -> None:
        self._requests: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._replies = connection.start(method, iter(self._requests.get, None))
        self._replies.add_done_callback(lambda _: self._requests.put(None))

    def send(self, message: Message) -> None:
        self._requests.put(message)

    def receive(self, message_type: type[M]) -> M | None:
        try:
            reply: M | None = next(self._replies, None)
        except grpc.RpcError as failure:
            error = rpc.carried_error(failure)  # A daemon on a Unix socket sends this as a reply.
            make_reply: Callable[..., M] = message_type  # Every type of reply has that field.
            return make_reply(error=error_to_proto(error)) if error else None
        return reply

    def stop_receiving(self) -> None:
        self._replies.cancel()

    close = stop_receiving


class _CannotConnectError(ResourceError, ConnectError):
    """A shortage kept this process from reaching its daemon. Programs that catch ConnectError for that keep working."""


class Connection:
    """A channel to the daemon that `settings.daemon` names. Making one checks that the daemon answers.

    A thread watches the daemon for as long as the channel is open, and abandons it if it falls silent.
    """

    def __init__(self, settings: Settings) -> None:
        self.address = settings.daemon
        self._socket_path = os.path.abspath(settings.daemon.removeprefix(UNIX_SCHEME))
        self.is_local = settings.daemon.startswith(UNIX_SCHEME)
        # The key that proves the token, and masks a root info's secret on its way to or from the daemon.
        self.key = b"" if self.is_local else settings.token.encode()
        # The calls were cancelled without waiting for the daemon, which may yet wake and act on them.
        self.is_abandoned = False
        self._answered = self._is_silent = False
        self._calls: set[Any] = set()
        with reporting_shortage(None), ExitStack() as held:
            if self.is_local:
                with self.translating_errors():
                    target = UNIX_SCHEME + held.enter_context(socket_address(self._socket_path))
                held.enter_context(forks.parent_only_grpc(os.path.basename(self._socket_path)))
            else:
                address = Address.parse(settings.daemon)
                target = f"dns:///{address}"
                held.enter_context(forks.parent_only_grpc(address.port))
            tls = None if self.is_local else settings.tls
            options = [*rpc.untimed_channel_options(), *(rpc.UNIX_SOCKET_OPTIONS if self.is_local else ())]
            self._channel = held.enter_context(
                grpc.secure_channel(target, tls.channel_credentials(), options)
                if tls
                else grpc.insecure_channel(target, options)
            )
            self._stub = daemon_pb2_grpc.DaemonStub(self._channel)
            self._health: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(rpc.HEALTH_METHOD)
            self._heartbeat = Heartbeat(partial(self._health.future, b""), settings.liveness_timeout)
            self._watcher = threading.Thread(target=self._watch, name="hcomm-heartbeat", daemon=True)
            self._held = held.pop_all()
        with reporting_shortage(None), ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._watcher.start()
            self._check_health()
            self._answered = True
            on_failure.pop_all()

    def start(self, method: str, request: Any) -> Any:
        """Calls a method of the daemon, with proof of the token over TCP. Returns the reply, or an iterator of them."""
        metadata: rpc.Metadata = ()
        if not self.is_local:
            if not self.key:
                raise AuthError(f"the daemon at {self.address} needs its token; set HCOMM_TOKEN, or Config(token=...)")
            metadata = rpc.proof_metadata(self._check_health(), self.key, f"/hcomm.v1.Daemon/{method}", "")
        with self.translating_errors():
            invoke = getattr(self._stub, method)
            if isinstance(invoke, grpc.UnaryUnaryMultiCallable):
                return self._complete(invoke.future(request, metadata=metadata)).result()
            return self._track(invoke(request, metadata=metadata))

    def open_pipe(self, method: str) -> Pipe:
        """A pipe for the streaming `method`: a packet socket to a local daemon, and otherwise a gRPC call."""
        if not self.is_local:
            return StreamPipe(self, method)
        with ExitStack() as held, self.translating_errors():
            connection = held.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            forks.parent_only(connection).setblocking(True)  # The program may have set a default timeout.
            with socket_address(self._socket_path + CLIENT_SOCKET_SUFFIX) as address:
                connection.connect(address)
            held.pop_all()
        return PacketSocket(connection)

    def limit_silence(self, silence_s_max: float) -> None:
        """From now on, abandons the daemon after this much silence, if that is less than `liveness_timeout`."""
        self._heartbeat.silence_s_max = min(self._heartbeat.silence_s_max, silence_s_max)

    def abandon(self) -> None:
        """Ends every call without waiting for the daemon, and closes the channel."""
        self.is_abandoned = True
        for call in self._calls.copy():
            call.cancel()
        self._heartbeat.stop()

    def close(self) -> None:
        self._heartbeat.stop()
        if self._watcher.ident is None:
            self._held.close()
        elif not self.is_abandoned and self._watcher is not threading.current_thread():
            self._watcher.join(_CLOSE_WAIT_S)

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Turns the errors of gRPC and of sockets into hcomm's own."""
        try:
            yield
        except grpc.RpcError as failure:
            carried = rpc.carried_error(failure)
            if isinstance(carried, AuthError) and not self.is_local:
                raise AuthError(f"the daemon at {self.address} answered: {carried}") from None
            if not carried and not self._answered:  # gRPC does not say that it found no descriptor free.
                with reporting_shortage(None):
                    check_descriptors()
            raise carried or self.unreachable(rpc.failure_reason(failure)) from None
        except HcommError:
            raise
        except (grpc.FutureCancelledError, ValueError):  # The second is for a channel that is closed.
            if not self.is_abandoned:
                raise
            raise self.unreachable("this client stopped waiting for it") from None
        except (OSError, RuntimeError) as error:  # The second is for a thread that gRPC cannot start.
            if shortage := shortage_behind(error):
                raise _CannotConnectError(str(resource_error(shortage, None))) from error
            if not isinstance(error, OSError):
                raise
            raise self.unreachable(error.strerror or str(error)) from None

    def unreachable(self, reason: str) -> HcommError:
        """The error for a daemon that does not answer: it is lost if it ever did, and otherwise was never reached."""
        if self._is_silent:
            reason = f"silent for {self._heartbeat.silence_s_max:g} s (liveness_timeout)"
        if self._answered and self._is_silent:
            return DaemonLostError(f"the daemon at {self.address} was {reason}: it is frozen, or its network is cut")
        if self._answered:
            paused_s = clock.paused_since_s(self._heartbeat.heard_at_s)
            if not self.is_local and paused_s > self._heartbeat.silence_s_max:
                return DaemonLostError(
                    f"this client was silent for {paused_s:.0f} s, and the daemon at {self.address} has hung up "
                    f"({reason}): it gave up on the client's host, or has ended; see its log"
                )
            return DaemonLostError(f"the daemon at {self.address} is gone ({reason}); see its log")
        return ConnectError(
            f"no daemon answers at {self.address} ({reason}); start one with `hcomm daemon`, or unset HCOMM_DAEMON "
            "to embed one" + ". If it has --tls, set `tls` here too, from the same CA" * (not self.is_local)
        )

    def _check_health(self) -> Any:
        """Calls gRPC's health check. Returns its trailing metadata, which has the challenge for the next proof."""
        with self.translating_errors():
            return self._complete(self._health.future(b"")).trailing_metadata()

    def _complete(self, call: Any) -> Any:
        """Waits for a unary call, and returns it if it succeeds. A blocking call could not be cancelled."""
        try:
            self._track(call).result()
        except BaseException:
            call.cancel()
            raise
        return call

    def _track(self, call: Any) -> Any:
        """Lets `abandon` cancel a call. Closing the channel does not end one whose message is stuck on its way."""
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        if self.is_abandoned:
            call.cancel()
        return call

    def _watch(self) -> None:
        """The watcher thread. It also closes the channel, which can take until a frozen daemon wakes or dies."""
        with self._held:
            if self._heartbeat.wait_for_silence():
                self._is_silent = True
                self.abandon()
