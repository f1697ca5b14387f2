"""The flight recorder of sends and receives. The holder of the turn writes it, and any thread may read it."""

from libc.stdint cimport uint32_t
from libc.string cimport memcpy, memset

from hcomm_proto.ipc.sync cimport load, store
from hcomm_service.engine.p2p.request cimport describe
from hcomm_service.engine.recorder cimport copy_records

from hcomm_proto.limits import RECORDS_MAX


cdef class TransferRecorder:
    """A circular buffer of the transfers that ended last, and totals of all."""

    cdef void add(self, const Request* request, bint has_succeeded, int64_t end_ns) noexcept nogil:
        cdef uint32_t count = load(&self._count)
        cdef TransferRecord* record = &self._records[count % RECORD_SLOTS]
        record.start_ns, record.end_ns = request.started_ns, end_ns
        record.tag, record.size_bytes, record.purpose = request.tag, request.size_bytes, request.purpose
        record.is_send, record.has_succeeded = request.is_send != 0, has_succeeded
        record.peer = request.matched_peer if has_succeeded else request.peer
        memcpy(record.signature, request.signature, sizeof(record.signature))
        if has_succeeded:
            self.counts[record.is_send] += 1
            self.total_bytes[record.is_send] += request.size_bytes
        store(&self._count, count + 1)

    def latest(self, int64_t count):
        """Returns up to `count` transfers, in the order in which they ended, as (transfer, start, end, succeeded).

        The times are monotonic nanoseconds.
        """
        cdef TransferRecord[RECORD_SLOTS] copies
        cdef TransferRecord* record
        cdef Request request
        cdef uint32_t age, written = copy_records(copies, self._records, sizeof(copies), &self._count)
        records = []
        memset(&request, 0, sizeof(Request))
        for age in range(min(count, RECORDS_MAX), 0, -1):
            record = &copies[(written - age) % RECORD_SLOTS]
            if record.start_ns:
                request.is_send, request.peer, request.purpose = record.is_send, record.peer, record.purpose
                request.tag, request.size_bytes = record.tag, record.size_bytes
                memcpy(request.signature, record.signature, sizeof(request.signature))
                records.append((describe(&request), record.start_ns, record.end_ns, record.has_succeeded != 0))
        return records
