"""How hcomm uses gRPC at both ends: options, proofs and errors."""

import math
import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any

import grpc

from hcomm_proto import limits
from hcomm_proto.errors import (
    AuthError,
    CommTimeoutError,
    HcommError,
    InvalidArgumentError,
    NotFoundError,
    NotSupportedError,
    error_from_proto,
    printable,
)
from hcomm_proto.limits import GRPC_MESSAGE_BYTES_MAX, HANDSHAKE_S
from hcomm_proto.net import auth, certificates
from hcomm_proto.net.certificates import CERTIFIED_NAME
from hcomm_proto.v1 import common_pb2

ERROR_KEY = "hcomm-error-bin"
HEALTH_METHOD = "/grpc.health.v1.Health/Check"
HEALTH_WATCH_METHOD = "/grpc.health.v1.Health/Watch"
Metadata = tuple[tuple[str, str], ...]


class TransportFailure(Enum):
    """Why a call got no answer, as `classify` finds it."""

    # Nothing came back in time. The callee is frozen, or the network is cut.
    SILENCE = auto()
    # The host answered that nothing listens on that port.
    REFUSED = auto()
    # The connection was made, and then closed or reset.
    HUNG_UP = auto()
    # There is no route to the host, as while a network is out.
    UNREACHABLE = auto()
    # The TLS handshake failed.
    TLS = auto()
    # Anything else, including an error that the callee itself raised.
    OTHER = auto()


_OS_FAILURES = (
    ((TimeoutError,), TransportFailure.SILENCE),
    ((ConnectionRefusedError,), TransportFailure.REFUSED),
    ((ConnectionResetError, BrokenPipeError), TransportFailure.HUNG_UP),
)
_GRPC_FAILURES = (
    # "Endpoint closing" is gRPC giving up on a TLS handshake of its own.
    (re.compile("ping|keepalive|timed out|timeout|deadline|endpoint closing", re.IGNORECASE), TransportFailure.SILENCE),
    (re.compile("refused", re.IGNORECASE), TransportFailure.REFUSED),
    (re.compile("closed|reset|broken pipe|end of tcp stream", re.IGNORECASE), TransportFailure.HUNG_UP),
    (re.compile("unreachable|no route", re.IGNORECASE), TransportFailure.UNREACHABLE),
)
_TLS_WORDS = re.compile(
    r"CERTIFICATE_VERIFY_FAILED: [a-z][\w -]*|\w*(?:CERTIFICATE|WRONG_VERSION_NUMBER|_ALERT_)\w*"
    r"|(?:Peer name|Hostname Verification)[\w ]*"
)
# When gRPC cannot make a socket, it appends the raw `sockaddr` to its message. That starts with a control character.
_FROM_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f].*", re.DOTALL)
_MILLISECONDS_MAX = 2**31 - 1  # gRPC takes this as infinite.
# gRPC skips a ping after other traffic, so a silence may be two intervals old before its timing starts.
_PING_INTERVAL_S_MAX = 0.4
_STATUS_CODES: dict[type[HcommError], grpc.StatusCode] = {
    InvalidArgumentError: grpc.StatusCode.INVALID_ARGUMENT,
    NotSupportedError: grpc.StatusCode.UNIMPLEMENTED,
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    AuthError: grpc.StatusCode.UNAUTHENTICATED,
    CommTimeoutError: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_COMMON_OPTIONS = [
    ("grpc.max_receive_message_length", GRPC_MESSAGE_BYTES_MAX),
    ("grpc.max_send_message_length", GRPC_MESSAGE_BYTES_MAX),
    ("grpc.http2.max_pings_without_data", 0),
]
# With these, gRPC sets no TCP_USER_TIMEOUT, and waits for ever for answers to its own frames. Each of its timers would
# end the calls of a process that is only paused.
_NO_TIMERS_OPTIONS = [
    ("grpc.keepalive_time_ms", _MILLISECONDS_MAX),
    ("grpc.keepalive_timeout_ms", _MILLISECONDS_MAX),
    ("grpc.http2.ping_timeout_ms", _MILLISECONDS_MAX),
    ("grpc.http2.settings_timeout", _MILLISECONDS_MAX),
]
# gRPC sizes its window and frames by timing a ping after each message, which wakes an idle daemon at every heartbeat.
# A Unix socket has no delay to measure, and is as fast with these fixed sizes.
UNIX_SOCKET_OPTIONS = [
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
    ("grpc.http2.max_frame_size", 4 << 20),
]


def _milliseconds(duration_s: float) -> int:
    return int(min(duration_s * 1000, _MILLISECONDS_MAX))


def _keepalive_options(liveness_timeout_s: float, ping_timeout_s: float | None = None) -> list[tuple[str, Any]]:
    """Pings are sent and answered by gRPC's own threads, so a process that holds its GIL still counts as alive."""
    timeout_ms = _milliseconds(liveness_timeout_s if ping_timeout_s is None else ping_timeout_s)
    return [
        ("grpc.keepalive_time_ms", int(min(liveness_timeout_s / 2, _PING_INTERVAL_S_MAX) * 1000) + 1),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),  # Without this one, a stopped peer goes unnoticed.
    ]


