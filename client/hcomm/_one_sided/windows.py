"""What one rank knows of another's registered array."""

import json
from dataclasses import dataclass, field

from hcomm._one_sided.mapping import SharedFile, SharedPlace
from hcomm_proto.dtypes import Array


@dataclass(frozen=True, eq=False, slots=True)
class WindowState:
    """What hcomm needs to reach the array behind a window."""

    # The `OneSidedState` that made the window, so that another communicator's can be refused.
    owner: object
    # Names the registration in requests to the target.
    key: int
    size_bytes: int
    # Where the array lies, if it is in shared memory.
    place: SharedPlace | None
    # The array's bytes, if this process can reach them.
    data: Array | None


@dataclass(frozen=True, eq=False)
class Window:
    """An array that a rank has opened to one-sided access. Get one from `OneSided.register` or `OneSided.exchange`.

    Attributes:
        rank: The rank that holds the array.
        shape: The array's shape.
        dtype: The NumPy name of its dtype.
        read_only: Whether puts are refused.
    """

    rank: int
    shape: tuple[int, ...]
    dtype: str
    read_only: bool
    _state: WindowState = field(repr=False)


def window_state(window: Window) -> WindowState:
    """The state behind a window, for the rest of hcomm."""
    return window._state  # noqa: SLF001


def encode(window: Window) -> bytes:
    """Describes one of this rank's windows to the other ranks."""
    state = window_state(window)
    return json.dumps([window.shape, window.dtype, window.read_only, state.key, state.size_bytes, state.place]).encode()


def decode(encoded: bytes, rank: int, owner: object, *, may_map: bool) -> Window:
    """The window that `rank` described. Its array is mapped into this process if that is allowed and possible."""
    shape, dtype, read_only, key, size_bytes, place = json.loads(encoded)
    shared = data = None
    if place and may_map:
        host_key, gate, memory, offset_bytes = place
        shared = SharedPlace(host_key, SharedFile(*gate), SharedFile(*memory), offset_bytes)
        data = shared.map(size_bytes, writable=not read_only)
    return Window(rank, tuple(shape), dtype, read_only, WindowState(owner, key, size_bytes, shared, data))
