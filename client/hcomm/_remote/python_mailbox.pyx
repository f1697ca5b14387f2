"""Lets compiled code start requests on a mailbox that is written in Python."""

from cpython.buffer cimport PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory

from hcomm_service.engine.p2p.request cimport DONE, FAILED, Request, Requester, Submitter, describe

from functools import partial

import numpy as np


cdef class PythonMailbox(Submitter):
    """Turns each request into a `Transfer` for the subclass's `post(transfers)`. None may be indirect."""

    cdef void submit(self, Request* request) noexcept nogil:
        with gil:
            _post(self, request)


cdef void _post(mailbox, Request* request) noexcept:
    transfer = describe(request)
    if request.size_bytes:
        memory = PyMemoryView_FromMemory(request.data, request.size_bytes, PyBUF_WRITE)
    else:
        memory = bytearray()
    transfer.part = np.frombuffer(memory, np.uint8)
    transfer.outcome.add_done_callback(partial(_end, <size_t>request))
    mailbox.post([transfer])


def _end(size_t address, outcome):
    cdef Request* request = <Request*>address
    request.outcome, request.matched_peer = (FAILED, 0) if outcome.exception() else (DONE, outcome.result())
    (<Requester>request.requester).ended(request)
