"""Keeps a client's shared memory mapped while transfers use it, even if the client tells the daemon to unmap it.

Taking hold of a region needs the GIL. So it stays held after its last transfer has ended, ready for the next one.
"""

from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdlib cimport free, malloc

from hcomm_service.engine.p2p.lists cimport append, first, init_list, remove

# Finding a region takes a look at each. Beyond this many, those that no transfer uses are let go.
cdef size_t HELD_MAX = 64


cdef class HeldRegions:
    """The regions of one client that the daemon is keeping mapped. Only one thread at a time may use it."""

    def __cinit__(self, RingEnd end not None):
        self._end = end
        init_list(&self._held)

    def __dealloc__(self):
        while self._count:
            self._drop(<Held*>first(&self._held))

    cdef Held* hold(self, Place place, uint64_t size_bytes) noexcept nogil:
        """Returns the region that has those bytes, with one more user, or NULL if there is none.

        The caller subtracts one from its `user_count` when it has finished.
        """
        cdef char* data = self._end.resolve(place, size_bytes)
        cdef Node* node = self._held.next
        if not data:
            return NULL
        # A client can give an old id to other memory, so a region is known by its address.
        while node.item and (<Held*>node.item).start != data - place.offset_bytes:
            node = node.next
        cdef Held* held = <Held*>node.item or self._add(place.region_id, data - place.offset_bytes)
        if held:
            held.user_count += 1
        return held

    cdef void release_unused(self) noexcept nogil:
        """Lets go of the unused regions that the client has freed, and of any beyond `HELD_MAX`."""
        cdef Node* node = self._held.next
        cdef Held* held
        while node.item:
            held, node = <Held*>node.item, node.next
            if not held.user_count and (
                self._count > HELD_MAX or self._end.imported.resolve(Place(held.region_id, 0), 0) != held.start
            ):
                self._drop(held)

    cdef Held* _add(self, uint64_t region_id, char* start) noexcept with gil:
        self.release_unused()
        array = self._end.hold(Place(region_id, 0), 0)
        cdef Held* held = NULL if array is None else <Held*>malloc(sizeof(Held))
        if held:
            Py_INCREF(array)
            held.region_id, held.start, held.array, held.user_count = region_id, start, <PyObject*>array, 0
            append(&self._held, &held.node, held)
            self._count += 1
        return held

    cdef void _drop(self, Held* held) noexcept with gil:
        remove(&held.node)
        self._count -= 1
        Py_DECREF(<object>held.array)
        free(held)
