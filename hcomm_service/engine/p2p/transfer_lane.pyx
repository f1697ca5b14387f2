"""The Python interface to sends and receives: it takes `Transfer`s, and completes their futures.

Completing a future takes the GIL, which the thread that moves messages must not wait for. So a blocked caller completes
its own futures, and a second thread, the *notifier*, completes the rest.
"""

cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint32_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from hcomm_proto.collective.lane cimport timeout_to_ns
from hcomm_proto.ipc.sync cimport (
    FOR_EVER_NS,
    Gil,
    add,
    drop_gil,
    futex_wait,
    futex_wake,
    load,
    lock,
    restore_gil,
    store as store_word,
    unlock,
)
from hcomm_proto.ipc.system cimport PyThread_get_thread_ident
from hcomm_service.engine.p2p.lists cimport Node, append, init_list, pop
from hcomm_service.engine.p2p.request cimport ANY_PEER, DONE, MOVE, NO_MATCH, Span, describe, set_dtype
from hcomm_service.links.link cimport CLOSED, READY

import threading

import numpy as np

from hcomm_proto import limits
from hcomm_proto.collective.parts import GatheredPart
from hcomm_proto.errors import ClosedError, NotSupportedError, ResourceError
from hcomm_proto.limits import PIECE_BYTES
from hcomm_proto.resources import shortage_behind
from hcomm_service.engine.p2p.request import shown_dtype
from hcomm_service.links.link import LinkClosedError

cnp.import_array()

# Moving this much is over before letting go of the GIL would do another thread any good.
cdef size_t GIL_HELD_BYTES_MAX = 16 << 10
cdef size_t BUFFER_BYTES = PIECE_BYTES
cdef size_t EAGER_BYTES_MAX = limits.EAGER_BYTES_MAX
# Short enough that the receiver copies one piece out while the sender copies the next one in.
cdef size_t GATHERED_PIECE_BYTES = 256 << 10


