"""Takes a send or receive of a plain array or an object from the method straight to the mailbox.

It refuses nothing itself. Anything that it does not recognise as right goes the general way, which has the errors.
"""

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.ref cimport PyObject
from libc.stdint cimport INT64_MIN, int64_t, uint32_t
from libc.stdlib cimport free
from libc.string cimport memset

from hcomm._ops.pickling cimport pickled, unpickled
from hcomm._streams.runner cimport Runner
from hcomm_proto.collective.lane cimport timeout_to_ns
from hcomm_proto.ipc.sync cimport Word, add, load, store
from hcomm_service.engine.p2p.request cimport ANY_PEER, DONE, Request, set_dtype
from hcomm_service.engine.p2p.transfer_lane cimport Batch, TransferLane, init_batch, new_batch

from hcomm._ops import object_transfers, transfers
from hcomm._ops.object_messages import unpacked
from hcomm._streams.work import running_future
from hcomm_proto import limits
from hcomm_proto.collective.parts import OBJECT_DTYPE
from hcomm_proto.dtypes import dtype_name

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    void* PyArray_DESCR(cnp.ndarray array)

cdef Py_ssize_t DTYPES_MAX = 256
cdef size_t EAGER_BYTES_MAX = limits.EAGER_BYTES_MAX
cdef uint32_t ENDED = 1, HAS_FUTURE = 2
cdef object Send = transfers.Send, Recv = transfers.Recv, Received = object_transfers.Received
# It makes a `Received` without running that class's constructor, which is Python code.
cdef object new_tuple = tuple.__new__


cdef class KnownDtype:
    """A dtype that has been used before, with its name and a blank request that has its signature."""

    cdef object dtype
    cdef str name
    cdef Request blank


# By the address of the dtype, since hashing one takes longer than the rest of a small send.
cdef dict known_dtypes = {}
cdef KnownDtype last_dtype = KnownDtype()
cdef KnownDtype object_dtype = KnownDtype()
object_dtype.name = OBJECT_DTYPE
set_dtype(&object_dtype.blank, object_dtype.name)
# The batch of the last object, for the next one. It is None while in use.
cdef Batch spare_batch = None


def blocking(prepare):
    """The method for `send`, `recv` or `batch_send_recv`. `prepare` checks its arguments, and gives the transfers."""
    cdef bint is_send = prepare is transfers.send, is_batch = prepare is transfers.batch_send_recv

    def method(self, /, *args, **kwargs):
        cdef Runner runner = self._queue
        cdef TransferLane mailbox = runner.open_mailbox()
        cdef Batch batch = None
        if mailbox is not None:
            batch = _parse_batch(mailbox, args, kwargs) if is_batch else _parse_one(mailbox, is_send, args, kwargs)
        if batch is None:
            return runner.transfer(prepare(self._place, *args, **kwargs))
        mailbox.run(batch)
        if is_batch:
            return [_result(mailbox, &batch.requests[index]) for index in range(batch.count)]
        return _result(mailbox, batch.requests)

    return method


def blocking_object(prepare):
    """As `blocking`, for `send_object` or `recv_object`."""
    def send_object(self, /, obj, dst, *, tag=0, timeout=None):
        cdef Runner runner = self._queue
        cdef Batch batch = _object_batch(runner, True, dst, tag, timeout)
        if batch is None:
            return runner.transfer(prepare(self._place, obj, dst, tag=tag, timeout=timeout))
        parts = pickled(obj, "obj")
        # Pickling runs the user's code, which may do anything.
        if type(parts) is not bytes or runner.open_mailbox() is not batch._lane:
            return runner.transfer(object_transfers.send_pickled(parts, dst, tag, timeout))
        batch.owners[0] = parts
        batch.requests.data, batch.requests.size_bytes = <bytes>parts, len(<bytes>parts)
        batch._lane.run(batch)
        _result(batch._lane, batch.requests)
        _keep_as_spare(batch)

    def recv_object(self, /, src=None, *, tag=0, timeout=None):
        cdef Runner runner = self._queue
        cdef Batch batch = _object_batch(runner, False, src, tag, timeout)
        if batch is None:
            return runner.transfer(prepare(self._place, src, tag=tag, timeout=timeout))
        cdef Request* request = batch.requests
        batch._lane.run(batch)
        sender = _result(batch._lane, request)
        message = batch.received(request)
        if message is None:
            raise object_transfers.dropped_error(self._place, sender, request.size_bytes)
        tag = request.tag
        _keep_as_spare(batch)
        if type(message) is bytes and len(<bytes>message) and (<const char*><bytes>message)[0]:
            return new_tuple(Received, (unpickled(message, None, sender), sender, tag))
        return new_tuple(Received, (unpacked(message, sender), sender, tag))

    return send_object if prepare is object_transfers.send_object else recv_object


