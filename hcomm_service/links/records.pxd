# What travels on a tcp link's connection. tests/fuzz/frames.py writes the same layout.

from libc.stdint cimport uint32_t

from hcomm_service.links.link cimport Header


# Counts of frames wrap round, so only their differences mean anything.
cdef struct Record:
    # How many frames the sender of this record has consumed. The other end may then forget them.
    uint32_t consumed_count
    uint32_t kind
    Header header


cdef enum:
    FRAME = 0  # The header's payload follows.
    ACKNOWLEDGEMENT = 1  # Only `consumed_count` matters. It is for when no frame goes that way.
    END = 2  # No more frames will come, so the end of the connection is no fault.


# How far one end has got, which is where the other resumes.
cdef struct Position:
    uint32_t consumed_count
    # The frames whose header has come, and how much of the last one's payload has not.
    uint32_t started_count
    uint32_t missing_bytes


cdef inline size_t window_cost_bytes(size_t payload_bytes) noexcept nogil:
    """What a frame counts against the window. Empty frames count too, so that their number is bounded."""
    return payload_bytes + 512