cdef class TransferLane(Progress):
    """A lane of sends and receives, with its progress thread and its notifier.

    A subclass must define two more methods. `explain(outcome, transfer, peer)` returns the error for a request that has
    failed. `interrupted(description, error)` fails the communicator after an exception in the middle of a transfer.
    """

    def __init__(self, group, int rank_count):
        Progress.__init__(self, group)
        init_list(&self._ended)
        self.rank_count = rank_count
        # Set when all is sent after `leave`, or has failed after `fail`.
        self.finished = threading.Event()
        self._failed, self._completion_lock = threading.Event(), threading.RLock()

    def start_threads(self):
        self.thread = threading.Thread(target=self._serve, name="hcomm-mailbox", daemon=True)
        self.thread.start()
        try:
            threading.Thread(target=self._settle_in_background, name="hcomm-notifier", daemon=True).start()
        except BaseException:
            self.fail(ClosedError("its threads could not be started"))
            self.thread.join()
            raise

    def post(self, transfers):
        """Starts sends and receives, and returns without waiting for them."""
        cdef Batch batch = _batch_of(self, transfers)
        cdef size_t index
        if batch.count:
            self.requesters.add(batch)
        for index in range(batch.count):
            self.submit(&batch.requests[index])
        if self.failure is not None:  # The notifier may have ended.
            self._settle_ended()

    def transfer(self, transfers):
        """Starts sends and receives, and returns once all their futures are complete."""
        cdef Batch batch = _batch_of(self, transfers)
        cdef size_t index
        self.run(batch)
        for index in range(batch.count):
            batch._complete_future(&batch.requests[index])

    def fail(self, error):
        self.failure = error
        self.stop_requests()
        self._failed.set()

    def await_failure(self):
        """Blocks until `fail` has been called. Requests that come after `leave` wait for that."""
        self._failed.wait()

    def is_idle(self):
        return self.finished.is_set() and not self.is_in_use

    cdef int run(self, Batch batch) except -1:
        """Starts a batch, and blocks until each of its requests has an outcome."""
        batch._is_blocking = True
        return self.block(batch, batch.count)

    cdef int block(self, Batch batch, size_t start_count) except -1:
        """Moves messages until a batch is done. `start_count` is 0 if its requests have been started already."""
        cdef Gil gil = Gil(True, NULL)
        cdef size_t index, size_bytes = 0
        if self._turn_owner == PyThread_get_thread_ident():
            raise NotSupportedError(
                "a signal handler cannot send or receive, since it has interrupted the copying of a strided array; "
                "set a flag in the handler, and make the call after that one has returned"
            )
        for index in range(batch.count):
            size_bytes += batch.requests[index].size_bytes
        if size_bytes > GIL_HELD_BYTES_MAX:
            drop_gil(&gil)
        cdef bint is_ok = self.call(batch, batch.requests, start_count, &gil)
        restore_gil(&gil)
        if is_ok:
            return 0
        self.requesters.add(batch)  # A second Ctrl-C could get us out of here while the lane still has its requests.
        error = self.take_error()
        if not batch._is_blocking and not self._is_stopped:  # A signal handler raised it, and the requests can go on.
            self.hurry()
            raise error
        self.interrupted(str(describe(batch.requests)) if batch.owners else "a wait for the daemon", error)
        self.finished.wait()
        if isinstance(error, LinkClosedError) or (shortage_behind(error) and isinstance(self.failure, ResourceError)):
            return 0  # The requests have failed, and their error says why.
        raise error

    cdef error_of(self, Request* request):
        return self.explain(request.outcome, describe(request), request.matched_peer)

    cdef Request* find_ticket(self, int64_t ticket) noexcept nogil:
        """Returns the pending request that has this ticket, or NULL. It is most often the oldest or the newest."""
        cdef Node* older = self.pending.next
        cdef Node* newer = self.pending.previous
        while ticket and older.item:
            if (<Request*>older.item).ticket == ticket:
                return <Request*>older.item
            if (<Request*>newer.item).ticket == ticket:
                return <Request*>newer.item
            older, newer = older.next, newer.previous
        return NULL

    cdef void end_unmatched(self, Request* request) noexcept nogil:
        request.matched_peer = NO_MATCH
        self.end(request, DONE)

    cdef void _note_ended(self, Request* request) noexcept nogil:
        lock(&self._ended_lock)
        cdef bint is_first = self._ended.next == &self._ended
        append(&self._ended, &request.by_stage, request)
        unlock(&self._ended_lock)
        if is_first:
            add(&self._notifier_wake_count, 1)
            futex_wake(&self._notifier_wake_count)

    def after_failure(self):
        """A hook, run on the progress thread once every request has ended and the links are unused."""

    def _serve(self):
        try:
            self.run_thread()
        except BaseException as error:
            self.interrupted("a send or receive", error)
        else:
            if self.failure is None:
                self._settle_ended()
                self.finished.set()
        self._failed.wait()
        self.step_once()
        self._settle_ended()
        self.after_failure()
        self.finished.set()
        self._is_thread_done = True
        add(&self._notifier_wake_count, 1)
        futex_wake(&self._notifier_wake_count)

    def _settle_in_background(self):
        cdef uint32_t wakes = load(&self._notifier_wake_count)
        while not self._is_thread_done:
            self._settle_ended()
            with nogil:
                futex_wait(&self._notifier_wake_count, wakes, FOR_EVER_NS)
            wakes = load(&self._notifier_wake_count)

    def _settle_ended(self):
        with self._completion_lock:  # So that whoever has called this knows that every future is complete.
            while self._settle_one():
                pass

    def _settle_one(self):
        lock(&self._ended_lock)
        cdef Request* request = <Request*>pop(&self._ended)
        unlock(&self._ended_lock)
        if not request:
            return False
        cdef Batch batch = <Batch>request.requester
        batch._open_future_count -= 1
        if not batch._open_future_count:
            self.requesters.discard(batch)
        batch._complete_future(request)
        return True


