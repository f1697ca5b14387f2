from cpython.ref cimport PyObject

from hcomm_proto.ipc.sync cimport Word
from hcomm_service.links.group cimport LinkGroup
from hcomm_service.links.link cimport Link, Status
from hcomm_service.links.receive_buffer cimport ReceiveBuffer
from hcomm_service.links.records cimport Position, Record
from hcomm_service.links.send_log cimport SendLog


cdef class TcpLink(Link):
    cdef readonly object connection
    cdef LinkGroup _group
    cdef object _interrupted
    cdef size_t _acknowledged_at_bytes

    # The lock guards all that follows. Nobody waits for the GIL while holding it.
    cdef Word _lock
    cdef SendLog _log
    cdef ReceiveBuffer _buffer
    # `connection`, borrowed, if it may be read and if it may be written. Otherwise None.
    cdef PyObject* _reader
    cdef PyObject* _writer
    # The link will get no new connection.
    cdef bint _is_closed
    # The peer has been told our position, so we must not read on.
    cdef bint _is_held
    # Why the connection failed, until the control loop has been told.
    cdef const char* _interruption
    # What the peer did wrong, or why the link ended by itself.
    cdef const char* _ending
    cdef bint _is_out_of_memory
    # What the log held when the link was closed.
    cdef bint _has_unwritten_frames
    cdef bint _has_unconsumed_frames
    # An acknowledgement or the end, and how much of it has yet to be written.
    cdef Record _notice
    cdef size_t _notice_left_bytes
    cdef bint _is_finishing
    cdef bint _has_written_end
    # What we have consumed since the last record that told the peer.
    cdef size_t _unacknowledged_bytes
    # The payload that `send` has found no room for, plus 1.
    cdef size_t _blocked_bytes
    # A sleep that was armed before now would miss something.
    cdef bint _must_wake

    cdef Status _write(self) noexcept nogil
    cdef bint _has_unwritten(self) noexcept nogil
    cdef void _read_acknowledgements(self, size_t size_bytes) noexcept nogil
    cdef bint _is_blocked(self) noexcept nogil
    cdef Status _after_reading(self, Status status) noexcept nogil
    cdef void _release(self) noexcept nogil
    cdef PyObject* _readable(self) noexcept nogil
    cdef void _interrupt(self, const char* reason) noexcept nogil
    cdef void _close(self, const char* ending) noexcept nogil
    cdef Status _unlock(self, Status status) noexcept nogil
    cdef Status _end_flush(self) noexcept nogil
    cdef Status _fail_reading(self) noexcept nogil
    cdef void _report(self, const char* reason) noexcept with gil
    cdef bint _attach(self, PyObject* connection, Position position) noexcept nogil
