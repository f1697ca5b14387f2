"""One end of a ring (see ring.h), with its Unix socket.

The socket carries the descriptors of other shared memory that cells refer to. It also wakes an end that sleeps in
poll(), and its end of file is how the death of the other process shows.
"""

from libc.errno cimport ECONNRESET, EINTR, errno
from libc.stdint cimport uintptr_t

from hcomm_proto.ipc.sync cimport exchange, fence, load
from hcomm_proto.ipc.system cimport MSG_DONTWAIT, MSG_PEEK, POLLRDHUP, poll, pollfd, recv

import socket

from hcomm_proto.ipc.regions import Region, RegionExporter, RegionImporter, lendable_region

RING_MEMORY_BYTES = RING_BYTES

# The longest that a sleeper takes to notice that the other process was killed, unless it is told sooner.
cdef int64_t SLEEP_NS_MAX = 100_000_000
# So that a peer which floods the socket cannot keep us here.
cdef int PACKETS_AT_ONCE_MAX = 1024


def create_ring():
    """Creates the shared memory that both ends of a ring map."""
    return Region.create(RING_BYTES)


cdef class RingEnd:
    """This process's end of a ring. One thread at a time may use it, except where a method says otherwise."""

    def __init__(self, connection, memory, *, bint is_first, exporter=None, importer=None):
        """`memory` is a byte array. `exporter` and `importer` are those that have used the socket so far, if any."""
        if memory.nbytes < RING_BYTES or memory.ctypes.data % 128 or not memory.flags.writeable:
            raise ConnectionError(f"its ring is not {RING_BYTES} bytes of writable memory")
        connection.setblocking(False)
        self._memory, self._connection, self.is_first = memory, connection, is_first
        self._exporter = exporter or RegionExporter(connection)
        self._importer = importer or RegionImporter(connection, packet_bytes_max=64, own=False)
        self._exported, self.imported = self._exporter.table, self._importer.table
        ring_init(&self.ring, <void*><uintptr_t>memory.ctypes.data, is_first, connection.fileno())

    def stop_receiving(self):
        """Wakes a reader after the socket has been shut for reading. Any thread may call this.

        Cells that have already come can still be read.
        """
        exchange(&self._is_stopped, True)
        ring_interrupt(&self.ring)

    def hang_up(self):
        """Tells the other end that this one has gone. Any thread may call this."""
        ring_hang_up(&self.ring)

    def close(self):
        ring_hang_up(&self.ring)
        self.ring.socket, self.has_ended = -1, True
        self._connection.close()
        self._importer.clear()

    cdef bint export(self, uint64_t region_id) noexcept nogil:
        """Makes sure that the other end gets one of our lendable regions. False if its descriptor cannot be sent."""
        return self._exported.has(region_id) or self._export(region_id)

    cdef char* resolve(self, Place place, uint64_t size_bytes) noexcept nogil:
        """The address of bytes in one of the other end's regions, or NULL. Valid until the socket is next read."""
        if not self.imported.has(place.region_id):
            self.read_socket()
        return self.imported.resolve(place, size_bytes)

    cdef object hold(self, Place place, uint64_t size_bytes):
        """Returns the bytes that `resolve` finds as an array, valid whatever the other end does; or None."""
        self.resolve(place, size_bytes)
        return self._importer.find(place.region_id, place.offset_bytes, size_bytes)

    cdef void read_socket(self) noexcept nogil:
        cdef char packet[2]
        cdef ssize_t size_bytes
        for _ in range(PACKETS_AT_ONCE_MAX):
            if self.has_ended:
                return
            size_bytes = recv(self.ring.socket, packet, 2, MSG_PEEK | MSG_DONTWAIT)
            if size_bytes == 0:
                self.has_ended = True
            elif size_bytes == 1:  # It was only to wake us.
                recv(self.ring.socket, packet, 1, MSG_DONTWAIT)
            elif size_bytes > 1:
                self._import_regions()
            elif errno != EINTR and errno != ECONNRESET:  # A reset is reported once, ahead of packets that we need.
                return

    cdef bint is_hung_up(self) noexcept nogil:
        """Returns whether the other end has hung up. It asks the kernel, which also knows if that has died."""
        cdef pollfd watched = pollfd(self.ring.socket, POLLRDHUP, 0)
        cdef int count = -1
        fence()  # Whatever was read from the other end's memory is read before this.
        while count < 0:  # A signal fails even a poll that does not wait.
            count = poll(&watched, 1, 0)
            if count < 0 and errno != EINTR:
                break
        return count != 0

    cdef void sleep(self, uint32_t reasons, int64_t limit_ns) noexcept nogil:
        """Sleeps on the ring's futex. Call `ring_arm` with the same reasons first."""
        if load(&self._is_stopped) or not ring_sleep(&self.ring, reasons, min(limit_ns, SLEEP_NS_MAX)):
            has_hung_up = ring_has_hung_up(&self.ring)
            self.read_socket()
            self.has_ended |= has_hung_up

    cdef bint _export(self, uint64_t region_id) noexcept with gil:
        try:
            self._exporter.export(lendable_region(region_id))
        except (OSError, KeyError):
            return False
        except BaseException as error:
            self.interruption, self.has_ended = error, True
            return False
        return True

    cdef void _import_regions(self) noexcept with gil:
        try:
            self._importer.receive_one(socket.MSG_DONTWAIT)
        except OSError:  # Whoever needs the region finds it missing.
            pass
        except BaseException as error:
            self.interruption, self.has_ended = error, True
