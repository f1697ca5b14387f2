"""What one rank knows of another's registered array, and how a rank on the same host maps it."""

import contextlib
import json
import os
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from hcomm_proto import routes
from hcomm_proto.dtypes import Array
from hcomm_proto.regions import Region, locate


class SharedPlace(NamedTuple):
    """A descriptor that another process of the same user can open again, and how to know it for the right one."""

    host_key: str
    path: str
    device: int
    inode: int
    offset_bytes: int

    @classmethod
    def of(cls, data: Array) -> Self | None:
        if not data.size or not (found := locate(data)):
            return None
        region, offset_bytes = found
        file = os.fstat(region.descriptor)
        path = f"/proc/{os.getpid()}/fd/{region.descriptor}"
        return cls(routes.host_keys(None)[0], path, file.st_dev, file.st_ino, offset_bytes)

    def map(self, size_bytes: int, *, writable: bool) -> Array | None:
        """None from another host or container, or as another user."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            if self.host_key == routes.host_keys(None)[0]:
                # O_PATH opens nothing, in case the number is some other process's here.
                held.callback(os.close, handle := os.open(self.path, os.O_PATH))
                if ((file := os.fstat(handle)).st_dev, file.st_ino) == (self.device, self.inode):
                    descriptor = os.open(f"/proc/self/fd/{handle}", os.O_RDWR if writable else os.O_RDONLY)
                    whole = Region(descriptor, writable=writable, lendable=False).as_array()
                    return whole[self.offset_bytes : self.offset_bytes + size_bytes]
        return None


@dataclass(frozen=True, eq=False)
class Window:
    """A registered array of rank `rank`. `dtype` is its NumPy name."""

    rank: int
    shape: tuple[int, ...]
    dtype: str
    read_only: bool
    _owner: object = field(repr=False)
    _key: int = field(repr=False)
    _size_bytes: int = field(repr=False)
    _place: SharedPlace | None = field(repr=False)
    # Its bytes, where this process can reach them.
    _data: Array | None = field(repr=False)


def encode(window: Window) -> bytes:
    return json.dumps(
        [window.shape, window.dtype, window.read_only, window._key, window._size_bytes, window._place]
    ).encode()


def decode(encoded: bytes, rank: int, owner: object, *, may_map: bool) -> Window:
    shape, dtype, read_only, key, size_bytes, place = json.loads(encoded)
    data = SharedPlace(*place).map(size_bytes, writable=not read_only) if place and may_map else None
    return Window(rank, tuple(shape), dtype, read_only, owner, key, size_bytes, None, data)
