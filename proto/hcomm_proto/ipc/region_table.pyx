"""Looks up regions of shared memory without the GIL. The `Region` objects that own the memory stay in Python."""

from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport uintptr_t
from libc.string cimport memmove

from hcomm_proto.ipc.sync cimport lock, store, unlock

import os


cdef class RegionTable:
    """Regions sorted by a key: either their id, with their address as the value, or the other way round."""

    def __dealloc__(self):
        PyMem_Free(self._entries)

    def add(self, uint64_t key, uint64_t value, uint64_t size_bytes):
        cdef Entry* grown = self._entries
        cdef size_t index
        lock(&self._lock)
        if self._count == self._capacity:
            grown = <Entry*>PyMem_Realloc(self._entries, (2 * self._capacity + 8) * sizeof(Entry))
            if grown:
                self._entries, self._capacity = grown, 2 * self._capacity + 8
        if grown:
            index = self._count_up_to(key)
            memmove(&grown[index + 1], &grown[index], (self._count - index) * sizeof(Entry))
            grown[index] = Entry(key, value, size_bytes)
            self._count += 1
        unlock(&self._lock)
        if not grown:
            raise MemoryError

    def discard(self, uint64_t key):
        lock(&self._lock)
        cdef size_t after = self._count_up_to(key)
        if after and self._entries[after - 1].key == key:
            memmove(&self._entries[after - 1], &self._entries[after], (self._count - after) * sizeof(Entry))
            self._count -= 1
        unlock(&self._lock)

    cdef size_t _count_up_to(self, uint64_t key) noexcept nogil:
        cdef size_t low = 0, high = self._count, middle
        while low < high:
            middle = (low + high) // 2
            if self._entries[middle].key <= key:
                low = middle + 1
            else:
                high = middle
        return low

    cdef bint _find_at_most(self, uint64_t key, Entry* found) noexcept nogil:
        lock(&self._lock)
        cdef size_t after = self._count_up_to(key)
        if after:
            found[0] = self._entries[after - 1]
        unlock(&self._lock)
        return after != 0

    cdef char* resolve(self, Place place, uint64_t size_bytes) noexcept nogil:
        """Returns the address of those bytes, or NULL unless all are in the region. The keys must be ids."""
        cdef Entry entry
        if not self._find_at_most(place.region_id, &entry) or entry.key != place.region_id:
            return NULL
        if place.offset_bytes > entry.size_bytes or size_bytes > entry.size_bytes - place.offset_bytes:
            return NULL
        return <char*><uintptr_t>(entry.value + place.offset_bytes)

    cdef bint has(self, uint64_t region_id) noexcept nogil:
        cdef Entry entry
        return self._find_at_most(region_id, &entry) and entry.key == region_id


cdef RegionTable _lendable = RegionTable()
# This process's regions that it can pass on, by address.
lendable = _lendable


cdef bint locate(const char* address, size_t size_bytes, Place* place) noexcept nogil:
    """Returns whether those bytes lie in a region that can be lent to another process, and if so fills in `place`."""
    cdef Entry entry
    if not _lendable._find_at_most(<uintptr_t>address, &entry):
        return False
    place[0] = Place(entry.value, <uintptr_t>address - entry.key)
    return place.offset_bytes + size_bytes <= entry.size_bytes


def locate_bytes(uintptr_t address, size_t size_bytes):
    """The id of the lendable region that holds those bytes and their offset in it, or None."""
    cdef Place place
    return (place.region_id, place.offset_bytes) if locate(<char*>address, size_bytes, &place) else None


def _free_lock():
    store(&_lendable._lock, 0)  # A thread that was reading has not come along into the child.


os.register_at_fork(after_in_child=_free_lock)
