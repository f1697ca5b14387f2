"""Access by a rank on the same host, straight through shared memory, with no message to the target."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from typing import NamedTuple, Self

from hcomm_proto.config import routes
from hcomm_proto.dtypes import Array
from hcomm_proto.ipc.regions import Region, locate

_POLL_S = 0.001


class SharedFile(NamedTuple):
    """A descriptor that another process of the same user can open again, and how to know it for the right one."""

    path: str
    device: int
    inode: int

    @classmethod
    def of(cls, region: Region) -> Self:
        file = os.fstat(region.descriptor)
        return cls(f"/proc/{os.getpid()}/fd/{region.descriptor}", file.st_dev, file.st_ino)

    def open(self, flags: int) -> int:
        """Raises OSError once its owner has closed it or died; and from another container, or as another user."""
        handle = os.open(
            self.path, os.O_PATH
        )  # This opens nothing, in case the number has come to mean something else.
        try:
            if ((file := os.fstat(handle)).st_dev, file.st_ino) != (self.device, self.inode):
                raise FileNotFoundError(self.path)
            return os.open(f"/proc/self/fd/{handle}", flags)
        finally:
            os.close(handle)


class Gate:
    """The target's say over mapped access: a byte that is 1 while it is allowed, in a file that origins lock."""

    def __init__(self) -> None:
        self._region = Region.create(1)
        self.file = SharedFile.of(self._region)
        self.open()

    def open(self) -> None:
        self._region.as_array()[0] = 1

    def shut(self) -> None:
        self._region.as_array()[0] = 0

    def wait_until_empty(self, timeout_s: float) -> bool:
        deadline_s = time.monotonic() + timeout_s
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._region.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            if time.monotonic() > deadline_s:
                return False
            time.sleep(_POLL_S)


@contextlib.contextmanager
def entering(gate: SharedFile) -> Iterator[bool]:
    """False if the gate is shut or its owner is gone. The kernel takes a dead origin's lock away."""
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
        with contextlib.suppress(OSError):
            if self.host_key == routes.host_keys(None)[0]:
                descriptor = self.memory.open(os.O_RDWR if writable else os.O_RDONLY)
                whole = Region(descriptor, writable=writable, lendable=False).as_array()
                return whole[self.offset_bytes : self.offset_bytes + size_bytes]
        return None
