"""What one rank knows of another's registered array."""

import json
from dataclasses import dataclass, field

from hcomm._one_sided.mapping import SharedFile, SharedPlace
from hcomm_proto.dtypes import Array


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
    shared = data = None
    if place and may_map:
        host_key, gate, memory, offset_bytes = place
        shared = SharedPlace(host_key, SharedFile(*gate), SharedFile(*memory), offset_bytes)
        data = shared.map(size_bytes, writable=not read_only)
    return Window(rank, tuple(shape), dtype, read_only, owner, key, size_bytes, shared, data)
