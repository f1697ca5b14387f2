from libc.stdint cimport int64_t, uint32_t, uint64_t

from hcomm_proto.ipc.region_table cimport Place, RegionTable
from hcomm_proto.ipc.sync cimport Word


cdef extern from "hcomm_proto/ipc/ring.h" nogil:
    enum:
        CELLS "HC_CELLS"
        CELL_HEAD_BYTES "HC_CELL_HEAD_BYTES"
        CELL_BODY_BYTES "HC_CELL_BODY_BYTES"
        BUFFERS "HC_BUFFERS"
        BUFFER_BYTES "HC_BUFFER_BYTES"
        RING_BYTES "HC_RING_BYTES"
        WANTS_CELLS "HC_WANTS_CELLS"
        WANTS_ROOM "HC_WANTS_ROOM"
        IN_POLL "HC_IN_POLL"

    ctypedef struct Cell "hc_cell":
        uint32_t buffer
        char head[CELL_HEAD_BYTES]

    ctypedef struct Ring "hc_ring":
        char* buffers
        uint32_t written
        uint32_t freed
        int socket

    void ring_init "hc_ring_init"(Ring* ring, void* memory, bint is_first, int socket)
    void ring_count_freed "hc_ring_count_freed"(Ring* ring)
    Cell* ring_reserve "hc_ring_reserve"(Ring* ring)
    char* ring_body_to_write "hc_ring_body_to_write"(Ring* ring)
    void ring_publish "hc_ring_publish"(Ring* ring)
    const Cell* ring_peek "hc_ring_peek"(const Ring* ring)
    const char* ring_body_to_read "hc_ring_body_to_read"(const Ring* ring)
    void snapshot "hc_snapshot"(void* fields, const void* shared, size_t size_bytes)
    void ring_consume "hc_ring_consume"(Ring* ring, bint is_awaited)
    bint ring_shares_core "hc_ring_shares_core"(const Ring* ring)
    void ring_arm "hc_ring_arm"(Ring* ring, uint32_t reasons)
    bint ring_has_hung_up "hc_ring_has_hung_up"(const Ring* ring)
    bint ring_sleep "hc_ring_sleep"(Ring* ring, uint32_t reasons, int64_t limit_ns)
    void ring_disarm "hc_ring_disarm"(Ring* ring)
    void ring_interrupt "hc_ring_interrupt"(Ring* ring)
    void ring_hang_up "hc_ring_hang_up"(Ring* ring)


cdef class RingEnd:
    cdef Ring ring
    cdef bint is_first
    # The other end has hung up or died, and all that it sent on the socket has been read.
    cdef bint has_ended
    # What a signal handler raised while Python code was passing a region. The end is of no more use then.
    cdef readonly object interruption
    cdef Word _is_stopped
    cdef object _memory
    cdef object _connection
    cdef object _exporter
    cdef object _importer
    cdef RegionTable _exported
    cdef RegionTable imported

    cdef bint export(self, uint64_t region_id) noexcept nogil
    cdef char* resolve(self, Place place, uint64_t size_bytes) noexcept nogil
    cdef object hold(self, Place place, uint64_t size_bytes)
    cdef void read_socket(self) noexcept nogil
    cdef bint is_hung_up(self) noexcept nogil
    cdef void sleep(self, uint32_t reasons, int64_t limit_ns) noexcept nogil
    cdef bint _export(self, uint64_t region_id) noexcept with gil
    cdef void _import_regions(self) noexcept with gil
