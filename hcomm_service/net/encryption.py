"""Puts TLS on the connections of tcp links. Its handshake comes before hcomm's own, and shares its time limit."""

import functools
import logging
import select
import socket
from contextlib import suppress

from hcomm_proto.errors import AuthError
from hcomm_proto.net.tls import Tls
from hcomm_service.links.connection import Connection
from hcomm_service.links.openssl import TlsContext
from hcomm_service.links.tls import TlsConnection
from hcomm_service.net.sockets import readable, writable

# More than the rest of a refused caller's handshake.
_DISCARDS_MAX, _DISCARD_BYTES = 64, 4096

logger = logging.getLogger("hcomm")


@functools.lru_cache(maxsize=16)
def context_for(tls: Tls) -> TlsContext:
    """Raises NotSupportedError if this process cannot encrypt a tcp link."""
    return TlsContext(tls)


def wrap(connected: socket.socket, context: TlsContext | None, *, is_dialler: bool) -> Connection:
    """The connection is in clear if there is no context."""
    return TlsConnection(connected, context, is_dialler=is_dialler) if context else Connection(connected)


async def start(connection: Connection) -> None:
    """Runs the TLS handshake, if the connection needs one. Raises OSError, or AuthError for a refused certificate."""
    while isinstance(connection, TlsConnection) and (event := connection.try_handshake()):
        await (readable if event == select.POLLIN else writable)(connection.socket)


async def turn_away(caller: socket.socket, error: AuthError) -> None:
    """Logs a refusal, and waits for the caller to hang up. Closing first would send a reset in place of the alert."""
    _log_once(str(error))
    with suppress(OSError):
        caller.shutdown(socket.SHUT_WR)
        for _ in range(_DISCARDS_MAX):
            await readable(caller)
            if not caller.recv(_DISCARD_BYTES):
                break


@functools.cache  # There are only a few reasons, so callers cannot fill the log.
def _log_once(reason: str) -> None:
    logger.warning("a caller at the data port was turned away: %s", reason)
