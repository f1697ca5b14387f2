"""Shared memory: anonymous files that are passed by descriptor, so that nothing outlives the processes that use it."""

import collections
import ctypes
import errno
import fcntl
import itertools
import logging
import mmap
import os
import re
import socket
import struct
import termios
import weakref
from contextlib import suppress
from functools import partial
from typing import Self

import numpy as np

from hcomm_proto.dtypes import Array
from hcomm_proto.errors import HcommError
from hcomm_proto.ipc import region_table
from hcomm_proto.locks import process_lock

# Python's own mmap would hold a second descriptor for every mapping.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MAP_FAILED = ctypes.c_void_p(-1).value
_MAP_FIXED = 0x10
# conda-forge's Python is built without `os.memfd_create` and its constants.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SHRINK, _F_SEAL_GROW = 2, 4

_region_ids = itertools.count(1)
_lendable: "weakref.WeakValueDictionary[int, Region]" = weakref.WeakValueDictionary()
_withdrawing = process_lock()


def new_memfd(name: str) -> int:
    """The descriptor of an empty file in memory, which may be sealed. Raises OSError."""
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise _libc_error()
    return descriptor


class Region:
    """A mapping of shared memory. It lasts as long as any array made from it."""

    def __init__(self, descriptor: int, *, writable: bool, lendable: bool, discard: bool = False) -> None:
        """Maps the file, and takes ownership of `descriptor`.

        A `lendable` region can be shared with another process: it keeps the descriptor open, and `locate` finds it.
        """
        try:
            # A file that could shrink would let its sender crash us with SIGBUS.
            if not fcntl.fcntl(descriptor, _F_GET_SEALS) & _F_SEAL_SHRINK:
                raise OSError("shared memory is not sealed")
            size_bytes = os.fstat(descriptor).st_size
            protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
            address = _libc.mmap(None, size_bytes, protection, mmap.MAP_SHARED, descriptor, 0)
            if address == _MAP_FAILED:
                raise _libc_error()
        except OSError:
            os.close(descriptor)
            raise
        if not lendable:
            os.close(descriptor)
        self.id = next(_region_ids)
        self.address: int = address
        self.size_bytes = size_bytes
        self.descriptor = descriptor if lendable else -1
        self._private_pages = bytearray()  # After `withdraw`, a flag for each page.
        self.__array_interface__ = {"data": (address, not writable), "shape": (size_bytes,), "typestr": "|u1"}
        finalizer = weakref.finalize(self, _unmap, address, size_bytes, self.descriptor, discard * os.getpid())
        finalizer.atexit = False
        if lendable:
            _lendable[self.id] = self
            region_table.lendable.add(address, self.id, size_bytes)

    @classmethod
    def create(cls, size_bytes: int, *, discard: bool = False) -> Self:
        """Zeroed memory. With `discard`, dropping the region frees its pages even while others still map it."""
        try:
            descriptor = new_memfd("hcomm")
            try:
                os.ftruncate(descriptor, max(size_bytes, 1))
                fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
            except BaseException:
                os.close(descriptor)
                raise
            return cls(descriptor, writable=True, lendable=True, discard=discard)
        except OSError as error:
            advice = {errno.EMFILE: "; each shared array takes one (see `ulimit -n`)", errno.EFBIG: "; see `ulimit -f`"}
            complaint = f"cannot make {size_bytes} bytes of shared memory: {error.strerror}"
            raise HcommError(complaint + advice.get(error.errno or 0, "")) from error

    def as_array(self) -> Array:
        return np.asarray(self)

    def withdraw(self, offset_bytes: int, size_bytes: int) -> None:
        """Makes these bytes private, with the same address and values. Other processes keep the old pages.

        The region is no longer lent after this, so `locate` does not find it.
        """
        first, stop = offset_bytes // mmap.PAGESIZE, (offset_bytes + size_bytes - 1) // mmap.PAGESIZE + 1
        with _withdrawing:
            region_table.lendable.discard(self.address)
            self._private_pages = self._private_pages.ljust(stop, b"\0")
            # Mapping a private page again would lose what has been written to it.
            for shared in re.compile(b"\0+").finditer(self._private_pages, first, stop):
                # Populating makes the kernel copy each page, and no write by another thread is lost meanwhile.
                if not self._map_again(*shared.span(), mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
                    logging.getLogger("hcomm").warning("cannot take an array back from its daemon: %s", _libc_error())
                    self._map_again(*shared.span(), mmap.MAP_SHARED)  # The failure may have unmapped them.
            self._private_pages[first:stop] = b"\1" * (stop - first)

    def read_back(self, offset_bytes: int, size_bytes: int) -> None:
        """Copies in what another process has written to these bytes, if they share a page with withdrawn ones."""
        rest = self.as_array()[offset_bytes : offset_bytes + size_bytes]
        with _withdrawing:
            while len(rest):
                read_bytes = os.preadv(self.descriptor, [rest.data], offset_bytes + size_bytes - len(rest))
                rest = rest[read_bytes:]

    def _map_again(self, first_page: int, stop_page: int, flags: int) -> bool:
        offset_bytes, size_bytes = first_page * mmap.PAGESIZE, (stop_page - first_page) * mmap.PAGESIZE
        address, protection = self.address + offset_bytes, mmap.PROT_READ | mmap.PROT_WRITE
        mapped: int = _libc.mmap(address, size_bytes, protection, flags | _MAP_FIXED, self.descriptor, offset_bytes)
        return mapped == address


def _libc_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _unmap(address: int, size_bytes: int, descriptor: int, discarding_pid: int) -> None:
    region_table.lendable.discard(address)  # First, since other memory may get this address next.
    if discarding_pid == os.getpid():  # A forked child must not empty its parent's arrays.
        _libc.madvise(address, size_bytes, mmap.MADV_REMOVE)
    _libc.munmap(address, size_bytes)
    if descriptor >= 0:
        os.close(descriptor)


def mapped_only(region: Region) -> Region:
    """The same memory, mapped without holding a descriptor."""
    return Region(os.dup(region.descriptor), writable=True, lendable=False)


def lendable_region(region_id: int) -> Region:
    return _lendable[region_id]


def region_at(address: int) -> tuple[Region, int]:
    """The region that is or once was lendable and holds `address`, and the offset in it. It looks at every region."""
    regions = filter(None, (reference() for reference in _lendable.valuerefs()))
    return next((each, address - each.address) for each in regions if 0 <= address - each.address < each.size_bytes)


def locate(array: Array) -> tuple[Region, int] | None:
    """The lendable region that holds a contiguous array, and the array's offset in it."""
    owner = array.base
    if owner is None or (type(owner) is np.ndarray and owner.base is None):  # NumPy's own memory: the quick way out.
        return None
    place = region_table.locate_bytes(array.ctypes.data, array.nbytes)
    return (region, place[1]) if place and (region := _lendable.get(place[0])) else None


# Packets that start with 0 are about regions; no protobuf message does. With a descriptor: map it. Without: drop it.
_REGION_PACKET = struct.Struct("<xQ")
# About 40 packets, as the kernel counts. More drops could fill a socket that is not being read, so the rest go later.
_UNREAD_BYTES_MAX = 32 << 10
# A process has about 65,000 mappings, and one peer must not be able to use them up.
_IMPORTED_MAX = 16384


class RegionExporter:
    """Sends our regions over a Unix packet socket, each only once, and says when each is freed."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._exported: dict[int, weakref.ref[Region]] = {}
        self._freed_ids: collections.deque[int] = collections.deque()
        self.table = region_table.RegionTable()  # The same ids, for compiled code.

    def export(self, region: Region) -> None:
        if region.id in self._exported:
            return
        self._send_drops()
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", region.descriptor))
        self._connection.sendmsg([_REGION_PACKET.pack(region.id)], [rights], socket.MSG_NOSIGNAL)
        self._exported[region.id] = weakref.ref(region, partial(self._forget, region.id))
        self.table.add(region.id, region.address, region.size_bytes)

    def _forget(self, region_id: int, _: object) -> None:
        """Runs on whichever thread frees the region."""
        del self._exported[region_id]
        self.table.discard(region_id)
        self._freed_ids.append(region_id)
        self._send_drops()

    def _send_drops(self) -> None:
        # The socket may be closed, and another thread may take the last id.
        with suppress(OSError, ValueError, IndexError):
            while self._freed_ids and self._unread_bytes() < _UNREAD_BYTES_MAX:
                packet = _REGION_PACKET.pack(self._freed_ids.popleft())
                self._connection.send(packet, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def _unread_bytes(self) -> int:
        return int(struct.unpack("i", fcntl.ioctl(self._connection, termios.TIOCOUTQ, bytes(4)))[0])


class RegionImporter:
    """Reads a Unix packet socket, and maps the regions that come down it."""

    _RIGHTS_BYTES = socket.CMSG_SPACE(struct.calcsize("i"))

    def __init__(self, connection: socket.socket, *, packet_bytes_max: int, own: bool) -> None:
        """`own` is for the socket between a client and its own daemon, whose regions are writable and lendable."""
        self._connection = connection
        self._own = own
        self._packet = memoryview(bytearray(packet_bytes_max))
        self._arrays: dict[int, Array] = {}
        self.table = region_table.RegionTable()  # The same, for compiled code.

    def receive(self) -> bytes:
        """The next packet that is not about a region; empty at the end."""
        while (packet := self.receive_one()) is None:
            pass
        return packet

    def receive_one(self, flags: int = 0) -> bytes | None:
        """The next packet, or None if it was about a region."""
        size, rights, _, _ = self._connection.recvmsg_into(
            [self._packet], self._RIGHTS_BYTES, socket.MSG_CMSG_CLOEXEC | flags
        )
        descriptors = [descriptor for _, _, data in rights for (descriptor,) in struct.iter_unpack("i", data)]
        is_about_region = size == _REGION_PACKET.size and not self._packet[0]
        for unwanted in descriptors[is_about_region:]:
            os.close(unwanted)
        if not is_about_region:
            return self._packet[:size].tobytes()
        (region_id,) = _REGION_PACKET.unpack_from(self._packet)
        self._drop(region_id)
        if descriptors and len(self._arrays) == _IMPORTED_MAX:
            os.close(descriptors[0])
        elif descriptors:
            region = Region(descriptors[0], writable=self._own, lendable=self._own)
            self._arrays[region_id] = region.as_array()
            self.table.add(region_id, region.address, region.size_bytes)
        return None

    def find(self, region_id: int, offset_bytes: int, size_bytes: int) -> Array | None:
        """Those bytes of a region that the other end has sent, or None if it is unknown or too short."""
        array = self._arrays.get(region_id)
        if array is None or offset_bytes + size_bytes > len(array):
            return None
        return array[offset_bytes : offset_bytes + size_bytes]

    def clear(self) -> None:
        """Unmaps the regions at once, and not when the collector gets round to whatever still refers to us."""
        for region_id in list(self._arrays):
            self._drop(region_id)

    def _drop(self, region_id: int) -> None:
        self.table.discard(region_id)
        self._arrays.pop(region_id, None)
