from libc.stdint cimport uint32_t

from hcomm_service.links.connection cimport Connection
from hcomm_service.links.link cimport Header, Status
from hcomm_service.links.records cimport Position


cdef class ReceiveBuffer:
    cdef uint32_t consumed_count
    # The latest `Record.consumed_count` that has come.
    cdef uint32_t peer_consumed_count
    cdef bint has_seen_end
    # What was wrong with the peer's bytes, if that is why a method has returned CLOSED.
    cdef const char* fault
    cdef bint is_out_of_memory
    # The first frame's payload is in use, so nothing may move.
    cdef bint is_viewed

    cdef char* _memory
    cdef size_t _capacity_bytes
    cdef size_t _capacity_bytes_max
    cdef size_t _frame_bytes_max
    # Bytes from `_start` to `_stop` have come, and are not consumed. A frame begins at `_start`.
    cdef size_t _start
    cdef size_t _stop
    # Where the first record that has not been checked begins. It is beyond `_stop` in the middle of a payload.
    cdef size_t _unchecked
    cdef uint32_t _started_count
    # So much of the first frame's payload is in its target. Its place in the buffer may never have been filled.
    cdef size_t _delivered_bytes

    cdef Status peek(self, Connection connection, size_t expected_payload_bytes, Header* header) noexcept nogil
    cdef Status view(self, Connection connection, const char** payload) noexcept nogil
    cdef Status read_into(self, Connection connection, char* target) noexcept nogil
    cdef size_t release(self) noexcept nogil
    cdef Status read_ahead(self, Connection connection, size_t size_bytes) noexcept nogil
    cdef bint has_frame(self) noexcept nogil
    cdef Position position(self) noexcept nogil
    cdef void drop_partial_record(self) noexcept nogil
    cdef size_t _first_frame_bytes(self) noexcept nogil
    cdef void _make_room(self, size_t size_bytes) noexcept nogil
    cdef Status _read(self, Connection connection, size_t size_bytes) noexcept nogil
    cdef Status _refuse(self, const char* fault) noexcept nogil
