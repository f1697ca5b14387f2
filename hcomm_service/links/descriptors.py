"""Receiving a descriptor from a peer without losing it.

If the receiver has no descriptor free, the kernel delivers the packet and drops the descriptor. The peer sends it only
once. So the receiver first peeks, which leaves both in the socket for another attempt.
"""

import errno
import os
import socket
import struct
import time
from collections.abc import Callable

from hcomm_proto.ipc.regions import RegionImporter
from hcomm_proto.resources import retry_pauses_s, shortage_behind

_DESCRIPTOR = struct.Struct("i")
_PACKET_BYTES_MAX = 64


def peek_descriptor(connection: socket.socket) -> int | None:
    """Opens the descriptor that comes with the next packet, if one does. Raises OSError if none is free."""
    _, rights, flags, _ = connection.recvmsg(
        1, socket.CMSG_LEN(_DESCRIPTOR.size), socket.MSG_PEEK | socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
    )
    descriptors: list[int] = [descriptor for _, _, data in rights for (descriptor,) in _DESCRIPTOR.iter_unpack(data)]
    if flags & socket.MSG_CTRUNC and not descriptors:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return descriptors[0] if descriptors else None


class PatientImporter(RegionImporter):
    """Maps the regions that a shm link's peer sends. It waits for up to `patience_s` if no descriptor is free."""

    def __init__(self, connection: socket.socket, patience_s: float, ran_out: Callable[[str], None]) -> None:
        """`ran_out` is told of a shortage that has cost a region, on the thread that uses the link."""
        super().__init__(connection, packet_bytes_max=_PACKET_BYTES_MAX, own=False)
        self._patience_s = patience_s
        self._ran_out = ran_out

    def receive_one(self, flags: int = 0) -> bytes | None:
        pauses_s = retry_pauses_s(self._patience_s)
        while shortage := self._shortage():
            if (pause_s := next(pauses_s, None)) is None:
                self._patience_s = 0  # More regions may be waiting, and the call has failed.
                self._ran_out(shortage)
                break
            time.sleep(pause_s)
        try:
            return super().receive_one(flags)
        except OSError as error:
            if shortage := shortage_behind(error):
                self._ran_out(shortage)
            raise

    def _shortage(self) -> str:
        try:
            if (descriptor := peek_descriptor(self._connection)) is not None:
                os.close(descriptor)
        except OSError as error:
            return shortage_behind(error)
        return ""
