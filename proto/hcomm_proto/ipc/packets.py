"""The Unix socket between a client and a local daemon. Each packet is a protobuf message or a shared region."""

import socket
from contextlib import suppress
from typing import TypeVar

from google.protobuf.message import Message

from hcomm_proto.dtypes import Array
from hcomm_proto.ipc import forks
from hcomm_proto.ipc.regions import Region, RegionExporter, RegionImporter
from hcomm_proto.ipc.ring import RingEnd

M = TypeVar("M", bound=Message)

PACKET_BYTES_MAX = 128 << 10
_EMPTY_MESSAGE = b"\x01"  # An empty packet would look like the end.


class PacketSocket:
    """One end of that socket. Its calls block, and one thread may send while another receives."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._connection = forks.parent_only(connection)
        self._exporter = RegionExporter(connection)
        self.importer = RegionImporter(connection, packet_bytes_max=PACKET_BYTES_MAX, own=True)
        self._ring_end: RingEnd | None = None
        self._is_stopped = False

    def send(self, message: Message) -> None:
        """Sends a message. If the other end has gone it raises nothing, and the next `receive` returns None."""
        try:  # noqa: SIM105  `suppress` would cost a microsecond of every call.
            self._connection.send(message.SerializeToString() or _EMPTY_MESSAGE, socket.MSG_NOSIGNAL)
        except OSError:
            pass

    def receive(self, message_type: type[M]) -> M | None:
        """Waits for the next message. Returns None once the other end has gone, or receiving was stopped."""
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
        """Lets the other end map `region`."""
        with suppress(ConnectionError):
            self._exporter.export(region)

    def switch_to_ring(self, memory: Array, *, is_first: bool) -> RingEnd:
        """Moves messages to a ring in the shared `memory`. The socket then carries only regions and wake-ups."""
        self._ring_end = RingEnd(
            self._connection, memory, is_first=is_first, exporter=self._exporter, importer=self.importer
        )
        if self._is_stopped:
            self._ring_end.stop_receiving()
        return self._ring_end

    def stop_receiving(self) -> None:
        """Ends any wait for a message, now or later. Any thread may call it."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RD)
        self._is_stopped = True
        if ring_end := self._ring_end:
            ring_end.stop_receiving()

    def close(self) -> None:
        ring_end, self._ring_end = self._ring_end, None
        if ring_end:
            ring_end.close()
        self._connection.close()
        self.importer.clear()
