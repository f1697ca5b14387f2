"""The ring and the staging memory through which a client asks a daemon on its machine for one stream's collectives.

The client has one call under way at a time. It names the call by a slot in a table that the daemon keeps. If the slot
is new to the call, the *note* at the start of the staging memory holds the `Call`, encoded.

Arrays in shared memory are used where they lie. Others pass through the staging memory in segments, which take turns in
a few slots, so that the client copies while the daemon works. Peers on this host read the slots directly. The daemon
answers each segment, and answers the last only once it has counted the call as finished.
"""

from libc.stdint cimport uintptr_t
from libc.string cimport memcpy

from hcomm_proto.ipc.ring cimport (
    WANTS_CELLS,
    WANTS_ROOM,
    ring_arm,
    ring_disarm,
    ring_peek,
    ring_publish,
    ring_reserve,
    ring_shares_core,
    snapshot,
)
from hcomm_proto.ipc.sync cimport drop_gil

from hcomm_proto.limits import FRAME_BYTES_MAX
from hcomm_proto.collective.staging import floor_power_of_two

# Enough for two counts for each of 4,096 ranks.
NOTE_BYTES_MAX = 128 << 10

cdef size_t SLOTS_MAX = 3


cdef class StagingRing:
    """The client's or the daemon's end of the ring and its staging memory. One thread at a time may use it."""

    def __init__(self, RingEnd end not None, memory, geometry, share):
        """`memory` is a byte array with room for the note, and for the staging that `geometry` gives."""
        if memory.nbytes < NOTE_BYTES_MAX + geometry.staging_bytes:
            raise ValueError("the staging memory is too small")
        self.end, self._spinner, self._memory = end, Spinner(share), memory
        self.note = <char*><uintptr_t>memory.ctypes.data
        self._staging, self._staging_bytes = self.note + <size_t>NOTE_BYTES_MAX, geometry.staging_bytes
        # The least that hold a whole round of any algorithm, so that a segment stays in cache from start to end.
        self._single_step_bytes = min(floor_power_of_two(FRAME_BYTES_MAX * geometry.size), geometry.segment_bytes)
        self._split_step_bytes = min(FRAME_BYTES_MAX, geometry.split_segment_bytes)
        if geometry.batch_rounds_max > 1:
            self._single_step_bytes, self._split_step_bytes = geometry.segment_bytes, geometry.split_segment_bytes

    cdef Layout lay_out(self, PreparedCall prepared) noexcept nogil:
        """Works out how a call is cut into segments and where they lie. Both ends get the same answer."""
        cdef Layout layout
        layout.step_bytes = self._single_step_bytes if prepared.has_one_part else self._split_step_bytes
        cdef size_t part_bytes = (min(prepared.length_bytes, layout.step_bytes) + 63) // 64 * 64
        # An input and an output that are one part share their place.
        layout.stride_bytes = 0 if prepared.has_one_part else part_bytes
        layout.slot_bytes = part_bytes if prepared.has_one_part else part_bytes * prepared.part_count
        layout.segment_count = layout.slot_count = 1
        if prepared.length_bytes > layout.step_bytes:
            layout.segment_count = (prepared.length_bytes - 1) // layout.step_bytes + 1
            layout.slot_count = min(self._staging_bytes // layout.slot_bytes, SLOTS_MAX)
        return layout

    cdef char* address(self, const Layout* layout, size_t segment, size_t part) noexcept nogil:
        cdef size_t slot = segment % layout.slot_count if segment else 0
        return self._staging + slot * layout.slot_bytes + part * layout.stride_bytes

    cdef Cell* reserve(self, int64_t limit_ns, Gil* gil) noexcept nogil:
        """Waits for a free cell. NULL after one sleep, or if the other end has gone."""
        cdef Cell* cell = ring_reserve(&self.end.ring)
        if not cell and not self.end.has_ended:
            drop_gil(gil)
            ring_arm(&self.end.ring, WANTS_ROOM)
            if not ring_reserve(&self.end.ring):
                self.end.sleep(WANTS_ROOM, limit_ns)
            ring_disarm(&self.end.ring)
            cell = ring_reserve(&self.end.ring)
        return cell

    cdef void send(self, Cell* cell, Message message) noexcept nogil:
        memcpy(cell.head, &message, sizeof(Message))
        ring_publish(&self.end.ring)

    cdef const Cell* receive(self, Message* message, Wait* wait, int64_t limit_ns, Gil* gil) noexcept nogil:
        """Waits for the next cell, which the caller consumes. NULL after one sleep, or if the other end has gone."""
        cdef const Cell* cell = ring_peek(&self.end.ring)
        while not cell and self._spinner.spin(wait, ring_shares_core(&self.end.ring), gil):
            cell = ring_peek(&self.end.ring)
        if not cell and not self.end.has_ended:
            ring_arm(&self.end.ring, WANTS_CELLS)
            if not ring_peek(&self.end.ring):
                self.end.sleep(WANTS_CELLS, limit_ns)
            ring_disarm(&self.end.ring)
            cell = ring_peek(&self.end.ring)
        if cell:
            snapshot(message, cell.head, sizeof(Message))
        return cell
