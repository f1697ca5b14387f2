from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from hcomm_service.engine.p2p.lists cimport Node
from hcomm_service.links.link cimport Status


cdef enum:
    ANY_PEER = -1
    # The `matched_peer` of a request that is done without a match. parts.py has it too.
    NO_MATCH = -1
    # `Purpose` in parts.py.
    MESSAGE = 0
    NOTIFY = 1
    REQUEST = 2
    ACCESS = 3
    # `Action` in parts.py.
    MOVE = 0
    PROBE = 1
    POLL = 2
    CANCEL = 3


# How a request ended. The mailbox makes an error of each but the first two.
cpdef enum Outcome:
    UNFINISHED
    DONE
    FAILED  # The communicator has failed.
    TOO_MANY
    LEAVING  # This rank is leaving.
    PEER_HAD_LEFT
    PEER_LEFT_MIDWAY
    DECLINED
    SENDER_LEFT
    EXPIRED
    REFUSED  # The separate daemon has sent an error for it.


# A node that the matcher can find by its key.
cdef struct Keyed:
    Node node
    void* queue


# One of the runs of memory that a gathered send is made of.
cdef struct Span:
    const char* start
    size_t offset_bytes
    size_t size_bytes


# One send or receive. Its requester zeroes it, fills in the first part, and keeps it in place until it has ended.
cdef struct Request:
    PyObject* requester
    bint is_send
    int32_t peer
    uint32_t purpose
    uint32_t action
    # A match sets the tag and the size, and clears these two flags. A probe's sets the signature too.
    bint is_any_tag
    bint is_any_size
    # That of a CANCEL is the `ticket` of the receive to withdraw.
    int64_t tag
    int64_t ticket  # 0 if it cannot be withdrawn.
    char signature[16]
    # The whole name of the dtype, of which `signature` may have only a digest. It may be NULL.
    PyObject* dtype_name
    char* data
    size_t size_bytes
    # Its data is reached through the requester's `fetch` or `store`, and not at `data`.
    bint is_indirect
    # Of a gathered send, which is indirect: the span that it has got to.
    const Span* span
    # `make_room` has allocated `data`, and the requester must free it.
    bint owns_data
    int64_t timeout_ns  # 0 for the config's.

    Outcome outcome
    int32_t matched_peer

    int64_t started_ns
    # For how long the process had been paused since then, when the deadline was last found to have passed.
    int64_t paused_ns
    uint64_t number
    size_t moved_bytes
    # Of a send from a client to its daemon: pieces that start before this offset have been asked for.
    size_t granted_bytes
    Node by_age
    Node by_stage
    Keyed by_key


cdef class Requester:
    cdef Status fetch(self, Request* request, const char** piece, size_t* size_bytes) noexcept nogil
    cdef void fetched(self, Request* request) noexcept nogil
    cdef Status store(self, Request* request, const char* piece, size_t size_bytes) noexcept nogil
    cdef bint make_room(self, Request* receive) noexcept nogil
    cdef void ended(self, Request* request) noexcept nogil

    cdef bint advance(self) noexcept nogil
    cdef bint is_done(self) noexcept nogil
    cdef bint watch(self) noexcept nogil


cdef class Submitter:
    # Requesters whose requests it may still have.
    cdef readonly set requesters

    cdef void submit(self, Request* request) noexcept nogil


cdef inline bint is_standing(const Request* request) noexcept nogil:
    """Returns whether this is the receive that stays posted for one-sided requests. Nobody waits for it."""
    return request.purpose == REQUEST and not request.is_send


cdef inline bint moves_data(const Request* request) noexcept nogil:
    """Returns whether this is a true send or receive, which has not been withdrawn."""
    return request.action == MOVE and request.matched_peer != NO_MATCH


cdef int set_dtype(Request* request, str name) except -1
cdef describe(const Request* request)