cdef class Batch(Requester):
    """The requests of one call, and the Python objects that own their memory."""

    def __dealloc__(self):
        cdef size_t index
        for index in range(self.count):
            if self.requests[index].owns_data:
                free(self.requests[index].data)
        PyMem_Free(self.requests)

    cdef Status fetch(self, Request* request, const char** piece, size_t* size_bytes) noexcept nogil:
        if not request.span:
            return self._fetch(request, piece, size_bytes)
        while request.moved_bytes >= request.span.offset_bytes + request.span.size_bytes:
            request.span += 1
        cdef size_t done_bytes = request.moved_bytes - request.span.offset_bytes
        piece[0] = request.span.start + done_bytes
        size_bytes[0] = min(size_bytes[0], request.span.size_bytes - done_bytes, GATHERED_PIECE_BYTES)
        return READY

    cdef Status store(self, Request* request, const char* piece, size_t size_bytes) noexcept nogil:
        return self._store(request, piece, size_bytes)

    cdef bint make_room(self, Request* receive) noexcept nogil:
        if receive.size_bytes > EAGER_BYTES_MAX:
            return self._make_large_room(receive)
        return Requester.make_room(self, receive)

    cdef void ended(self, Request* request) noexcept nogil:
        # Another thread may free the batch as soon as it is told, so that comes last.
        if self._is_blocking:
            add(&self._unfinished_count, -1)
        else:
            self._lane._note_ended(request)

    cdef bint is_done(self) noexcept nogil:
        return not load(&self._unfinished_count)

    cdef received(self, Request* receive):
        """Returns what a receive of any size got: bytes if it is small, and otherwise an array of bytes.

        It returns None if there was no memory for the message.
        """
        return receive.data[:receive.size_bytes] if receive.owns_data else self._buffers[receive - self.requests]

    cdef bint _make_large_room(self, Request* receive) noexcept with gil:
        """A message that does not fit in memory is read and dropped, so that its sender and the link can go on."""
        try:
            if receive.is_indirect:
                self.owners[receive - self.requests].size_bytes = receive.size_bytes
                return True
            if self._buffers is None:
                self._buffers = {}
            try:
                array = self._buffers[receive - self.requests] = np.empty(receive.size_bytes, np.uint8)
                receive.data = cnp.PyArray_BYTES(array)
            except (MemoryError, ValueError):  # NumPy raises the second for a size that no array can have.
                self._buffers[receive - self.requests], receive.is_indirect = None, True
        except BaseException as error:
            self._lane.keep_error(error)
            return False
        return True

    cdef Status _fetch(self, Request* request, const char** piece, size_t* size_bytes) noexcept with gil:
        size_bytes[0] = min(request.size_bytes - request.moved_bytes, BUFFER_BYTES)
        try:
            buffer, offset_bytes = self._buffer(request)
            if offset_bytes != request.moved_bytes:  # Or the link had no room for it the last time.
                self.owners[request - self.requests].part.read(request.moved_bytes, buffer[:size_bytes[0]])
                self._buffers[request - self.requests] = buffer, request.moved_bytes
            piece[0] = cnp.PyArray_BYTES(buffer)
        except BaseException as error:
            self._lane.keep_error(error)
            return CLOSED
        return READY

    cdef Status _store(self, Request* request, const char* piece, size_t size_bytes) noexcept with gil:
        """Pieces of any size are gathered into whole buffers, since each write may be a round trip to a client."""
        cdef size_t done_bytes = 0, offset_bytes, filled_bytes, step_bytes
        try:
            if self._buffer(request) is None:  # The message is being dropped.
                return READY
            buffer, _ = self._buffer(request)
            while done_bytes < size_bytes:
                offset_bytes = request.moved_bytes + done_bytes
                filled_bytes = offset_bytes % BUFFER_BYTES
                step_bytes = min(size_bytes - done_bytes, BUFFER_BYTES - filled_bytes)
                memcpy(cnp.PyArray_BYTES(buffer) + filled_bytes, piece + done_bytes, step_bytes)
                done_bytes += step_bytes
                if filled_bytes + step_bytes == BUFFER_BYTES or offset_bytes + step_bytes == request.size_bytes:
                    part = self.owners[request - self.requests].part
                    part.write(offset_bytes - filled_bytes, buffer[:filled_bytes + step_bytes])
        except BaseException as error:
            self._lane.keep_error(error)
            return CLOSED
        return READY

    cdef _buffer(self, Request* request):
        """Returns the staging buffer of an indirect request, and the offset of what was last fetched into it."""
        if request - self.requests not in self._buffers:
            self._buffers[request - self.requests] = np.empty(min(request.size_bytes, BUFFER_BYTES), np.uint8), None
        return self._buffers[request - self.requests]

    cdef int _complete_future(self, Request* request) except -1:
        transfer = self.owners[request - self.requests]
        if request.outcome == DONE and request.matched_peer != NO_MATCH and not request.is_send:
            transfer.tag, transfer.size_bytes = request.tag, request.size_bytes
            if request.action != MOVE:
                transfer.dtype = shown_dtype(request.signature[:sizeof(request.signature)])
            elif transfer.is_any_size and not request.is_indirect:
                transfer.part = np.frombuffer(self.received(request), np.uint8)
        self._buffers.pop(request - self.requests, None)
        if request.outcome == DONE:
            transfer.outcome.set_result(request.matched_peer)
        else:
            transfer.outcome.set_exception(self._lane.error_of(request))
        return 0


