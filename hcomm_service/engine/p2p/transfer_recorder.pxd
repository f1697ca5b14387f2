from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

from hcomm_proto.ipc.sync cimport Word
from hcomm_service.engine.p2p.request cimport Request
from hcomm_service.engine.recorder cimport RECORD_SLOTS


cdef struct TransferRecord:
    int64_t start_ns
    int64_t end_ns
    int64_t tag
    size_t size_bytes
    char signature[16]
    int32_t peer
    uint8_t purpose
    uint8_t is_send
    uint8_t has_succeeded


cdef class TransferRecorder:
    cdef TransferRecord _records[RECORD_SLOTS]
    cdef Word _count
    # Of the transfers that succeeded: first the receives, then the sends.
    cdef readonly uint64_t[2] counts
    cdef readonly uint64_t[2] total_bytes

    cdef void add(self, const Request* request, bint has_succeeded, int64_t end_ns) noexcept nogil