def start(Runner runner not None, bint is_send, array, peer, tag, timeout):
    """Starts a send or receive on this thread. Returns a `StartedTransfer`, or None if it must go the general way."""
    cdef TransferLane mailbox = runner.open_mailbox()
    if mailbox is None:
        return None
    cdef StartedTransfer started = StartedTransfer.__new__(StartedTransfer)
    init_batch(started, mailbox, 1, [])
    if not _fill(started, started.requests, is_send, array, peer, tag, timeout):
        return None
    mailbox.requesters.add(started)
    # No sender waits for the receiver of a small message.
    mailbox.start_here(started.requests, not is_send and started.requests.size_bytes <= EAGER_BYTES_MAX)
    return started


cdef class StartedTransfer(Batch):
    """A transfer that is likely to be waited for at once. A future and a second thread would take most of its time.

    The mailbox keeps it until `result` has returned, or its future is complete. So call one of the two.
    """

    cdef Word _flags
    cdef object _future

    def done(self):
        return self.is_done()

    def result(self):
        """Moves messages until it has ended. Returns the sender of a receive."""
        if not self.is_done():
            self._lane.block(self, 0)
        if self._future is None:
            self._lane.requesters.discard(self)
        return _result(self._lane, self.requests)

    def future(self):
        """Leaves it to the mailbox's threads, and returns a future of its `result`."""
        future = running_future()
        if self._future is None:
            self._future = future
            if add(&self._flags, HAS_FUTURE) & ENDED:
                self._lane.requesters.discard(self)
                self._complete_future(self.requests)
            else:
                self._lane.hurry()
        return self._future

    cdef void ended(self, Request* request) noexcept nogil:
        if add(&self._flags, ENDED) & HAS_FUTURE:  # Without a future, another thread may have freed it by now.
            self._lane._note_ended(request)

    cdef bint is_done(self) noexcept nogil:
        return load(&self._flags) & ENDED

    cdef int _complete_future(self, Request* request) except -1:
        if request.outcome == DONE:
            self._future.set_result(_result(self._lane, request))
        else:
            self._future.set_exception(self._lane.error_of(request))
        return 0


cdef _result(TransferLane mailbox, Request* request):
    if request.outcome != DONE:
        raise mailbox.error_of(request)
    return None if request.is_send else request.matched_peer


cdef Batch _parse_one(TransferLane mailbox, bint is_send, tuple args, dict kwargs):
    cdef object peer = args[1] if len(args) == 2 else None, tag = 0, timeout = None
    for name, value in kwargs.items():
        if <str>name == "tag":
            tag = value
        elif <str>name == ("dst" if is_send else "src") and len(args) == 1:
            peer = value
        elif <str>name == "timeout":
            timeout = value
        else:
            return None
    if not 1 <= len(args) <= 2:
        return None
    cdef Batch batch = new_batch(mailbox, 1, [])
    return batch if _fill(batch, batch.requests, is_send, args[0], peer, tag, timeout) else None