cdef Batch new_batch(TransferLane lane, size_t count, list owners):
    """Returns a batch of `count` blank requests, which the caller fills in."""
    cdef Batch batch = Batch.__new__(Batch)
    init_batch(batch, lane, count, owners)
    return batch


cdef int init_batch(Batch batch, TransferLane lane, size_t count, list owners) except -1:
    cdef size_t index
    batch.requests = <Request*>PyMem_Calloc(count, sizeof(Request))
    if not batch.requests:
        raise MemoryError
    batch._lane, batch.owners, batch.count, batch._open_future_count = lane, owners, count, count
    store_word(&batch._unfinished_count, count)
    for index in range(count):
        batch.requests[index].requester = <PyObject*>batch
    return 0


cdef _spans_of(part):
    """Returns the memory of a table that has a `Span` for each array of a `GatheredPart`."""
    table = np.empty(len(part.arrays) * sizeof(Span), np.uint8)
    cdef Span* span = <Span*>cnp.PyArray_BYTES(table)
    cdef size_t offset_bytes = 0
    for array in part.arrays:
        span[0] = Span(cnp.PyArray_BYTES(<cnp.ndarray?>array), offset_bytes, array.nbytes)
        offset_bytes += span.size_bytes
        span += 1
    return table


cdef Batch _batch_of(TransferLane lane, transfers):
    cdef Batch batch = new_batch(lane, len(transfers), list(transfers))
    cdef Request* request = batch.requests
    batch._buffers = {}
    for transfer in batch.owners:
        if (transfer.peer is None and transfer.sending) or not 0 <= (transfer.peer or 0) < lane.rank_count:
            raise ValueError(f"there is no such peer for {transfer}")
        request.is_send, request.peer = transfer.sending, ANY_PEER if transfer.peer is None else transfer.peer
        request.purpose, request.action, request.size_bytes = transfer.purpose, transfer.action, transfer.size_bytes
        request.is_any_tag, request.is_any_size = transfer.tag is None, transfer.is_any_size
        request.ticket, request.tag = id(transfer), id(transfer.target) if transfer.target else transfer.tag or 0
        request.timeout_ns = timeout_to_ns(transfer.timeout_s)
        set_dtype(request, transfer.dtype)
        part = transfer.part
        if type(part) is GatheredPart and request.is_send and part.size_bytes == request.size_bytes > EAGER_BYTES_MAX:
            spans = batch._buffers[request - batch.requests] = _spans_of(part)
            request.is_indirect, request.span = True, <Span*>cnp.PyArray_BYTES(spans)
        elif not isinstance(part, np.ndarray):
            request.is_indirect = request.size_bytes != 0 or request.is_any_size
        elif (
            part.nbytes == request.size_bytes and part.flags.c_contiguous and (request.is_send or part.flags.writeable)
        ):
            request.data = cnp.PyArray_BYTES(part)
        else:
            raise ValueError(f"the array does not fit {transfer}")
        request += 1
    return batch
