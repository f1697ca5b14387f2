from libc.stdint cimport int64_t, uint64_t

from hcomm_proto.ipc.sync cimport Word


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
