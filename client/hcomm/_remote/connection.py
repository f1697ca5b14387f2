"""The gRPC channel to a separate daemon, and the pipes that carry a stream's messages to it."""

import errno
import os
import queue
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, TypeVar

import grpc
from google.protobuf.message import Message

from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import AuthError, ConnectError, DaemonLostError, HcommError
from hcomm_proto.ipc import forks
from hcomm_proto.ipc.packets import PacketSocket
from hcomm_proto.net import rpc
from hcomm_proto.net.address import CLIENT_SOCKET_SUFFIX, UNIX_SCHEME, Address, socket_address
from hcomm_proto.v1 import daemon_pb2_grpc

M = TypeVar("M", bound=Message)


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
            if error := rpc.carried_error(failure):
                raise error from None
            return None
        return reply

    def stop_receiving(self) -> None:
        self._replies.cancel()

    close = stop_receiving


class Connection:
    """A channel to the daemon that `settings.daemon` names. Making one checks that the daemon answers."""

    def __init__(self, settings: Settings) -> None:
        self.address = settings.daemon
        self._socket_path = os.path.abspath(settings.daemon.removeprefix(UNIX_SCHEME))
        self.is_local = settings.daemon.startswith(UNIX_SCHEME)
        # The key that proves the token, and masks a root info's secret on its way to or from the daemon.
        self.key = b"" if self.is_local else settings.token.encode()
        self._answered = False
        self._liveness_timeout_s = settings.liveness_timeout
        with ExitStack() as held:
            if self.is_local:
                with self.translating_errors():
                    target = UNIX_SCHEME + held.enter_context(socket_address(self._socket_path))
                held.enter_context(forks.parent_only_grpc(os.path.basename(self._socket_path)))
            else:
                address = Address.parse(settings.daemon)
                target = f"dns:///{address}"
                held.enter_context(forks.parent_only_grpc(address.port))
            tls, options = None if self.is_local else settings.tls, rpc.channel_options(settings.liveness_timeout)
            self._channel = held.enter_context(
                grpc.secure_channel(target, tls.channel_credentials(), options)
                if tls
                else grpc.insecure_channel(target, options)
            )
            self._stub = daemon_pb2_grpc.DaemonStub(self._channel)
            self._check_health()
            self._answered = True
            self._held = held.pop_all()

    def start(self, method: str, request: Any) -> Any:
        """Calls a method of the daemon, with proof of the token over TCP. Returns the reply, or an iterator of them."""
        metadata: rpc.Metadata = ()
        if not self.is_local:
            if not self.key:
                raise AuthError(f"the daemon at {self.address} needs its token; set HCOMM_TOKEN, or Config(token=...)")
            metadata = rpc.proof_metadata(self._check_health(), self.key, f"/hcomm.v1.Daemon/{method}", "")
        with self.translating_errors():
            return getattr(self._stub, method)(request, metadata=metadata)

    def open_pipe(self, method: str) -> Pipe:
        """A pipe for the streaming `method`: a packet socket to a local daemon, and otherwise a gRPC call."""
        if not self.is_local:
            return StreamPipe(self, method)
        with ExitStack() as held, self.translating_errors():
            connection = held.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            with socket_address(self._socket_path + CLIENT_SOCKET_SUFFIX) as address:
                connection.connect(address)
            held.pop_all()
        return PacketSocket(connection)

    def close(self) -> None:
        self._held.close()

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Turns the errors of gRPC and of sockets into hcomm's own."""
        try:
            yield
        except grpc.RpcError as failure:
            carried = rpc.carried_error(failure)
            if isinstance(carried, AuthError) and not self.is_local:
                raise AuthError(f"the daemon at {self.address} answered: {carried}") from None
            raise carried or self.unreachable(rpc.failure_reason(failure), rpc.classify(failure)) from None
        except HcommError:
            raise
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise ConnectError(
                    f"cannot reach the daemon at {self.address}: {error.strerror}; see `ulimit -n`"
                ) from None
            raise self.unreachable(error.strerror or str(error), rpc.classify(error)) from None

    def unreachable(self, reason: str, kind: rpc.TransportFailure = rpc.TransportFailure.OTHER) -> HcommError:
        """The error for a daemon that does not answer: it is lost if it ever did, and otherwise was never reached."""
        if self._answered and kind is rpc.TransportFailure.SILENCE:
            return DaemonLostError(
                f"the daemon at {self.address} was silent for {self._liveness_timeout_s:g} s (liveness_timeout): "
                "it is frozen, or its network is cut"
            )
        if self._answered:
            return DaemonLostError(f"the daemon at {self.address} is gone ({reason}); see its log")
        return ConnectError(
            f"no daemon answers at {self.address} ({reason}); start one with `hcomm daemon`, or unset HCOMM_DAEMON "
            "to embed one" + ". If it has --tls, set `tls` here too, from the same CA" * (not self.is_local)
        )

    def _check_health(self) -> Any:
        """Calls gRPC's health check. Returns its trailing metadata, which has the challenge for the next proof."""
        check: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(rpc.HEALTH_METHOD)
        with self.translating_errors():
            _, call = check.with_call(b"")
        return call.trailing_metadata()
