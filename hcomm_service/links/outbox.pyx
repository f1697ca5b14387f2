"""Where a lane stages payloads for its shm peers to read.

Between cores that share a cache, plain stores are the fastest way to hand data over. Between cores that do not, taking
each line back from its last reader makes them four times as slow, and non-temporal stores, which go to memory, win. A
virtual machine's cores can be moved from one case to the other at any moment. So now and then a little of a payload is
staged each way, and timed.
"""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int64_t, uintptr_t

from hcomm_proto.ipc.copy cimport copy, prefetch
from hcomm_proto.ipc.sync cimport fence, now_ns

from hcomm_proto.ipc.regions import Region

cdef size_t PROBE_BYTES = 8 << 10, BYTES_BETWEEN_PROBES = 1 << 20
# How many times as slow plain stores must be. Non-temporal ones also cost their reader more.
cdef int64_t SLOWDOWN_MIN = 2
# This many probes in a row that disagree with all before change the choice.
cdef int VOTES_MAX = 3


cdef class Outbox:
    """Shared memory with a slot for every frame that can be unread at once, so that staging never waits."""

    def __init__(self, size_t size, size_t slot_bytes):
        """`size` is the number of ranks."""
        self.slot_bytes, self._slot_count = slot_bytes, REFERENCES_MAX * size

    def __dealloc__(self):
        PyMem_Free(self._readers)

    def open(self):
        """Creates the shared memory, before a link first uses it. A lane that has only sockets never needs it."""
        if self._region is not None:
            return
        self._readers = self._readers or <uint32_t*>PyMem_Calloc(self._slot_count, sizeof(uint32_t))
        if not self._readers:
            raise MemoryError
        self._region = Region.create(self._slot_count * self.slot_bytes)
        self.region_id, self._memory = self._region.id, <char*><uintptr_t>self._region.address

    def close(self):
        """Frees the shared memory. No thread may be using the lane's links."""
        self._region, self._memory = None, NULL

    cdef void share_next(self) noexcept nogil:
        """Declares that every frame until `stop_sharing` has the same payload, so that it is staged only once."""
        self.is_shared = True

    cdef void stop_sharing(self) noexcept nogil:
        self.is_shared = self._is_staged = False

    cdef char* reserve(self) noexcept nogil:
        """Returns a free slot, which the caller fills with the next shared payload."""
        self._slot = 0
        while self._readers[self._slot]:  # The lowest is the likeliest to be in cache.
            self._slot += 1
        self._is_staged = True
        return self._memory + self._slot * self.slot_bytes

    cdef void forget_reader(self, size_t slot) noexcept nogil:
        self._readers[slot] -= 1

    cdef size_t stage(self, const char* payload, size_t size_bytes, bint is_read_here) noexcept nogil:
        """Copies a payload to a slot unless it is there already, counts one more reader, and returns the slot.

        `is_read_here` says that this reader runs on our own core.
        """
        cdef size_t done_bytes = 0
        cdef char* slot
        if not self._is_staged:
            slot, is_read_here = self.reserve(), is_read_here and not self.is_shared
            self._unprobed_bytes += size_bytes
            if self._unprobed_bytes >= BYTES_BETWEEN_PROBES and size_bytes >= 2 * PROBE_BYTES and not is_read_here:
                done_bytes = self._probe(slot, payload)
            copy(slot + done_bytes, payload + done_bytes, size_bytes - done_bytes, self.streams and not is_read_here)
        self._is_staged = self.is_shared
        self._readers[self._slot] += 1
        return self._slot

    cdef size_t _probe(self, char* slot, const char* payload) noexcept nogil:
        """Times both kinds of store on the start of a payload, and returns how many bytes that has staged."""
        prefetch(payload, 2 * PROBE_BYTES)  # Only the stores are to be timed.
        cdef int64_t start_ns = now_ns()
        copy(slot, payload, PROBE_BYTES, True)
        cdef int64_t middle_ns = now_ns()
        copy(slot + PROBE_BYTES, payload + PROBE_BYTES, PROBE_BYTES, False)
        fence()
        cdef bint is_plain_slow = now_ns() - middle_ns > SLOWDOWN_MIN * (middle_ns - start_ns)
        self._votes = min(self._votes + 1, VOTES_MAX) if is_plain_slow else max(self._votes - 1, 1 - VOTES_MAX)
        self.streams, self._unprobed_bytes = self._votes > 0, 0
        return 2 * PROBE_BYTES
