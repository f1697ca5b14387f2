from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from hcomm_proto.ipc.sync cimport Word, fence, load


cdef enum:
    # Twice RECORDS_MAX, so that the latest records can be copied while more are being written.
    RECORD_SLOTS = 512


cdef struct Record:
    uint64_t sequence
    uint64_t serial
    int64_t start_ns
    int64_t end_ns


cdef class Recorder:
    cdef Record _records[RECORD_SLOTS]
    cdef Word _count

    cdef Record* add(self, uint64_t sequence, uint64_t serial) noexcept nogil


cdef inline uint32_t copy_records(void* copies, const void* records, size_t size_bytes, Word* count) noexcept nogil:
    """Copies all slots while another thread writes them, and returns the count of records at that time.

    The latest half of the copies are whole.
    """
    cdef uint32_t before
    while True:
        before = load(count)
        memcpy(copies, records, size_bytes)
        fence()
        if load(count) - before < RECORD_SLOTS // 2 - 1:
            return before
