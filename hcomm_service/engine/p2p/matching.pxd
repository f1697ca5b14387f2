from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from hcomm_service.engine.p2p.lists cimport Node
from hcomm_service.engine.p2p.request cimport Keyed, Request
from hcomm_service.links.link cimport Header


# What a queue of the table holds. Queues for receives and messages of any tag would be two more kinds.
cdef enum QueueKind:
    RECEIVES
    MESSAGES
    OFFERS


cdef struct Key:
    QueueKind kind
    uint32_t purpose
    int32_t peer
    int64_t tag


# The entries that have one key, earliest first.
cdef struct Queue:
    Key key
    Node entries
    Queue* next_in_bucket


# A message that has no receive yet. An eager one's data follows it in memory.
cdef struct Message:
    Header header
    int32_t peer
    Keyed by_peer
    Keyed by_any_peer
    Node by_age


cdef class Matcher:
    cdef Queue** _buckets
    cdef size_t _bucket_count
    cdef size_t _queue_count
    cdef uint64_t _receive_count
    cdef Node _messages

    cdef bint keep_receive(self, Request* receive) noexcept nogil
    cdef Request* find_receive(self, int32_t peer, const Header* header) noexcept nogil
    cdef bint keep_message(self, int32_t peer, const Header* header, const char* data) noexcept nogil
    cdef Message* take_message(self, const Request* receive) noexcept nogil
    cdef Message* take_oldest_message(self) noexcept nogil
    cdef bint keep_offer(self, Request* send) noexcept nogil
    cdef Request* find_offer(self, int32_t peer, uint64_t number) noexcept nogil
    cdef void withdraw(self, Keyed* entry) noexcept nogil
    cdef void clear(self) noexcept nogil

    cdef Queue** _find(self, Key key) noexcept nogil
    cdef void* _first(self, Key key) noexcept nogil
    cdef bint _keep(self, Key key, Keyed* entry, void* item) noexcept nogil
    cdef void _grow(self) noexcept nogil
    cdef Message* _take(self, Message* message) noexcept nogil
