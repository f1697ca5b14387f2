"""One lane's links, and how its thread sleeps until one of them can go on.

To sleep without missing a wake-up, a thread arms the group, makes its attempt once more, and only then sleeps. If it
needs just one ring, it sleeps on that ring's futex. Otherwise it sleeps in poll(), on all the sockets that matter.
"""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport uint64_t
from posix.time cimport timespec
from posix.unistd cimport close

from hcomm_proto.ipc.ring cimport IN_POLL, WANTS_CELLS, WANTS_ROOM, ring_disarm, ring_interrupt
from hcomm_proto.ipc.sync cimport Gil, add, fence, load, lock, restore_gil, store, to_ns, unlock
from hcomm_proto.ipc.system cimport POLLIN, eventfd_read, eventfd_write, ppoll, to_timespec
from hcomm_proto.ipc.waiting cimport Wait, sleep_limit_ns
from hcomm_service.links.link cimport STRIPES_MAX

import os

from hcomm_service.links.link import LinkClosedError

# Enough for a fast local network. A schedule needs `LINK_WINDOW_FRAMES`, and acknowledgements come late.
cdef size_t WINDOW_FRAMES = 8, WINDOW_FRAME_BYTES_MIN = 64 << 10


cdef class LinkGroup:
    """The links of one lane, by peer.

    The control loop adds links and closes the group. Everything else is for the thread that runs the lane.
    """

    def __cinit__(self):
        self._wake_descriptor, self._descriptor_count = -1, 1

    def __init__(self, uint32_t epoch, uint32_t lane_id, int size, size_t frame_bytes_max, *, share, dial):
        """`share` is this process's `CpuShare`. `dial` asks the control loop for a link to a peer."""
        self.epoch, self.lane_id, self.size, self.frame_bytes_max = epoch, lane_id, size, frame_bytes_max
        self.window_bytes = WINDOW_FRAMES * max(frame_bytes_max, WINDOW_FRAME_BYTES_MIN)
        self.links, self.unreachable, self._dialled, self._dial = {}, {}, set(), dial
        self.backlog, self.outbox = Backlog(), Outbox(size, frame_bytes_max)
        self.spinner, self.spins = Spinner(share), True
        self.by_peer = <PyObject**>PyMem_Calloc(size, sizeof(PyObject*))
        self.added = <PyObject**>PyMem_Calloc(size, sizeof(PyObject*))
        # A sleep may also watch the link to a daemon's client.
        self._watched = <PyObject**>PyMem_Calloc(size + 1, sizeof(PyObject*))
        self._descriptors = <pollfd*>PyMem_Calloc((size + 1) * STRIPES_MAX + 1, sizeof(pollfd))
        if not (self.by_peer and self.added and self._watched and self._descriptors):
            raise MemoryError
        self._wake_descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def __dealloc__(self):
        PyMem_Free(self.by_peer)
        PyMem_Free(self.added)
        PyMem_Free(self._watched)
        PyMem_Free(self._descriptors)
        if self._wake_descriptor >= 0:
            close(self._wake_descriptor)

    def add(self, Link link not None):
        """Adds a link. If both ranks dialled and there is one to that peer already, the new one is closed."""
        if not 0 <= link.peer < self.size:
            raise ValueError(f"there is no rank {link.peer}")
        if link.peer in self.links:
            link.close()
            return
        if link.kind == "grpc":
            self.spins = False  # It would take a core from the thread that moves the frames.
        self.links[link.peer] = link
        self.by_peer[link.peer] = self.added[load(&self.added_count)] = <PyObject*>link
        store(&self.added_count, len(self.links))
        add(&self.changes, 1)
        self.interrupt()

    def give_up(self, int peer, str reason):
        """Notes that no link to `peer` can be made."""
        self.unreachable[peer] = reason
        add(&self.changes, 1)
        self.interrupt()

    def link(self, int peer):
        """Returns the link to `peer`, or None while it is being made. The first call starts dialling."""
        if peer in self.links:
            return self.links[peer]
        if peer in self.unreachable:
            raise LinkClosedError(peer, self.unreachable[peer])
        if peer not in self._dialled:
            self._dialled.add(peer)
            self._dial(self, peer)
        return None

    def wake(self):
        """Wakes the lane's thread. Any thread calls this after changing something that the lane must act on."""
        self.interrupt()

    def wait(self, attempt, links, check, *, bint reading=True, bint spin=True):
        """Repeats `attempt` until it has a result. Before each sleep, `check` raises or says how long it may last."""
        cdef Wait wait = Wait(0, 0, False, False)
        cdef Gil gil = Gil(True, NULL)
        cdef int64_t limit_ns
        cdef Link link
        result = None
        try:
            while (result := attempt()) is None or result is False:
                if self.is_armed():
                    limit_ns = sleep_limit_ns(to_ns(check()))
                    with nogil:
                        self.sleep(limit_ns)
                    continue
                self.push()
                spin = spin and self.spins and self.spinner.spin(&wait, True, &gil)
                restore_gil(&gil)
                if not spin:
                    for link in links:
                        self.watch(link, WANTS_ROOM | (WANTS_CELLS if reading else 0))
                    self.arm()
            return result
        finally:
            self.disarm()

    def poison(self):
        for link in tuple(self.links.values()):
            link.poison()

    def close(self):
        """Closes every link. No thread may be using them, or use them afterwards."""
        store(&self.added_count, 0)
        for link in self.links.values():
            self.by_peer[link.peer] = NULL
            link.close()
        self.links.clear()
        self.outbox.close()
        lock(&self._wake_lock)
        descriptor, self._wake_descriptor = self._wake_descriptor, -1
        unlock(&self._wake_lock)
        if descriptor >= 0:
            os.close(descriptor)

    cdef void push(self) noexcept nogil:
        """Moves every link's sent frames along."""
        cdef uint32_t index
        for index in range(load(&self.added_count) if self.backlog.link_count else 0):
            if (<Link>self.added[index]).is_backlogged:
                (<Link>self.added[index]).push()

    cdef bint is_armed(self) noexcept nogil:
        return load(&self._is_armed)

    cdef void arm_for(self, Link link, uint32_t wants) noexcept nogil:
        """Prepares to sleep until this one link has what `wants` names: a frame, room, or either."""
        if not link.ring or self.backlog.socket_count:
            self.watch(link, wants)
            self.arm()
            return
        self._watched[0], self._watched_count, self._futex_wants = <PyObject*>link, 1, wants
        lock(&self._wake_lock)
        self._sleeping_ring = link.ring
        unlock(&self._wake_lock)
        store(&self._is_armed, True)
        link.arm(wants)

    cdef void watch(self, Link link, uint32_t wants) noexcept nogil:
        """Adds a link to the next sleep. Each is added at most once."""
        self._watched[self._watched_count], link.watched_at = <PyObject*>link, self._descriptor_count
        self._watched_count += 1
        self._descriptor_count += link.arm_descriptors(wants | IN_POLL, &self._descriptors[link.watched_at])

    cdef void arm(self) noexcept nogil:
        """Prepares to sleep in poll() on the watched links, and on sockets that have frames left to write."""
        cdef uint32_t index
        cdef PyObject* link
        for index in range(load(&self.added_count) if self.backlog.socket_count else 0):
            link = self.added[index]
            if (<Link>link).is_backlogged and not (<Link>link).ring and not (<Link>link).watched_at:
                self.watch(<Link>link, WANTS_ROOM)
        store(&self._is_armed, True)
        fence()

    cdef void sleep(self, int64_t limit_ns) noexcept nogil:
        """Sleeps for at most `limit_ns`, after arming. It may end early, and leaves the group disarmed."""
        cdef timespec limit = to_timespec(limit_ns)
        cdef uint64_t count = 0
        cdef int index
        if self._futex_wants:
            (<Link>self._watched[0]).sleep(self._futex_wants, limit_ns)
        else:
            self._descriptors[0] = pollfd(self._wake_descriptor, POLLIN, 0)
            if ppoll(self._descriptors, self._descriptor_count, &limit, NULL) > 0:
                if self._descriptors[0].revents:
                    eventfd_read(self._wake_descriptor, &count)
                for index in range(self._watched_count):
                    if self._descriptors[(<Link>self._watched[index]).watched_at].revents:
                        (<Link>self._watched[index]).woken()
        self.disarm()

    cdef void disarm(self) noexcept nogil:
        cdef int index
        for index in range(self._watched_count):
            (<Link>self._watched[index]).watched_at = 0
            if (<Link>self._watched[index]).ring:
                ring_disarm((<Link>self._watched[index]).ring)
        if self._futex_wants:
            lock(&self._wake_lock)
            self._sleeping_ring = NULL
            unlock(&self._wake_lock)
        self._watched_count, self._descriptor_count, self._futex_wants = 0, 1, 0
        store(&self._is_armed, False)

    cdef void interrupt(self) noexcept nogil:
        """Does what `wake` does, without the GIL. It makes a system call only if the group is armed."""
        fence()
        if not load(&self._is_armed):
            return
        lock(&self._wake_lock)
        if self._sleeping_ring:
            ring_interrupt(self._sleeping_ring)
        elif self._wake_descriptor >= 0:
            eventfd_write(self._wake_descriptor, 1)
        unlock(&self._wake_lock)
