"""One send or receive, as compiled code has it, and the interface of whoever asked for it."""

from libc.stdlib cimport malloc
from libc.string cimport memcpy

import hashlib
from functools import lru_cache

from hcomm_proto import limits
from hcomm_proto.collective.call import SIGNATURE_BYTES
from hcomm_proto.errors import printable
from hcomm_proto.collective.parts import Action, Purpose, Transfer

cdef size_t EAGER_BYTES_MAX = limits.EAGER_BYTES_MAX


cdef class Requester:
    """The owner of requests: it is told when each ends, and supplies the data of those that are indirect.

    The first five methods are called by whichever thread holds the lane's turn (see progress.pyx).
    """

    cdef Status fetch(self, Request* request, const char** piece, size_t* size_bytes) noexcept nogil:
        """Finds the next piece of an indirect send, from `moved_bytes` on. It stays valid until `fetched`."""

    cdef void fetched(self, Request* request) noexcept nogil:
        """Called when the piece from `fetch` has been sent."""

    cdef Status store(self, Request* request, const char* piece, size_t size_bytes) noexcept nogil:
        """Takes the next piece of an indirect receive. It is never PENDING for a message that is sent eagerly."""

    cdef bint make_room(self, Request* receive) noexcept nogil:
        """Finds a place for the message that a receive of any size has matched. Returns False if there is no memory."""
        receive.is_indirect = receive.size_bytes > EAGER_BYTES_MAX
        if not receive.is_indirect:
            receive.data, receive.owns_data = <char*>malloc(receive.size_bytes + 1), True
        return receive.is_indirect or receive.data != NULL

    cdef void ended(self, Request* request) noexcept nogil:
        """Called when the request has its outcome. The lane does not touch it again."""

    # The rest is for a requester that advances the lane itself, on its own thread.

    cdef bint advance(self) noexcept nogil:
        """Does any work of its own that needs no waiting, and says whether there was some."""
        return False

    cdef bint is_done(self) noexcept nogil:
        """Returns whether `Progress.call` may return."""
        return True

    cdef bint watch(self) noexcept nogil:
        """Adds the requester's own link to the lane's next sleep, and returns whether it has one."""
        return False


cdef class Submitter:
    """Anything that compiled code can start requests on."""

    def __cinit__(self):
        self.requesters = set()

    cdef void submit(self, Request* request) noexcept nogil:
        """Starts a request in the background. Any thread may call this."""


@lru_cache(maxsize=256)
def dtype_signature(name):
    """Returns the bytes that stand for a dtype in a header: its name if that fits, so errors can show it."""
    text = name.encode()
    if len(text) > SIGNATURE_BYTES:
        text = text[:5] + b"..." + hashlib.blake2b(text, digest_size=4).hexdigest().encode()
    return text.ljust(SIGNATURE_BYTES)


def shown_dtype(bytes signature):
    return printable(signature.decode(errors="replace").strip())


cdef int set_dtype(Request* request, str name) except -1:
    """Sets the request's dtype. The caller keeps `name` alive until the request has ended."""
    cdef bytes signature = dtype_signature(name)
    memcpy(request.signature, <char*>signature, sizeof(request.signature))
    request.dtype_name = <PyObject*>name
    return 0


cdef describe(const Request* request):
    """Returns the request as a `Transfer` with no data, for use in error messages."""
    return Transfer(
        request.is_send,
        None if request.peer == ANY_PEER else request.peer,
        None if request.is_any_tag else request.tag,
        <str>request.dtype_name if request.dtype_name else shown_dtype(request.signature[:sizeof(request.signature)]),
        request.size_bytes,
        None,
        request.timeout_ns / 1e9 or None,
        Purpose(request.purpose),
        Action(request.action),
        request.is_any_size,
    )
