"""A link over a ring that takes as many unread frames as a long tcp link does.

A batch needs that of every link, and a ring takes only two large frames. The rest wait here, and move on whenever the
lane's thread waits. To its group this link looks like a socket, which is what makes the thread do that.
"""

from libc.stdint cimport uint32_t

from hcomm_proto.ipc.ring cimport WANTS_ROOM
from hcomm_service.links.link cimport CAPTURE, CLOSED, LEND, PENDING, READY, Header, Link, Mode, Status
from hcomm_service.links.outbox cimport Outbox
from hcomm_service.links.send_log cimport Entry, SendLog


cdef class QueuedLink(Link):
    """A shm or grpc link, behind a queue of up to the group's `window_bytes`."""

    cdef readonly Link inner
    cdef Outbox _outbox
    cdef SendLog _queue
    cdef uint32_t _passed_count
    cdef bint _is_out_of_memory

    def __init__(self, Link inner not None, group):
        Link.__init__(self, inner.peer, inner.kind, group.backlog, inner.frame_bytes_max)
        self.inner, self._outbox, self._queue = inner, group.outbox, SendLog(group.window_bytes)

    cdef Status send(self, const Header* header, const char* payload, Mode mode) noexcept nogil:
        cdef Status status = self._pass_on()
        if status == READY:
            status = self.inner.send(header, payload, mode)
        if status == PENDING and self._queue.has_room(header.payload_bytes):
            self._is_out_of_memory = not self._queue.add(header, payload)
            status = CLOSED if self._is_out_of_memory else READY
            if status == READY and mode != LEND:
                self._queue.copy_newest()
        return self._after_sending(status)

    cdef Status flush(self) noexcept nogil:
        cdef Status status = self._pass_on()
        return self._after_sending(self.inner.flush() if status == READY else status)

    cdef Status peek(self, size_t expected_payload_bytes) noexcept nogil:
        cdef Status status = self.inner.peek(expected_payload_bytes)
        self.header = self.inner.header
        return status

    cdef Status view(self, const char** payload) noexcept nogil:
        return self.inner.view(payload)

    cdef void unview(self) noexcept nogil:
        self.inner.unview()

    cdef Status read_into(self, char* target, bint streams) noexcept nogil:
        return self.inner.read_into(target, streams)

    cdef Status release(self) noexcept nogil:
        return self.inner.release()

    cdef short arm(self, uint32_t wants) noexcept nogil:
        # Nothing disarms the ring afterwards, which costs at most one needless wake-up.
        cdef short events = self.inner.arm(wants | (WANTS_ROOM if self._queue.unsent else 0))
        self._pass_on()  # Room that came before the ring was armed would wake nobody.
        self.descriptor = self.inner.descriptor
        return events

    cdef void woken(self) noexcept nogil:
        self.inner.woken()

    def poison(self):
        self.inner.poison()

    def finish(self):
        return self.inner.finish()

    def has_lost_frames(self):
        return self.inner.has_lost_frames()

    def cut_reason(self):
        return self.inner.cut_reason()

    def close(self):
        self._queue.clear()
        self.inner.close()

    def closed_error(self):
        return MemoryError() if self._is_out_of_memory else self.inner.closed_error()

    cdef Status _pass_on(self) noexcept nogil:
        """Gives the ring what it has room for. READY if that empties the queue."""
        cdef Entry* entry
        cdef Status status
        while self._queue.unsent:
            entry = self._queue.unsent
            self._outbox.stop_sharing()  # This is not the payload that the lane may be sending to several peers.
            status = self.inner.send(&entry.record.header, entry.payload, CAPTURE)
            if status != READY:
                return status
            self._queue.unsent = entry.next
            self._passed_count += 1
            self._queue.forget(self._passed_count)
        return READY

    cdef Status _after_sending(self, Status status) noexcept nogil:
        self.send_failure = self.inner.send_failure
        self.set_backlogged(self._queue.unsent != NULL or self.inner.is_backlogged)
        return status
