"""The tcp link: frames end to end on a connection, which may be replaced without losing or repeating a byte.

Large payloads go from and to the caller's arrays. Each end keeps what it has sent in a `SendLog`, until the other
says that it has consumed it. When a connection fails, the link's methods give PENDING, and the control loop makes a
new one. The two ends tell each other their `Position`, and go on from there.

The lane's thread may be elsewhere when frames must be sent again, so the control loop writes those. That is why this
link, unlike the others, has a lock.
"""

from libc.stdint cimport SIZE_MAX, uint32_t
from libc.string cimport memset
from posix.uio cimport iovec

from hcomm_proto.ipc.ring cimport WANTS_CELLS, WANTS_ROOM
from hcomm_proto.ipc.sync cimport lock, unlock
from hcomm_proto.ipc.system cimport POLLIN, POLLOUT
from hcomm_service.links.connection cimport Connection
from hcomm_service.links.link cimport CLOSED, LEND, PENDING, READY, Backlog, Header, Mode
from hcomm_service.links.records cimport ACKNOWLEDGEMENT, END, window_cost_bytes

import fcntl
import socket
import struct
import termios
from contextlib import suppress

# Up to this size, copying a payload next to its header costs less than writing two pieces.
cdef size_t JOINED_BYTES = 2 << 10
JOINED_BYTES_MAX = JOINED_BYTES
# Enough for the acknowledgements that may be waiting, and little to copy if a frame comes first.
cdef size_t ACKNOWLEDGEMENTS_BYTES = 4 << 10
cdef size_t ACKNOWLEDGED_AT_BYTES_MIN = 256 << 10
cdef const char* LINK_CLOSED = "its connection was closed"
cdef PyObject* NONE = <PyObject*>None


