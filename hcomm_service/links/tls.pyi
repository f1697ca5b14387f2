import socket as sockets
from typing import final

from hcomm_service.links.connection import Connection
from hcomm_service.links.openssl import TlsContext

@final
class TlsConnection(Connection):
    def __init__(self, socket: sockets.socket, context: TlsContext, *, is_dialler: bool) -> None: ...
    def try_handshake(self) -> int: ...