def channel_options(liveness_timeout_s: float, *, ping_timeout_s: float | None = None) -> list[tuple[str, Any]]:
    """gRPC's options for a caller. The callee counts as silent if a ping is unanswered for `liveness_timeout_s`.

    `ping_timeout_s`, which may be infinite, replaces that time for pings, but not for connecting.
    """
    return [
        *_COMMON_OPTIONS,
        *_keepalive_options(liveness_timeout_s, ping_timeout_s),
        ("grpc.max_metadata_size", 1 << 17),  # An error may list thousands of ranks.
        ("grpc.absolute_max_metadata_size", 1 << 18),
        ("grpc.ssl_target_name_override", CERTIFIED_NAME),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        ("grpc.service_config_disable_resolution", 1),
        ("grpc.use_local_subchannel_pool", 1),  # Or bulk data would share a connection with pings.
        # In spite of its name, how long one attempt to connect may take.
        ("grpc.min_reconnect_backoff_ms", _milliseconds(max(liveness_timeout_s, 1))),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 500),
    ]


def untimed_channel_options() -> list[tuple[str, Any]]:
    """gRPC's options for a caller that judges the callee's silence by itself, even while connecting."""
    return list((dict(channel_options(math.inf)) | dict(_NO_TIMERS_OPTIONS)).items())


def server_options(client_liveness_timeout_s: float | None, *, serves_clients: bool = True) -> list[tuple[str, Any]]:
    """gRPC's options for a server. With `client_liveness_timeout_s`, it pings its callers too."""
    return [
        *_COMMON_OPTIONS,
        *(_keepalive_options(client_liveness_timeout_s) if client_liveness_timeout_s else _NO_TIMERS_OPTIONS),
        ("grpc.so_reuseport", 0),  # Or two jobs on one port would each get half of the other's ranks.
        ("grpc.server_handshake_timeout_ms", _milliseconds(HANDSHAKE_S)),
        ("grpc.max_connection_idle_ms", _milliseconds(HANDSHAKE_S)),  # hcomm's own are never idle.
        ("grpc.max_allowed_incoming_connections", limits.connections_max()),
        (
            "grpc.max_concurrent_streams",
            limits.CALLS_PER_CLIENT_MAX if serves_clients else limits.CALLS_PER_CONNECTION_MAX,
        ),
        ("grpc.max_metadata_size", limits.REQUEST_METADATA_BYTES_MAX),
        ("grpc.absolute_max_metadata_size", limits.REQUEST_METADATA_BYTES_MAX),
        # Calls queue up while the process holds its GIL. By default gRPC drops them beyond 1,000, or after 30 s.
        ("grpc.server.max_pending_requests", limits.CONNECTIONS_MAX),
        ("grpc.server.max_pending_requests_hard_limit", limits.CONNECTIONS_MAX),
        ("grpc.server_max_unrequested_time_in_server", _MILLISECONDS_MAX // 1000),  # In seconds.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 1),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def metadata_value(metadata: Iterable[Any] | None, key: str) -> Any:
    """The value of `key` in a call's metadata, or "" if it has none."""
    return next((value for name, value in metadata or () if name == key), "")


def proof_metadata(health_metadata: Iterable[Any] | None, secret: bytes, method: str, scope: str) -> Metadata:
    """The metadata that authenticates one call. `health_metadata`, from a health check, has the challenge."""
    challenge = metadata_value(health_metadata, auth.CHALLENGE_KEY)
    return (auth.SCOPE_KEY, scope), (auth.PROOF_KEY, auth.proof(secret, challenge, method, scope))


def status_code(error: HcommError) -> grpc.StatusCode:
    """The gRPC status that a call ends with when its handler raises `error`."""
    return _STATUS_CODES.get(type(error), grpc.StatusCode.ABORTED)


def failure_reason(failure: Any) -> str:
    """The part of a failed call's message that is worth showing to a user."""
    message = _FROM_CONTROL_CHARACTER.sub("", failure.details() or "") or failure.code().name
    return printable(message.rpartition(": ")[2])


def classify(failure: Any) -> TransportFailure:
    """Why a call got no answer. `failure` is a failed gRPC call, or an OSError.

    This is the only place where hcomm reads the text of a failure, and it has no choice. gRPC reports a refused
    connection, a reset, a missed ping and a bad certificate all as UNAVAILABLE, and only the message tells them apart.
    Everything else is given the result.
    """
    if isinstance(failure, OSError):
        return next((kind for types, kind in _OS_FAILURES if isinstance(failure, types)), TransportFailure.OTHER)
    if failure.code() is grpc.StatusCode.UNAVAILABLE and _TLS_WORDS.search(failure.details() or ""):
        return TransportFailure.TLS
    if metadata_value(failure.trailing_metadata(), ERROR_KEY):  # The callee answered, with an error of its own.
        return TransportFailure.OTHER
    reason = failure_reason(failure)
    return next((kind for words, kind in _GRPC_FAILURES if words.search(reason)), TransportFailure.OTHER)


def carried_error(failure: Any) -> HcommError | None:
    """The error that the callee raised, or an AuthError if TLS failed. None if the call failed in another way."""
    if classify(failure) is TransportFailure.TLS:
        reason = printable(_TLS_WORDS.findall(failure.details())[0])  # The message's last words may be just "OK".
        return AuthError(certificates.explain(reason))
    encoded = metadata_value(failure.trailing_metadata(), ERROR_KEY)
    return error_from_proto(common_pb2.Error.FromString(encoded)) if encoded else None
