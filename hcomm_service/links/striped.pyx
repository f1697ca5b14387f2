"""A tcp link over several connections, for paths that limit each flow. Frames take the connections in turn."""

from cpython.ref cimport PyObject
from libc.stdint cimport uint32_t

from hcomm_proto.ipc.ring cimport WANTS_CELLS
from hcomm_proto.ipc.system cimport pollfd
from hcomm_service.links.link cimport CLOSED, PENDING, READY, STRIPES_MAX, Backlog, Header, Link, Mode, Status


cdef class StripedLink(Link):
    """One link made of several, its stripes, which both ends list in the same order."""

    cdef readonly tuple stripes
    cdef PyObject* _stripes[STRIPES_MAX]
    cdef int _count
    cdef int _sending
    cdef int _receiving
    cdef Backlog _stripe_backlog
    cdef PyObject* _failed

    def __init__(self, int peer, group, tuple stripes not None, Backlog stripe_backlog not None):
        """The stripes count themselves in `stripe_backlog`, and not in the group's."""
        if not 0 < len(stripes) <= STRIPES_MAX:
            raise ValueError(f"a link has 1 to {STRIPES_MAX} stripes")
        Link.__init__(self, peer, "tcp", group.backlog, group.frame_bytes_max)
        self.stripes, self._count, self._stripe_backlog = stripes, len(stripes), stripe_backlog
        for index in range(self._count):
            self._stripes[index] = <PyObject*>(<Link?>stripes[index])

    cdef Status send(self, const Header* header, const char* payload, Mode mode) noexcept nogil:
        cdef Status status = (<Link>self._stripes[self._sending]).send(header, payload, mode)
        self._after(self._sending, status)
        self._sending = (self._sending + (status == READY)) % self._count
        return status

    cdef Status push(self) noexcept nogil:
        for index in range(self._count):
            if (<Link>self._stripes[index]).is_backlogged:
                self._after(index, (<Link>self._stripes[index]).push())
        return CLOSED if self.send_failure else PENDING if self.is_backlogged else READY

    cdef Status flush(self) noexcept nogil:
        for index in range(self._count):
            if (<Link>self._stripes[index]).is_backlogged:
                self._after(index, (<Link>self._stripes[index]).flush())
        return CLOSED if self.send_failure else PENDING if self.is_backlogged else READY

    cdef Status peek(self, size_t expected_payload_bytes) noexcept nogil:
        cdef Status status = (<Link>self._stripes[self._receiving]).peek(expected_payload_bytes)
        self.header = (<Link>self._stripes[self._receiving]).header
        return self._after(self._receiving, status)

    cdef Status view(self, const char** payload) noexcept nogil:
        return self._after(self._receiving, (<Link>self._stripes[self._receiving]).view(payload))

    cdef void unview(self) noexcept nogil:
        (<Link>self._stripes[self._receiving]).unview()

    cdef Status read_into(self, char* target, bint streams) noexcept nogil:
        return self._after_consuming((<Link>self._stripes[self._receiving]).read_into(target, streams))

    cdef Status release(self) noexcept nogil:
        return self._after_consuming((<Link>self._stripes[self._receiving]).release())

    cdef int arm_descriptors(self, uint32_t wants, pollfd* descriptors) noexcept nogil:
        for index in range(self._count):
            (<Link>self._stripes[index]).arm_descriptors(
                wants if index == self._receiving else wants & ~WANTS_CELLS, &descriptors[index]
            )
        return self._count

    cdef Status fail(self, const char* reason) noexcept nogil:
        for index in range(self._count):
            (<Link>self._stripes[index]).fail(reason)
        self._failed = NULL
        return Link.fail(self, reason)

    def poison(self):
        for stripe in self.stripes:
            stripe.poison()

    def finish(self):
        # Without a connection, a stripe could not tell the peer that the link has ended in good order.
        return all([stripe.finish() and (stripe.connection is not None or stripe.is_closed) for stripe in self.stripes])

    def has_lost_frames(self):
        return any([stripe.has_lost_frames() for stripe in self.stripes])

    def cut_reason(self):
        return self.stripes[self._receiving].cut_reason()

    def close(self):
        for stripe in self.stripes:
            stripe.close()

    def closed_error(self):
        return (<Link>self._failed).closed_error() if self._failed else Link.closed_error(self)

    cdef Status _after(self, int index, Status status) noexcept nogil:
        """Takes on the state that a stripe is in after one of its methods, and returns that method's `status`."""
        if status == CLOSED or (<Link>self._stripes[index]).send_failure:
            self._failed = self._stripes[index]
            self.send_failure = self.send_failure or (<Link>self._failed).send_failure
        if status == CLOSED and index == self._receiving and (<Link>self._failed).has_ended:
            for other in range(self._count):  # No more will be sent, and lent memory may go back to its owner.
                if other != index:
                    (<Link>self._stripes[other]).fail((<Link>self._failed).last_failure)
        self.set_backlogged(self._stripe_backlog.link_count != 0)
        return status

    cdef Status _after_consuming(self, Status status) noexcept nogil:
        self._after(self._receiving, status)
        self._receiving = (self._receiving + (status == READY)) % self._count
        return status