cdef class TcpLink(Link):
    """A link over one TCP connection at a time. It has none until `attach` is called."""

    def __init__(self, int peer, LinkGroup group not None, interrupted, size_t window_bytes, Backlog backlog=None):
        """Any thread may call `interrupted(reason)`. The control loop must then call `attach` or `give_up`.

        Both ends must have the same `window_bytes`. Up to three quarters of it can be sent and not yet read.
        """
        Link.__init__(self, peer, "tcp", backlog or group.backlog, group.frame_bytes_max)
        self._group, self._interrupted, self.descriptor = group, interrupted, -1
        self._log, self._buffer = SendLog(window_bytes), ReceiveBuffer(self.frame_bytes_max, window_bytes)
        self._reader = self._writer = NONE
        # Ranks that answer each frame with one of their own never need a separate acknowledgement.
        self._acknowledged_at_bytes = min(
            max(window_cost_bytes(self.frame_bytes_max), ACKNOWLEDGED_AT_BYTES_MIN) + 1, window_bytes // 4
        )

    # For the lane's thread.

    cdef Status send(self, const Header* header, const char* payload, Mode mode) noexcept nogil:
        lock(&self._lock)
        self._blocked_bytes = header.payload_bytes + 1
        if self._is_blocked():
            self._write()
            self._read_acknowledgements(SIZE_MAX)
            if self._is_blocked():
                return self._unlock(PENDING)
        self._blocked_bytes = 0
        if not self._is_closed and not self._log.add(header, payload):
            self._is_out_of_memory = True
            self._close(NULL)
        if header.payload_bytes <= JOINED_BYTES:
            self._log.copy_newest()
        self._write()
        if mode != LEND:  # Only now, so that the peer can read while we copy.
            self._log.copy_newest()
        if self._is_closed:
            self._unlock(CLOSED)
            return self.fail_sending(self._ending or LINK_CLOSED)
        return self._unlock(READY)

    cdef Status push(self) noexcept nogil:
        lock(&self._lock)
        self._write()
        if self._is_blocked():
            self._read_acknowledgements(SIZE_MAX)
        return self._end_flush()

    cdef Status flush(self) noexcept nogil:
        lock(&self._lock)
        if self._write() == READY and self._log.lent_bytes:
            if self._log.lent_bytes >= self._acknowledged_at_bytes:
                self._read_acknowledgements(ACKNOWLEDGEMENTS_BYTES)
            self._log.copy_lent()
        return self._end_flush()

    cdef Status peek(self, size_t expected_payload_bytes) noexcept nogil:
        lock(&self._lock)
        cdef Status status = self._buffer.peek(<Connection>self._readable(), expected_payload_bytes, &self.header)
        status = self._after_reading(status)
        if status != READY and self._buffer.has_frame():  # It came just before the connection failed.
            status = self._buffer.peek(None, expected_payload_bytes, &self.header)
        return self._unlock(status) if status != CLOSED else self._fail_reading()

    cdef Status view(self, const char** payload) noexcept nogil:
        lock(&self._lock)
        cdef Status status = self._after_reading(self._buffer.view(<Connection>self._readable(), payload))
        return self._unlock(status) if status != CLOSED else self._fail_reading()

    cdef void unview(self) noexcept nogil:
        lock(&self._lock)
        self._buffer.is_viewed = False
        unlock(&self._lock)

    cdef Status read_into(self, char* target, bint streams) noexcept nogil:
        lock(&self._lock)
        cdef Status status = self._after_reading(self._buffer.read_into(<Connection>self._readable(), target))
        if status == READY:
            self._release()
        return self._unlock(status) if status != CLOSED else self._fail_reading()

    cdef Status release(self) noexcept nogil:
        lock(&self._lock)
        self._release()
        return self._unlock(READY)

    cdef short arm(self, uint32_t wants) noexcept nogil:
        cdef short events = 0
        lock(&self._lock)
        if self._readable() != NONE and (wants & WANTS_CELLS or (wants & WANTS_ROOM and self._is_blocked())):
            events, self.descriptor = POLLIN, (<Connection>self._reader).descriptor
        if self._writer != NONE and self._has_unwritten():
            events, self.descriptor = events | POLLOUT, (<Connection>self._writer).descriptor
        self._must_wake = False
        unlock(&self._lock)
        return events

    cdef Status fail(self, const char* reason) noexcept nogil:
        # The caller may now give lent memory back to its owner.
        lock(&self._lock)
        self._close(NULL)
        unlock(&self._lock)
        return Link.fail(self, reason)

    def closed_error(self):
        if self._is_out_of_memory or self._buffer.is_out_of_memory:
            return MemoryError()
        if self.cause and self.last_failure == LINK_CLOSED:
            self.last_failure = NULL
        return Link.closed_error(self)

    # For the control loop.

    @property
    def is_closed(self):
        return self._is_closed

    @property
    def is_connected(self):
        return self._writer != NONE

    def hold(self):
        """Stops using the connection, and returns this end's position. `attach` or `read_on` must follow."""
        cdef Position position
        with nogil:
            lock(&self._lock)
            self._is_held, self._writer, position = True, NONE, self._buffer.position()
            unlock(&self._lock)
        return position.consumed_count, position.started_count, position.missing_bytes

    def read_on(self):
        """Goes back to reading the old connection. A peer that has left may have put its last frames there."""
        with nogil:
            lock(&self._lock)
            self._is_held, self._must_wake = False, True
            unlock(&self._lock)
        self._group.wake()

    def attach(self, Connection connection not None, position):
        """Goes on over a new connection, which it then owns. Returns False if `position` is not where the peer can be.

        Call `pump` afterwards.
        """
        cdef Position peer_position = Position(position[0], position[1], position[2])
        cdef bint is_attached
        with nogil:
            lock(&self._lock)
            is_attached = self._attach(<PyObject*>connection, peer_position)
            unlock(&self._lock)
        if is_attached:
            old, self.connection = self.connection, connection
            if old:
                old.close()
            self._group.wake()
        return is_attached

    def pump(self):
        """Writes what the connection takes. Returns True once nothing is left, or there is no connection."""
        cdef const char* interruption
        cdef bint is_done
        with nogil:
            lock(&self._lock)
            is_done = self._write() != PENDING or self._writer == NONE
            interruption, self._interruption = self._interruption, NULL
            unlock(&self._lock)
        if interruption:
            self._report(interruption)
        self._group.wake()
        return is_done

    def read_to_end(self):
        """Reads the rest of a connection that has ended, which shows whether the peer left or it must be replaced."""
        cdef const char* interruption
        with nogil:
            lock(&self._lock)
            while self._after_reading(self._buffer.read_ahead(<Connection>self._readable(), SIZE_MAX)) == READY:
                pass
            interruption, self._interruption, self._must_wake = self._interruption, NULL, True
            unlock(&self._lock)
        if interruption:
            self._report(interruption)
        self._group.wake()

    def give_up(self, str reason):
        """Closes the link, because no new connection can be made. What has come can still be read."""
        self.cause = self.cause or reason
        with nogil:
            lock(&self._lock)
            self._close(NULL)
            self._is_held, self._must_wake = False, True
            unlock(&self._lock)
        self._group.wake()

    def poison(self):
        self.give_up("")
        if connection := self.connection:
            with suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)

    def finish(self):
        cdef bint is_closed, is_written, is_consumed
        self._is_finishing = True
        self.pump()
        with nogil:
            lock(&self._lock)
            is_closed, is_consumed = self._is_closed, self._log.is_empty()
            is_written = self._writer != NONE and not self._has_unwritten()
            unlock(&self._lock)
        if is_closed or not is_written:
            return is_closed or is_consumed
        with suppress(OSError):
            self.connection.socket.shutdown(socket.SHUT_WR)  # Our FIN hurries the peer's delayed acknowledgement.
        # What the peer's kernel has, the peer can read even after a reset. Our FIN counts as one byte.
        (unacknowledged_bytes,) = struct.unpack("i", fcntl.ioctl(self.connection.socket, termios.TIOCOUTQ, bytes(4)))
        if is_consumed or unacknowledged_bytes <= 1:
            return True
        if self.connection.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.hold()
            self.read_on()
            self._report(LINK_CLOSED)
        return False

    def has_lost_frames(self):
        if self._is_closed:
            return self._has_unconsumed_frames and not self._buffer.has_seen_end
        return not self.finish()

    def cut_reason(self):
        return "" if self._buffer.has_seen_end else str(self.closed_error())

    def close(self):
        self.give_up("")
        with nogil:
            lock(&self._lock)
            self._reader = NONE
            unlock(&self._lock)
        if self.connection:
            self.connection.close()
        self._interrupted = None

    # The rest needs the lock.

    cdef Status _write(self) noexcept nogil:
        """Writes what the connection takes: first the frames, and then an acknowledgement or the end, if one is due."""
        cdef Status status = READY
        cdef size_t count_bytes
        cdef iovec piece
        if self._writer == NONE:
            return PENDING if self._log.unsent else READY
        while status == READY and self._has_unwritten():
            if self._notice_left_bytes:
                piece = iovec(<char*>&self._notice + sizeof(Record) - self._notice_left_bytes, self._notice_left_bytes)
                count_bytes = 0
                status = (<Connection>self._writer).write(&piece, 1, &count_bytes)
                self._notice_left_bytes -= count_bytes
            elif self._log.unsent:
                if not self._log.sent_bytes:
                    self._log.unsent.record.consumed_count, self._unacknowledged_bytes = self._buffer.consumed_count, 0
                status = self._log.write(<Connection>self._writer)
            elif (<Connection>self._writer).has_unsent:
                status = (<Connection>self._writer).drain()
            else:
                memset(&self._notice, 0, sizeof(Record))
                self._notice.kind = END if self._is_finishing else ACKNOWLEDGEMENT
                self._notice.consumed_count, self._unacknowledged_bytes = self._buffer.consumed_count, 0
                self._notice_left_bytes, self._has_written_end = sizeof(Record), self._notice.kind == END
        if status == CLOSED:
            self._interrupt((<Connection>self._writer).failure)
        return READY if status == READY else PENDING

    cdef bint _has_unwritten(self) noexcept nogil:
        if self._log.unsent or self._writer == NONE:
            return self._log.unsent != NULL
        if self._notice_left_bytes or (<Connection>self._writer).has_unsent:
            return True
        cdef bint is_acknowledgement_due = self._unacknowledged_bytes >= self._acknowledged_at_bytes
        return not self._has_written_end and (self._is_finishing or is_acknowledgement_due)

    cdef bint _is_blocked(self) noexcept nogil:
        return self._blocked_bytes and not self._is_closed and not self._log.has_room(self._blocked_bytes - 1)

    cdef void _read_acknowledgements(self, size_t size_bytes) noexcept nogil:
        """Reads once, and again for as long as a frame waits for room."""
        while self._after_reading(self._buffer.read_ahead(<Connection>self._readable(), size_bytes)) == READY:
            self._must_wake |= self._buffer.has_frame()
            if not self._is_blocked():
                break

    cdef Status _after_reading(self, Status status) noexcept nogil:
        """Acts on the acknowledgements that have come, and on the end of the connection."""
        if not self._is_closed and not self._log.forget(self._buffer.peer_consumed_count):
            self._buffer.fault, status = "it acknowledged a frame that was never sent", CLOSED
        if status == CLOSED:
            if self._buffer.fault:
                self._close(self._buffer.fault)
            else:
                self._interrupt((<Connection>self._reader).failure)
            self._reader = NONE
        if status == READY:
            return READY
        return CLOSED if self._is_closed else PENDING

    cdef void _release(self) noexcept nogil:
        self._unacknowledged_bytes += window_cost_bytes(self._buffer.release())
        if self._unacknowledged_bytes >= self._acknowledged_at_bytes:
            self._write()

    cdef PyObject* _readable(self) noexcept nogil:
        return NONE if self._is_held else self._reader

    cdef void _interrupt(self, const char* reason) noexcept nogil:
        """Acts on a failure of the connection. What came before it can still be read."""
        if self._buffer.has_seen_end and not self._log.unsent:
            self._close(NULL)
        elif self._writer != NONE:
            self._writer, self._interruption = NONE, reason

    cdef void _close(self, const char* ending) noexcept nogil:
        if not self._is_closed:
            self._has_unwritten_frames = self._log.unsent != NULL
            self._has_unconsumed_frames = not self._log.is_empty()
            self._is_closed, self._writer, self._interruption = True, NONE, NULL
            self._log.clear()
        self._ending = self._ending or ending

    cdef bint _attach(self, PyObject* connection, Position position) noexcept nogil:
        if self._is_closed or not self._log.rewind(position):
            return False
        self._buffer.drop_partial_record()
        self._reader = self._writer = connection
        self._is_held, self._interruption, self._must_wake = False, NULL, True
        self._notice_left_bytes, self._has_written_end = 0, False
        return True

    cdef Status _unlock(self, Status status) noexcept nogil:
        """Ends a method of the lane's thread, and returns `status`."""
        cdef const char* interruption = self._interruption
        cdef bint is_backlogged = self._log.lent_bytes or self._has_unwritten() or self._has_unwritten_frames
        cdef bint wakes = self._must_wake and self._group.is_armed()
        if is_backlogged != self.is_backlogged:
            self.set_backlogged(is_backlogged)
        if self._has_unwritten_frames:
            self.send_failure = self._ending or LINK_CLOSED
        self._interruption, self._must_wake = NULL, self._must_wake and not wakes
        unlock(&self._lock)
        if wakes:
            self._group.interrupt()
        if interruption:
            self._report(interruption)
        return status

    cdef Status _end_flush(self) noexcept nogil:
        self._unlock(READY)
        if self.send_failure and self.is_backlogged:
            return self.fail_sending(self.send_failure)
        return PENDING if self.is_backlogged else READY

    cdef Status _fail_reading(self) noexcept nogil:
        self._unlock(CLOSED)
        self.has_ended = True
        return self.fail(self._ending or LINK_CLOSED)

    cdef void _report(self, const char* reason) noexcept with gil:
        if interrupted := self._interrupted:
            interrupted(reason.decode())
