"""The memory socket between a client and its daemon: protobuf messages and regions, one to a packet."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np
from google.protobuf.message import Message

from hcomm_proto import forks
from hcomm_proto.parts import Part
from hcomm_proto.regions import Region, RegionExporter, RegionImporter, locate
from hcomm_proto.v1.daemon_pb2 import Placement

M = TypeVar("M", bound=Message)

PACKET_BYTES_MAX = 128 << 10
PLACEMENTS_MAX = 1024  # More would not fit in a packet.
_EMPTY_MESSAGE = b"\x01"  # An empty packet would look like the end.


class PacketSocket:
    """Blocking. One thread may send while another receives."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._connection = forks.parent_only(connection)
        self._exporter = RegionExporter(connection)
        self.importer = RegionImporter(connection, packet_bytes_max=PACKET_BYTES_MAX, own=True)

    def send(self, message: Message) -> None:
        """If the other end has gone, `receive` will say so."""
        try:  # noqa: SIM105  `suppress` would cost a microsecond of every call.
            self._connection.send(message.SerializeToString() or _EMPTY_MESSAGE, socket.MSG_NOSIGNAL)
        except OSError:
            pass

    def receive(self, message_type: type[M]) -> M | None:
        """None at the end."""
        try:
            packet = self.importer.receive()
        except ConnectionResetError:
            return self.receive(message_type)  # Reported once, ahead of any last packets.
        except OSError:
            return None
        if packet == _EMPTY_MESSAGE:
            return message_type()
        return message_type.FromString(packet) if packet else None

    def share(self, region: Region) -> None:
        with suppress(ConnectionError):
            self._exporter.export(region)

    def place(self, parts: Sequence[Part]) -> list[Placement] | None:
        """Where the other end finds each part; None unless all are in shared memory."""
        placements = []
        for part in parts:
            if not isinstance(part, np.ndarray):
                return None
            if not part.size:
                placements.append(Placement())
            elif found := locate(part):
                self.share(found[0])
                placements.append(Placement(region_id=found[0].id, offset_bytes=found[1]))
            else:
                return None
        return placements

    def stop_receiving(self) -> None:
        """From any thread."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        self._connection.close()
        self.importer.clear()
