"""Pairs messages with receives by peer and tag, earliest first. Every step takes constant time.

One hash table has a queue for each key that is in use. A posted receive or probe is in one queue, by its peer and tag,
either of which may be "any". An unexpected message is in every queue in which a receive might look for it. This rank's
own offers are kept here too, until they are answered.
"""

from libc.stdlib cimport calloc, free, malloc

from hcomm_proto.ipc.copy cimport copy
from hcomm_service.engine.p2p.lists cimport append, first, init_list, remove
from hcomm_service.engine.p2p.request cimport ANY_PEER, MESSAGE, PROBE
from hcomm_service.links.link cimport PURPOSE_SHIFT


cdef class Matcher:
    """The posted receives, unexpected messages and open offers. `keep_*` return False if memory has run out."""

    def __cinit__(self):
        init_list(&self._messages)
        self._buckets = <Queue**>calloc(64, sizeof(Queue*))
        if not self._buckets:
            raise MemoryError
        self._bucket_count = 64

    def __dealloc__(self):
        _clear(self._buckets, self._bucket_count, &self._messages)
        free(self._buckets)

    cdef bint keep_receive(self, Request* receive) noexcept nogil:
        self._receive_count += 1
        receive.number = self._receive_count
        self._has_had_any_tag |= receive.is_any_tag
        self._has_had_probe |= receive.action == PROBE
        return self._keep(_key_of(PROBES if receive.action == PROBE else RECEIVES, receive), &receive.by_key, receive)

    cdef Request* find_receive(self, int32_t peer, const Header* header) noexcept nogil:
        """Returns the earliest posted receive that matches a message, or NULL. It stays in the table."""
        return self._earliest(RECEIVES, peer, header)

    cdef Request* find_probe(self, int32_t peer, const Header* header) noexcept nogil:
        return self._earliest(PROBES, peer, header) if self._has_had_probe else NULL

    cdef bint keep_message(self, int32_t peer, const Header* header, const char* data) noexcept nogil:
        """Keeps a copy of a message that no receive has matched yet."""
        cdef Message* message = <Message*>malloc(sizeof(Message) + header.payload_bytes)
        cdef int pattern
        if not message:
            return False
        message.header, message.peer = header[0], peer
        for pattern in range(PATTERN_COUNT):
            message.by_pattern[pattern].queue = NULL
        copy(<char*>&message[1], data, header.payload_bytes, False)
        append(&self._messages, &message.by_age, message)
        for pattern in range(PATTERN_COUNT if header.kind >> PURPOSE_SHIFT == MESSAGE else WITH_ANY_TAG):
            if not self._keep(_pattern_key(MESSAGES, pattern, peer, header), &message.by_pattern[pattern], message):
                return False
        return True

    cdef Message* find_message(self, const Request* receive) noexcept nogil:
        """Returns the earliest message that matches a receive, or NULL. It stays in the table."""
        return <Message*>self._first(_key_of(MESSAGES, receive))

    cdef Message* take_message(self, const Request* receive) noexcept nogil:
        """As `find_message`, but removes it. The caller frees it."""
        return self._take(self.find_message(receive))

    cdef Message* take_oldest_message(self) noexcept nogil:
        return self._take(<Message*>first(&self._messages))

    cdef bint keep_offer(self, Request* send) noexcept nogil:
        return self._keep(Key(OFFERS, 0, send.peer, False, send.number), &send.by_key, send)

    cdef Request* find_offer(self, int32_t peer, uint64_t number) noexcept nogil:
        return <Request*>self._first(Key(OFFERS, 0, peer, False, number))

    cdef void withdraw(self, Keyed* entry) noexcept nogil:
        """Removes an entry from the table, if it is there."""
        cdef Queue* queue = <Queue*>entry.queue
        if not queue:
            return
        entry.queue = NULL
        remove(&entry.node)
        if not first(&queue.entries):
            self._find(queue.key)[0] = queue.next_in_bucket
            self._queue_count -= 1
            free(queue)

    cdef void clear(self) noexcept nogil:
        """Empties the table. It does not touch the requests, so they must not be withdrawn afterwards."""
        _clear(self._buckets, self._bucket_count, &self._messages)
        self._queue_count = 0

    cdef Request* _earliest(self, QueueKind kind, int32_t peer, const Header* header) noexcept nogil:
        cdef Request* earliest = NULL
        cdef Request* each
        cdef int pattern
        for pattern in range(PATTERN_COUNT if self._has_had_any_tag else WITH_ANY_TAG):
            each = <Request*>self._first(_pattern_key(kind, pattern, peer, header))
            if each and (not earliest or each.number < earliest.number):
                earliest = each
        return earliest

    cdef Queue** _find(self, Key key) noexcept nogil:
        """Returns the address of the pointer to the key's queue, or of the NULL at the end of its bucket."""
        cdef Queue** found = &self._buckets[_hash(key) & (self._bucket_count - 1)]
        while found[0] and not _is_same(found[0].key, key):
            found = &found[0].next_in_bucket
        return found

    cdef void* _first(self, Key key) noexcept nogil:
        cdef Queue* queue = self._find(key)[0] if self._queue_count else NULL
        return first(&queue.entries) if queue else NULL

    cdef bint _keep(self, Key key, Keyed* entry, void* item) noexcept nogil:
        if self._queue_count >= self._bucket_count:
            self._grow()
        cdef Queue** found = self._find(key)
        if not found[0]:
            found[0] = <Queue*>malloc(sizeof(Queue))
            if not found[0]:
                return False
            found[0].key, found[0].next_in_bucket = key, NULL
            init_list(&found[0].entries)
            self._queue_count += 1
        entry.queue = found[0]
        append(&found[0].entries, &entry.node, item)
        return True

    cdef void _grow(self) noexcept nogil:
        """Doubles the number of buckets. If there is no memory for that, their chains just get longer."""
        cdef Queue** old = self._buckets
        cdef Queue** grown = <Queue**>calloc(2 * self._bucket_count, sizeof(Queue*))
        cdef Queue* queue
        cdef size_t index, old_count = self._bucket_count
        if not grown:
            return
        self._buckets, self._bucket_count = grown, 2 * old_count
        for index in range(old_count):
            while old[index]:
                queue = old[index]
                old[index] = queue.next_in_bucket
                queue.next_in_bucket = NULL
                self._find(queue.key)[0] = queue
        free(old)

    cdef Message* _take(self, Message* message) noexcept nogil:
        cdef int pattern
        if message:
            for pattern in range(PATTERN_COUNT):
                self.withdraw(&message.by_pattern[pattern])
            remove(&message.by_age)
        return message


