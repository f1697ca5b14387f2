"""Serves one-sided accesses that come as messages, on whichever thread is moving this rank's, and without the GIL.

protocol.py has the messages. A target keeps a receive posted for the next request. It answers each, and if it grants
the access, sends or receives the data where that lies. Last, it tells the origin of a put that the data has landed.
"""

from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free

from hcomm_proto.ipc.region_table cimport Place, RegionTable
from hcomm_proto.ipc.sync cimport FOR_EVER_NS, Word, add, futex_wait, futex_wake, load, lock, unlock
from hcomm_proto.ipc.waiting cimport sleep_limit_ns
from hcomm_service.engine.p2p.request cimport ACCESS, ANY_PEER, DONE, REQUEST, Request, Requester, Submitter, set_dtype

# `Answer` in protocol.py.
cdef enum:
    GRANTED = 0
    UNKNOWN = 1
    OUT_OF_BOUNDS = 2
    READ_ONLY = 3

cdef str DTYPE = "bytes"


# `Request` in protocol.py.
cdef packed struct AccessRequest:
    uint8_t writes
    uint64_t key
    uint64_t offset_bytes
    uint64_t size_bytes
    uint64_t number


# One message of an access.
cdef struct Step:
    Request request
    PyObject* registration  # If this is the data.
    uint8_t answer


cdef class Registration:
    """An array that other ranks may access, with a count of the accesses that are under way."""

    cdef readonly object data
    cdef readonly bint read_only
    cdef readonly object gate
    cdef char* _address
    cdef size_t _size_bytes
    cdef Word _accesses

    def __init__(self, data, bint read_only, gate):
        self.data, self.read_only, self.gate = data, read_only, gate
        self._address, self._size_bytes = <char*><uintptr_t>data.ctypes.data, data.nbytes

    def release(self):
        """Ends an access that was granted."""
        _release(self)

    def await_accesses(self):
        """Blocks until no access is under way. Remove it from the registry first, so none can start."""
        cdef uint32_t count = load(&self._accesses)
        while count:
            with nogil:
                futex_wait(&self._accesses, count, sleep_limit_ns(FOR_EVER_NS))
            PyErr_CheckSignals()
            count = load(&self._accesses)


cdef class Registry:
    """The registered arrays, by key. Whoever adds one keeps it alive until it is removed and has no accesses."""

    cdef Word _lock
    cdef RegionTable _table

    def __cinit__(self):
        self._table = RegionTable()

    def add(self, uint64_t key, Registration registration not None):
        self._table.add(key, <uintptr_t><PyObject*>registration, 0)

    def remove(self, uint64_t key):
        lock(&self._lock)
        self._table.discard(key)
        unlock(&self._lock)

    def admit(self, request):
        """Checks an access request. Returns the answer, and if it is granted, the registration to release later."""
        cdef PyObject* found = NULL
        answer = self._admit(
            AccessRequest(request.writes, request.key, request.offset_bytes, request.size_bytes, 0), &found
        )
        return answer, <object>found if found else None

    cdef uint8_t _admit(self, AccessRequest access, PyObject** granted) noexcept nogil:
        lock(&self._lock)
        cdef PyObject* found = <PyObject*>self._table.resolve(Place(access.key, 0), 0)
        cdef uint8_t answer = _check_access(access, <Registration>found) if found else UNKNOWN
        if answer == GRANTED:
            add(&(<Registration>found)._accesses, 1)
            granted[0] = found
        unlock(&self._lock)
        return answer


cdef class Server(Requester):
    """Answers the access requests that reach this rank during one epoch."""

    cdef Registry _registry
    cdef Submitter _mailbox
    cdef object _stopped
    cdef Request _blank
    cdef Request _listening
    cdef AccessRequest _access

    def __init__(self, Registry registry not None, Submitter mailbox not None, stopped):
        """`stopped` is called once the communicator has ended, or every other rank has left."""
        self._registry, self._mailbox, self._stopped = registry, mailbox, stopped
        self._blank.requester = <PyObject*>self
        set_dtype(&self._blank, DTYPE)
        mailbox.requesters.add(self)
        self._listen()

    cdef void ended(self, Request* request) noexcept nogil:
        cdef Step* step = <Step*>request
        if request == &self._listening:
            if request.outcome == DONE:
                self._serve(self._access, request.matched_peer)
                self._listen()
            else:
                self._stop()
            return
        if step.registration:
            if not request.is_send and request.outcome == DONE:  # It has landed.
                self._start(self._new_step(True, request.peer, <uint64_t>request.tag // 2), NULL, 0)
            _release(<Registration>step.registration)
        free(step)

    cdef void _listen(self) noexcept nogil:
        self._listening = self._blank
        self._listening.peer, self._listening.purpose, self._listening.timeout_ns = ANY_PEER, REQUEST, FOR_EVER_NS
        self._listening.data, self._listening.size_bytes = <char*>&self._access, sizeof(AccessRequest)
        self._mailbox.submit(&self._listening)

    cdef void _serve(self, AccessRequest access, int32_t origin) noexcept nogil:
        """Answers one access request, and if it is granted, starts to move the data.

        If memory has run out, the origin gets no answer, and times out.
        """
        cdef Step* answer = self._new_step(True, origin, access.number)
        cdef Step* data = self._new_step(not access.writes, origin, access.number)
        if not answer or not data:
            free(answer)
            free(data)
            return
        answer.answer = self._registry._admit(access, &data.registration)
        self._start(answer, <char*>&answer.answer, 1)
        if data.registration:
            self._start(data, (<Registration>data.registration)._address + access.offset_bytes, access.size_bytes)
        else:
            free(data)

    cdef Step* _new_step(self, bint is_send, int32_t origin, uint64_t number) noexcept nogil:
        cdef Step* step = <Step*>calloc(1, sizeof(Step))
        if step:
            step.request = self._blank
            step.request.is_send, step.request.peer, step.request.purpose = is_send, origin, ACCESS
            step.request.tag = 2 * number + <uint64_t>is_send
        return step

    cdef void _start(self, Step* step, char* data, size_t size_bytes) noexcept nogil:
        if step:
            step.request.data, step.request.size_bytes = data, size_bytes
            self._mailbox.submit(&step.request)

    cdef void _stop(self) noexcept with gil:
        self._stopped()


cdef uint8_t _check_access(AccessRequest access, Registration registration) noexcept nogil:
    if (
        access.offset_bytes > registration._size_bytes
        or access.size_bytes > registration._size_bytes - access.offset_bytes
    ):
        return OUT_OF_BOUNDS
    return READ_ONLY if access.writes and registration.read_only else GRANTED


cdef void _release(Registration registration) noexcept nogil:
    # Its owner may free it as soon as the count is 0. Waking a futex only takes the address.
    cdef Word* accesses = &registration._accesses
    if add(accesses, -1) == 1:
        futex_wake(accesses)
