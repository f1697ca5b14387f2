"""The tcp link: frames end to end on a non-blocking socket."""

import fcntl
import select
import socket
import struct
import termios
from collections import deque
from contextlib import suppress

import numpy as np

from hcomm_proto.dtypes import BYTE, Array, DType
from hcomm_service.algorithms.schedule import LINK_WINDOW_FRAMES
from hcomm_service.links.frames import HEADER_OFFSET, PAYLOAD_OFFSET
from hcomm_service.links.link import LEND, Link, LinkClosedError

# Up to this size, copying a payload next to its header costs less than a second buffer or a second system call.
JOINED_BYTES_MAX = 16 << 10
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)


class TcpLink(Link):
    kind = "tcp"

    def __init__(self, peer: int, backlog: set[Link], connection: socket.socket, frame_bytes_max: int) -> None:
        super().__init__(peer, backlog)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._connection = connection
        # What the socket has not yet taken of each frame.
        self._unsent: deque[list[memoryview]] = deque()
        self._frame = np.empty(PAYLOAD_OFFSET + frame_bytes_max, BYTE)
        self._frame_bytes = self._frame.data
        self._received_to = HEADER_OFFSET

    def try_send(self, header: bytes, payload: Array | None, mode: int) -> bool:
        if self._unsent and not self.flush() and len(self._unsent) >= LINK_WINDOW_FRAMES:
            return False
        if self.broken:
            raise LinkClosedError(self.peer, self.broken)
        if payload is None or payload.nbytes <= JOINED_BYTES_MAX:
            frame = header if payload is None else header + payload.tobytes()
            sent_bytes = 0
            if not self._unsent:
                try:  # noqa: SIM105  `suppress` is slow.
                    sent_bytes = self._connection.send(frame, _NO_SIGNAL)
                except OSError:  # `flush` meets the error again.
                    pass
                if sent_bytes == len(frame):
                    return True
            pieces = [memoryview(frame)[sent_bytes:]]
        else:
            pieces = [memoryview(header), payload.view(BYTE).data]
        self._unsent.append(pieces)
        if not self.flush():
            self._backlog.add(self)
            if not mode & LEND:
                pieces[-1] = memoryview(pieces[-1].tobytes())
        if self.broken:
            raise LinkClosedError(self.peer, self.broken)
        return True

    def flush(self) -> bool:
        while self._unsent:
            pieces = self._unsent[0]
            try:
                sent_bytes = self._connection.sendmsg(pieces, (), _NO_SIGNAL)
            except BlockingIOError:
                return False
            except OSError as error:
                self.broken = error.strerror or str(error)
                self._unsent.clear()
                break
            while pieces and sent_bytes >= len(pieces[0]):
                sent_bytes -= len(pieces.pop(0))
            if pieces:
                pieces[0] = pieces[0][sent_bytes:]
                return False
            self._unsent.popleft()
        self._backlog.discard(self)
        return True

    def peek(self, expected_payload_bytes: int = 0) -> bytes | None:
        if self._received_to < PAYLOAD_OFFSET:
            stop = PAYLOAD_OFFSET + (expected_payload_bytes if expected_payload_bytes <= JOINED_BYTES_MAX else 0)
            self._receive(self._frame_bytes[self._received_to : stop])
            if self._received_to < PAYLOAD_OFFSET:
                return None
        return self._frame_bytes[HEADER_OFFSET:PAYLOAD_OFFSET].tobytes()

    def view(self, dtype: DType, size_bytes: int) -> Array | None:
        stop = PAYLOAD_OFFSET + size_bytes
        if self._received_to < stop:
            self._receive(self._frame_bytes[self._received_to : stop])
            if self._received_to < stop:
                return None
        return self._frame[PAYLOAD_OFFSET:stop].view(dtype)

    def read_into(self, target: Array) -> bool:
        if target.nbytes <= JOINED_BYTES_MAX:
            return super().read_into(target)
        self._receive(target.view(BYTE).data[self._received_to - PAYLOAD_OFFSET :])
        if self._received_to < PAYLOAD_OFFSET + target.nbytes:
            return False
        self.release()
        return True

    def release(self) -> None:
        self._received_to = HEADER_OFFSET

    def arm(self, *, reading: bool) -> tuple[int, int]:
        return self._connection.fileno(), select.POLLIN * reading | select.POLLOUT * bool(self._unsent)

    def poison(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def finish(self) -> bool:
        if not self.flush():
            return False
        try:
            # Our FIN hurries the peer's delayed acknowledgement, and counts as one byte.
            self._connection.shutdown(socket.SHUT_WR)
            unacknowledged_bytes: int = struct.unpack("i", fcntl.ioctl(self._connection, termios.TIOCOUTQ, b"\0" * 4))[
                0
            ]
        except OSError:
            return True
        return unacknowledged_bytes <= 1

    def close(self) -> None:
        self._connection.close()

    def _receive(self, into: memoryview) -> None:
        try:
            received_bytes = self._connection.recv_into(into)
        except BlockingIOError:
            return
        except OSError as error:
            raise LinkClosedError(self.peer, error.strerror or str(error)) from None
        if not received_bytes:
            raise LinkClosedError(self.peer, "its connection was closed")
        self._received_to += received_bytes
