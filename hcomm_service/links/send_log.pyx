"""The frames that a tcp link has sent and its peer has not consumed, kept so that they can be sent again.

Copying every payload would cost a fifth of the link's speed. So an entry refers to lent memory until the lender wants
it back, and by then the peer has consumed all but the last frame or two.
"""

from libc.stdint cimport int32_t
from libc.stdlib cimport free, malloc
from posix.uio cimport iovec

from hcomm_proto.ipc.copy cimport copy
from hcomm_service.links.link cimport PENDING, READY
from hcomm_service.links.pages cimport free_with_pages
from hcomm_service.links.records cimport FRAME, window_cost_bytes

cdef enum:
    SIZE_CLASS_MIN = 8


cdef class SendLog:
    """A queue of entries, which holds at most `window_bytes`."""

    def __init__(self, size_t window_bytes):
        self.window_bytes = window_bytes

    def __dealloc__(self):
        self.clear()

    cdef bint has_room(self, size_t payload_bytes) noexcept nogil:
        return self._held_bytes + window_cost_bytes(payload_bytes) <= self.window_bytes

    cdef bint is_empty(self) noexcept nogil:
        return self._oldest == NULL

    cdef bint add(self, const Header* header, const char* payload) noexcept nogil:
        """Adds a frame whose payload is lent. Returns False if there is no memory for it."""
        cdef size_t size_class = SIZE_CLASS_MIN
        while (<size_t>1 << size_class) < header.payload_bytes:
            size_class += 1
        # The entry that was freed last is the likeliest to be in the cache.
        cdef Entry* entry = self._spares[size_class]
        if entry:
            self._spares[size_class] = entry.next
            self._spare_bytes -= <size_t>1 << size_class
        else:
            entry = <Entry*>malloc(sizeof(Entry) + (<size_t>1 << size_class))
            if not entry:
                return False
        entry.next, entry.size_class = NULL, size_class
        entry.payload = payload if header.payload_bytes else _room_of(entry)
        entry.record.kind, entry.record.header = FRAME, header[0]
        if self._oldest:
            self._newest.next = entry
        else:
            self._oldest = entry
        self._newest, self.unsent = entry, self.unsent or entry
        self._held_bytes += window_cost_bytes(header.payload_bytes)
        self.lent_bytes += header.payload_bytes
        return True

    cdef void copy_newest(self) noexcept nogil:
        """Stops using the memory that was last given to `add`."""
        if self._oldest:
            self._copy(self._newest)

    cdef void copy_lent(self) noexcept nogil:
        """Stops using all lent memory."""
        cdef Entry* entry = self._oldest
        while self.lent_bytes:
            self._copy(entry)
            entry = entry.next

    cdef Status write(self, Connection connection) noexcept nogil:
        """Writes as much of `unsent` as the connection takes. READY if that is all of it, and then it moves on."""
        cdef Entry* entry = self.unsent
        cdef size_t size_bytes = sizeof(Record) + entry.record.header.payload_bytes, skipped_bytes
        cdef iovec pieces[2]
        cdef int piece_count = 1
        if entry.payload == _room_of(entry):
            pieces[0] = iovec(<char*>&entry.record + self.sent_bytes, size_bytes - self.sent_bytes)
        elif self.sent_bytes >= sizeof(Record):
            skipped_bytes = self.sent_bytes - sizeof(Record)
            pieces[0] = iovec(<char*>entry.payload + skipped_bytes, size_bytes - self.sent_bytes)
        else:
            pieces[0] = iovec(<char*>&entry.record + self.sent_bytes, sizeof(Record) - self.sent_bytes)
            pieces[1], piece_count = iovec(<char*>entry.payload, entry.record.header.payload_bytes), 2
        cdef Status status = connection.write(pieces, piece_count, &self.sent_bytes)
        if status != READY or self.sent_bytes < size_bytes:
            return PENDING if status == READY else status
        self.unsent, self.sent_bytes = entry.next, 0
        return READY

    cdef bint forget(self, uint32_t consumed_count) noexcept nogil:
        """Drops the frames that the peer has consumed. Returns False if it claims one that was not sent."""
        while <int32_t>(consumed_count - self._forgotten_count) > 0:
            if self._oldest == self.unsent:
                return False
            self._drop_oldest()
        return True

    cdef bint rewind(self, Position position) noexcept nogil:
        """Makes the next write start where the peer's input ends. Returns False, and does nothing, if it cannot."""
        cdef uint32_t whole_count = position.started_count - (position.missing_bytes != 0)
        cdef uint32_t skipped_count = whole_count - self._forgotten_count
        cdef Entry* entry = self._oldest
        while skipped_count and entry:
            entry, skipped_count = entry.next, skipped_count - 1
        if skipped_count or <int32_t>(whole_count - position.consumed_count) < 0:
            return False
        if position.missing_bytes and (not entry or position.missing_bytes > entry.record.header.payload_bytes):
            return False
        self.unsent, self.sent_bytes = entry, 0
        if position.missing_bytes:
            self.sent_bytes = sizeof(Record) + entry.record.header.payload_bytes - position.missing_bytes
        return self.forget(position.consumed_count)

    cdef void clear(self) noexcept nogil:
        """Drops every frame, and frees all the memory."""
        cdef Entry* spare
        cdef int size_class
        while self._oldest:
            self._drop_oldest()
        for size_class in range(SIZE_CLASSES):
            while self._spares[size_class]:
                spare = self._spares[size_class]
                self._spares[size_class] = spare.next
                free_with_pages(spare, sizeof(Entry) + (<size_t>1 << size_class))
        self.unsent, self.sent_bytes, self._spare_bytes = NULL, 0, 0

    cdef void _copy(self, Entry* entry) noexcept nogil:
        if entry.payload != _room_of(entry):
            copy(_room_of(entry), entry.payload, entry.record.header.payload_bytes, False)
            entry.payload = _room_of(entry)
            self.lent_bytes -= entry.record.header.payload_bytes

    cdef void _drop_oldest(self) noexcept nogil:
        cdef Entry* entry = self._oldest
        cdef size_t room_bytes = <size_t>1 << entry.size_class
        self._oldest = entry.next
        self._forgotten_count += 1
        self._held_bytes -= window_cost_bytes(entry.record.header.payload_bytes)
        if entry.payload != _room_of(entry):
            self.lent_bytes -= entry.record.header.payload_bytes
        if self._spare_bytes + room_bytes > self.window_bytes:
            free(entry)
            return
        entry.next = self._spares[entry.size_class]
        self._spares[entry.size_class] = entry
        self._spare_bytes += room_bytes


cdef inline char* _room_of(Entry* entry) noexcept nogil:
    return <char*>&entry[1]
