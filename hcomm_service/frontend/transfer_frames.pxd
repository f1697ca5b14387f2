# How a client asks a daemon on its machine for sends and receives: as frames on a shm link between the two.
#
# The client numbers each request, and a frame's `sequence` is that number. The data of a small message travels with its
# request or its reply. That of a large one is used where it lies if that is shared memory, and otherwise follows in
# pieces, once the message has been matched. The daemon asks for only a few pieces at a time, so that it can put them
# aside if their receiver is slow. They would otherwise hold up all that the client has sent after them.

from libc.stdint cimport int64_t

from hcomm_proto.ipc.region_table cimport Place


cdef enum:
    # From the client:
    OPTIONS = 1  # For the next request. The payload is an `Options`.
    SEND = 2  # The header is as for an offer. Above PEER_SHIFT, `sequence` has the peer plus 1, or 0 for any peer.
    RECEIVE = 3  # Also a probe, or a cancel, whose `tag` is the number of the receive to withdraw.
    SYNC = 4  # A request that ends at once, and so shows that the daemon has all that came before.
    # Both ways:
    PIECE = 5  # From the daemon, `whole_bytes` is the size of the message.
    # From the daemon:
    FETCH = 6  # Asks for the pieces of a send that start before the offset in `whole_bytes`.
    # The header describes the message. Above PEER_SHIFT, `sequence` has the peer plus 1, or 0 if there was no match.
    ENDED = 7
    REFUSED = 8  # The payload is the `Error`.

    # What the `kind` of a RECEIVE has above its purpose: two flags, and then the action.
    ANY_TAG_FLAG = 1 << 16
    ANY_SIZE_FLAG = 1 << 17
    ACTION_SHIFT = 18

    PEER_SHIFT = 32
    # Twice PENDING_TRANSFERS_MAX, so that it is the daemon that refuses a request too many.
    NUMBERS_MAX = 1 << 17


cdef struct Options:
    int64_t timeout_ns
    Place place  # Its region is 0 if the data is not in shared memory.
