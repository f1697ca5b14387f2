"""Access by a rank on the same host, straight through shared memory, with no message to the target."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from typing import NamedTuple, Self

from hcomm_proto import clock
from hcomm_proto.config import routes
from hcomm_proto.dtypes import Array
from hcomm_proto.ipc.regions import Region, locate

_POLL_S = 0.001


class SharedFile(NamedTuple):
    """A descriptor that another process of the same user can open, with the device and inode to verify it by."""

    path: str
    device: int
    inode: int

    @classmethod
    def of(cls, region: Region) -> Self:
        file = os.fstat(region.descriptor)
        return cls(f"/proc/{os.getpid()}/fd/{region.descriptor}", file.st_dev, file.st_ino)

    def open(self, flags: int) -> int:
        """Raises OSError once its owner has closed it or died; and from another container, or as another user."""
        # O_PATH has no effect on the file, in case the descriptor's number now belongs to another.
        handle = os.open(self.path, os.O_PATH)
        try:
            if ((file := os.fstat(handle)).st_dev, file.st_ino) != (self.device, self.inode):
                raise FileNotFoundError(self.path)
            return os.open(f"/proc/self/fd/{handle}", flags)
        finally:
            os.close(handle)


class Gate:
    """Lets the target stop mapped access to an array, and wait for the accesses under way.

    It is a file of one byte, which is 1 while access is allowed. An origin holds a shared lock on it while it copies.
    """

    def __init__(self) -> None:
        self._region = Region.create(1)
        self.file = SharedFile.of(self._region)
        self.open()

    def open(self) -> None:
        self._region.as_array()[0] = 1

    def shut(self) -> None:
        self._region.as_array()[0] = 0

    def wait_until_empty(self, timeout_s: float) -> bool:
        """Waits until no origin holds the lock. False if the time runs out."""
        deadline_s = clock.running_s() + timeout_s
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._region.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            if clock.running_s() > deadline_s:
                return False
            time.sleep(_POLL_S)


@contextlib.contextmanager
def entering(gate: SharedFile) -> Iterator[bool]:
    """Holds the gate's lock, and yields whether access is allowed. The kernel frees the lock of an origin that dies."""
    with contextlib.ExitStack() as held:
        try:
            held.callback(os.close, descriptor := gate.open(os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A child forked meanwhile would keep the lock.
            is_open = os.pread(descriptor, 1, 0) == b"\x01"
        except OSError:
            is_open = False
        yield is_open


class SharedPlace(NamedTuple):
    """Where a registered array lies in shared memory."""

    host_key: str
    gate: SharedFile
    memory: SharedFile
    offset_bytes: int

    @classmethod
    def of(cls, data: Array, gate: Gate) -> Self:
        found = locate(data)
        assert found
        return cls(routes.host_keys(None)[0], gate.file, SharedFile.of(found[0]), found[1])

    def map(self, size_bytes: int, *, writable: bool) -> Array | None:
        """The array's bytes, or None if this process cannot map them."""
        with contextlib.suppress(OSError):
            if self.host_key == routes.host_keys(None)[0]:
                descriptor = self.memory.open(os.O_RDWR if writable else os.O_RDONLY)
                whole = Region(descriptor, writable=writable, lendable=False).as_array()
                return whole[self.offset_bytes : self.offset_bytes + size_bytes]
        return None
