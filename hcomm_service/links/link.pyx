"""The interface of a link. tests/unit/test_links.py holds every kind to it."""

from cpython.buffer cimport PyBUF_READ
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_FromMemory, PyMemoryView_GET_BUFFER
from libc.string cimport memcpy

from hcomm_proto.ipc.copy cimport copy


class LinkClosedError(Exception):
    """The link to `peer` has ended, or could not be made. Why is for the control plane to find out."""

    def __init__(self, peer, reason):
        super().__init__(reason)
        self.peer = peer


cdef class Backlog:
    """How many of a lane's links have frames that still need `flush`, and how many of those are sockets."""


cdef class Link:
    """An ordered, two-way stream of frames to one peer, for one thread at a time. No method blocks.

    Each gives READY, PENDING if it must be called again, or CLOSED. A link takes at least `LINK_WINDOW_FRAMES` frames
    that the peer has not read. Frames that were sent before it ended can still be received.
    """

    def __init__(self, int peer, str kind, Backlog backlog not None, size_t frame_bytes_max):
        self.peer, self.kind, self._backlog, self.frame_bytes_max = peer, kind, backlog, frame_bytes_max
        self.cause = ""

    cdef Status send(self, const Header* header, const char* payload, Mode mode) noexcept nogil:
        """Sends a frame, or returns PENDING if the window is full.

        If the frame still needs `flush`, the link counts itself in the backlog.
        """

    cdef bint stages(self, const char* payload, size_t size_bytes) noexcept nogil:
        """Whether it would copy this payload for the peer to copy again, even if it were lent."""
        return False

    cdef Status push(self) noexcept nogil:
        """Like `flush`, for when there is no hurry to get lent memory back."""
        return self.flush()

    cdef Status flush(self) noexcept nogil:
        """Moves sent frames along. READY once they need nothing more from us: it leaves the backlog.

        CLOSED if the link has ended with frames that never left. It then stays in the backlog, so that whoever flushes
        next learns of it too.
        """

    cdef Status peek(self, size_t expected_payload_bytes) noexcept nogil:
        """Puts the next frame's header in `header`. Of its fields, only `payload_bytes` has been checked."""

    cdef Status view(self, const char** payload) noexcept nogil:
        """Finds the peeked frame's payload, once all of it has come. It has no alignment, and lasts until `release`."""

    cdef void unview(self) noexcept nogil:
        """Gives up the payload's address, but keeps the frame. Until then a sleep cannot watch the link's socket."""

    cdef Status read_into(self, char* target, bint streams) noexcept nogil:
        """Copies the peeked frame's payload and releases it. After PENDING, call again with the same target."""
        cdef const char* payload = NULL
        cdef Status status = self.view(&payload)
        if status != READY:
            return status
        copy(target, payload, self.header.payload_bytes, streams)
        return self.release()

    cdef Status release(self) noexcept nogil:
        """Moves on to the next frame. CLOSED if the sender withdrew the payload while it was being read."""

    cdef short arm(self, uint32_t wants) noexcept nogil:
        """Announces a sleep, for the reasons in ring.h. Gives the poll events on `descriptor` that would end it."""

    cdef int arm_descriptors(self, uint32_t wants, pollfd* descriptors) noexcept nogil:
        """Does what `arm` does, and fills in what to poll. Returns how many entries that took, up to STRIPES_MAX."""
        cdef short events = self.arm(wants)
        descriptors[0] = pollfd(self.descriptor if events else -1, events, 0)
        return 1

    cdef void sleep(self, uint32_t wants, int64_t limit_ns) noexcept nogil:
        """Sleeps on the ring's futex. The link must be a ring that was armed without IN_POLL."""

    cdef void woken(self) noexcept nogil:
        """Called when poll() has reported an event on the descriptor."""

    def poison(self):
        """Ends the link at once, and withdraws lent payloads. Any thread may call this."""

    def finish(self):
        """Says that no more will be sent. True once closing would lose nothing more; call again until then."""
        return True

    def has_lost_frames(self):
        """After `finish`, returns whether frames that were sent may not have reached the peer."""
        return False

    def cut_reason(self):
        """Once `peek` has given CLOSED, returns why the link broke, or "" if the peer seems to have ended it."""
        return ""

    def close(self):
        """Frees the link's resources. No thread may be using it."""

    cdef Status fail(self, const char* reason) noexcept nogil:
        self.last_failure = reason
        return CLOSED

    cdef Status fail_sending(self, const char* reason) noexcept nogil:
        self.send_failure = reason
        return self.fail(self.last_failure or reason)  # What was wrong with a received frame says more.

    cdef void set_backlogged(self, bint is_backlogged) noexcept nogil:
        cdef int change = is_backlogged - self.is_backlogged
        self.is_backlogged = is_backlogged
        self._backlog.link_count += change
        if not self.ring:
            self._backlog.socket_count += change

    def closed_error(self):
        """Returns the error that explains why a method has returned CLOSED."""
        return LinkClosedError(self.peer, self.last_failure.decode() if self.last_failure else self.cause)

    # The same operations for Python. They raise LinkClosedError, and give False or None where they are PENDING.

    def try_send(self, bytes header not None, payload, Mode mode):
        """`payload` is None, or has the buffer protocol. With LEND, the caller keeps it until `try_flush` is True."""
        cdef Header fields
        cdef object memory = memoryview(b"" if payload is None else payload)
        if len(header) != sizeof(Header):
            raise ValueError(f"a header has {sizeof(Header)} bytes")
        memcpy(&fields, <char*>header, sizeof(Header))
        if fields.payload_bytes > self.frame_bytes_max:
            raise ValueError(f"a frame of this link has at most {self.frame_bytes_max} bytes")
        return self._is_ready(self.send(&fields, _address_of(memory, fields.payload_bytes), mode))

    def try_flush(self):
        return self._is_ready(self.flush())

    def try_peek(self):
        return PyBytes_FromStringAndSize(<char*>&self.header, sizeof(Header)) if self._is_ready(self.peek(0)) else None

    def try_read_into(self, target):
        cdef object memory = memoryview(target)
        if memory.readonly:
            raise ValueError("the target is read-only")
        return self._is_ready(self.peek(0)) and self._is_ready(
            self.read_into(_address_of(memory, self.header.payload_bytes), False)
        )

    def try_view(self, use):
        """Calls `use(header, payload)` on the next frame without consuming it. The payload is valid only in `use`."""
        cdef const char* payload = NULL
        if (header := self.try_peek()) is None or not self._is_ready(self.view(&payload)):
            return None
        cdef object memory = PyMemoryView_FromMemory(<char*>payload, self.header.payload_bytes, PyBUF_READ)
        try:
            return use(header, memory)
        finally:
            memory.release()

    def try_release(self):
        """Consumes the frame that `try_view` has shown."""
        return self._is_ready(self.release())

    cdef bint _is_ready(self, Status status) except -1:
        if status == CLOSED:
            raise self.closed_error()
        return status == READY


cdef char* _address_of(memory, size_t size_bytes) except? NULL:
    if memory.nbytes != size_bytes or not memory.c_contiguous:
        raise ValueError(f"the frame needs {size_bytes} contiguous bytes, not {memory.nbytes}")
    return <char*>PyMemoryView_GET_BUFFER(memory).buf
