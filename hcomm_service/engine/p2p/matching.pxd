from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from hcomm_service.engine.p2p.lists cimport Node
from hcomm_service.engine.p2p.request cimport Keyed, Request
from hcomm_service.links.link cimport Header


# What a queue of the table holds.
cdef enum QueueKind:
    RECEIVES
    MESSAGES
    OFFERS
    PROBES


# The ways in which a receive can ask for a message: from its peer or any, and with its tag or any.
cdef enum:
    WITH_ANY_PEER = 1
    WITH_ANY_TAG = 2
    PATTERN_COUNT = 4


cdef struct Key:
    QueueKind kind
    uint32_t purpose
    int32_t peer
    bint is_any_tag
    int64_t tag  # 0 for any tag.


# The entries that have one key, earliest first.
cdef struct Queue:
    Key key
    Node entries
    Queue* next_in_bucket


# A message that has no receive yet. An eager one's data follows it in memory.
cdef struct Message:
    Header header
    int32_t peer
    Keyed by_pattern[PATTERN_COUNT]
    Node by_age


cdef class Matcher:
    cdef Queue** _buckets
    cdef size_t _bucket_count
    cdef size_t _queue_count
    cdef uint64_t _receive_count
    cdef Node _messages
    # Until the first of these is posted, a message need not look for one.
    cdef bint _has_had_any_tag
    cdef bint _has_had_probe

    cdef bint keep_receive(self, Request* receive) noexcept nogil
    cdef Request* find_receive(self, int32_t peer, const Header* header) noexcept nogil
    cdef Request* find_probe(self, int32_t peer, const Header* header) noexcept nogil
    cdef bint keep_message(self, int32_t peer, const Header* header, const char* data) noexcept nogil
    cdef Message* find_message(self, const Request* receive) noexcept nogil
    cdef Message* take_message(self, const Request* receive) noexcept nogil
    cdef Message* take_oldest_message(self) noexcept nogil
    cdef bint keep_offer(self, Request* send) noexcept nogil
    cdef Request* find_offer(self, int32_t peer, uint64_t number) noexcept nogil
    cdef void withdraw(self, Keyed* entry) noexcept nogil
    cdef void clear(self) noexcept nogil

    cdef Request* _earliest(self, QueueKind kind, int32_t peer, const Header* header) noexcept nogil
    cdef Queue** _find(self, Key key) noexcept nogil
    cdef void* _first(self, Key key) noexcept nogil
    cdef bint _keep(self, Key key, Keyed* entry, void* item) noexcept nogil
    cdef void _grow(self) noexcept nogil
    cdef Message* _take(self, Message* message) noexcept nogil