cdef void _clear(Queue** buckets, size_t bucket_count, Node* messages) noexcept nogil:
    cdef Queue* queue
    cdef void* message
    cdef size_t index
    for index in range(bucket_count):
        while buckets[index]:
            queue = buckets[index]
            buckets[index] = queue.next_in_bucket
            free(queue)
    while first(messages):
        message = first(messages)
        remove(messages.next)
        free(message)


cdef inline Key _key_of(QueueKind kind, const Request* receive) noexcept nogil:
    return Key(kind, receive.purpose, receive.peer, receive.is_any_tag != 0, 0 if receive.is_any_tag else receive.tag)


cdef inline Key _pattern_key(QueueKind kind, int pattern, int32_t peer, const Header* header) noexcept nogil:
    cdef Key key = Key(kind, header.kind >> PURPOSE_SHIFT, peer, False, header.tag)
    if pattern & WITH_ANY_PEER:
        key.peer = ANY_PEER
    if pattern & WITH_ANY_TAG:
        key.is_any_tag, key.tag = True, 0
    return key


cdef inline uint64_t _hash(Key key) noexcept nogil:
    # The finalizer of SplitMix64, so that tags in any regular pattern spread over the buckets.
    cdef uint64_t packed = <uint64_t>(key.peer + 1) << 32 | key.purpose << 3 | <uint32_t>key.is_any_tag << 2 | key.kind
    cdef uint64_t mixed = <uint64_t>key.tag + 0x9E3779B97F4A7C15ULL * packed
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9ULL
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EBULL
    return mixed ^ mixed >> 31


cdef inline bint _is_same(Key one, Key other) noexcept nogil:
    return (
        one.tag == other.tag
        and one.peer == other.peer
        and one.kind == other.kind
        and one.purpose == other.purpose
        and one.is_any_tag == other.is_any_tag
    )
