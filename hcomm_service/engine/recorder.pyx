"""The flight recorder: one stream's latest calls. One thread writes it, without the GIL, and any may read it."""

from hcomm_proto.ipc.sync cimport load, now_ns, store

from hcomm_proto.limits import RECORDS_MAX


cdef class Recorder:
    """A circular buffer with the start and end times of the latest calls."""

    cdef Record* add(self, uint64_t sequence, uint64_t serial) noexcept nogil:
        """Notes that a call starts. `serial` is the lane's number for it, and is not 0. The caller sets `end_ns`."""
        cdef uint32_t count = load(&self._count)
        cdef Record* record = &self._records[count % RECORD_SLOTS]
        record[0] = Record(sequence, serial, now_ns(), 0)
        store(&self._count, count + 1)
        return record

    def latest(self):
        """Returns the latest calls, oldest first, as (sequence number, serial, start, end).

        The times are monotonic nanoseconds. The end of a running call is 0.
        """
        cdef Record[RECORD_SLOTS] copies
        cdef Record record
        cdef uint32_t age, kept = RECORDS_MAX, count = copy_records(copies, self._records, sizeof(copies), &self._count)
        records = []
        for age in range(kept, 0, -1):
            record = copies[(count - age) % RECORD_SLOTS]
            if record.serial:
                records.append((record.sequence, record.serial, record.start_ns, record.end_ns))
        return records