cdef Batch _object_batch(Runner runner, bint is_send, peer, tag, timeout):
    """Returns a batch of one request that has no data yet, or None."""
    global spare_batch
    cdef TransferLane mailbox = runner.open_mailbox()
    if mailbox is None:
        return None
    cdef Batch batch = spare_batch
    spare_batch = None
    if batch is None:
        batch = new_batch(mailbox, 1, [None])
    batch._lane = mailbox
    cdef Request* request = batch.requests
    request.signature, request.dtype_name = object_dtype.blank.signature, <PyObject*>object_dtype.name
    request.is_any_size = not is_send
    return batch if _address(batch, request, is_send, peer, tag, timeout) else None


cdef _keep_as_spare(Batch batch):
    """Makes a batch from `_object_batch` blank again. Its request must have succeeded."""
    global spare_batch
    if batch.requests.owns_data:
        free(batch.requests.data)
    memset(batch.requests, 0, sizeof(Request))
    batch.requests.requester = <PyObject*>batch
    store(&batch._unfinished_count, 1)
    batch.owners[0] = batch._lane = batch._buffers = None
    spare_batch = batch


cdef Batch _parse_batch(TransferLane mailbox, tuple args, dict kwargs):
    if len(args) != 1 or type(args[0]) not in (list, tuple) or not args[0] or len(kwargs) != ("timeout" in kwargs):
        return None
    cdef tuple ops = tuple(args[0])
    cdef Batch batch = new_batch(mailbox, len(ops), [])
    cdef Request* request = batch.requests
    timeout = kwargs.get("timeout")
    for op in ops:
        if type(op) is Send:
            if not _fill(batch, request, True, op.x, op.dst, op.tag, timeout):
                return None
        elif type(op) is not Recv or not _fill(batch, request, False, op.out, op.src, op.tag, timeout):
            return None
        request += 1
    return batch


cdef bint _fill(Batch batch, Request* request, bint is_send, value, peer, tag, timeout) except -1:
    """Fills in a request. Returns False unless the arguments are plainly valid."""
    if not cnp.PyArray_CheckExact(value) or not _address(batch, request, is_send, peer, tag, timeout):
        return False
    cdef cnp.ndarray array = <cnp.ndarray>value
    if not cnp.PyArray_CHKFLAGS(array, cnp.NPY_ARRAY_CARRAY_RO if is_send else cnp.NPY_ARRAY_CARRAY):
        return False
    cdef KnownDtype known = last_dtype if <void*>last_dtype.dtype == PyArray_DESCR(array) else _look_up(array.dtype)
    if known is None:
        return False
    request.signature, request.dtype_name = known.blank.signature, <PyObject*>known.name
    request.data, request.size_bytes = cnp.PyArray_BYTES(array), cnp.PyArray_NBYTES(array)
    batch.owners.append(array)
    batch.owners.append(known)
    return True


cdef bint _address(Batch batch, Request* request, bint is_send, peer, tag, timeout) except -1:
    """The part of `_fill` that does not concern the data."""
    cdef int peer_overflows = 0, tag_overflows = 0
    cdef int64_t rank = ANY_PEER
    if peer is not None or is_send:
        rank = PyLong_AsLongLongAndOverflow(peer, &peer_overflows) if type(peer) is int else -1
        if not 0 <= rank < batch._lane.rank_count:
            return False
    request.is_any_tag = tag is None and not is_send
    if not request.is_any_tag:
        request.tag = PyLong_AsLongLongAndOverflow(tag, &tag_overflows) if type(tag) is int else INT64_MIN
    if tag_overflows or request.tag == INT64_MIN:
        return False
    if not (timeout is None or (type(timeout) in (int, float) and 0 < timeout < 1e9)):
        return False
    request.is_send, request.peer, request.timeout_ns = is_send, rank, timeout_to_ns(timeout)
    return True


cdef KnownDtype _look_up(dtype):
    global last_dtype
    cdef KnownDtype known = known_dtypes.get(id(dtype))
    if known is None:
        if dtype.hasobject:
            return None
        if len(known_dtypes) >= DTYPES_MAX:
            known_dtypes.clear()
        known = KnownDtype()
        known.dtype, known.name = dtype, dtype_name(dtype)
        set_dtype(&known.blank, known.name)
        known_dtypes[id(dtype)] = known
    last_dtype = known
    return known
