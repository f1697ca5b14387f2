"""Windows for an operation that fuses compute and communication, a tile at a time."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hcomm._one_sided.access import Get, OneSidedState, Put, checked_notify
from hcomm._one_sided.windows import Window, window_state
from hcomm._ops.arrays import checked_dtype, checked_integer, checked_rank, checked_shape
from hcomm._streams.stream import Stream, queue_of
from hcomm._streams.work import Work
from hcomm_proto.dtypes import Array, reducible_dtype
from hcomm_proto.errors import InvalidArgumentError, NotSupportedError
from hcomm_proto.limits import NOTIFY_MAX
from hcomm_proto.ops import REDUCING_OPS, Op

WORKSPACE_BYTES = 16 << 20  # As in HCCL. Only the pages that are touched take memory.
_COLLECTIVES = (Op.ALL_REDUCE, Op.ALL_GATHER, Op.REDUCE_SCATTER, Op.ALL_TO_ALL)
_SIDES = ("in", "out")


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """A fused operation: `collective` is run on each of `tile_count` tiles. `reduction` is for those that reduce."""

    collective: str
    dtype: DTypeLike
    tile_shape: tuple[int, ...]
    tile_count: int
    reduction: str = "sum"

    def __post_init__(self) -> None:
        if self.collective not in _COLLECTIVES:
            raise NotSupportedError(f"collective={self.collective!r:.100} must be one of {', '.join(_COLLECTIVES)}")
        if checked_integer(self.tile_count, "tile_count") < 1:
            raise InvalidArgumentError(f"tile_count={self.tile_count} must be at least 1")
        if not isinstance(self.reduction, str):
            raise InvalidArgumentError(f"reduction={self.reduction!r:.100} must be text, such as 'sum'")
        dtype = checked_dtype(self.dtype)
        if self.collective in REDUCING_OPS:
            reducible_dtype(str(dtype), self.reduction)
        # Descriptions that mean the same must be equal, here and between ranks.
        plain = {"dtype": dtype, "tile_shape": checked_shape(self.tile_shape), "tile_count": int(self.tile_count)}
        for name, value in (plain | {"collective": str(self.collective)}).items():
            object.__setattr__(self, name, value)


class TilingContext:
    """From `alloc_com_resource_by_tiling`. A window's first axis counts tiles."""

    def __init__(
        self, one_sided: OneSidedState, empty: Callable[[Any, DTypeLike], Array], tiling: Tiling, stream: Stream
    ) -> None:
        self.rank, self.size, self.tiling = one_sided.place.rank, one_sided.place.size, tiling
        self._one_sided, self._stream = one_sided, stream
        description = f"{tiling.collective} {tiling.reduction} {tiling.dtype} {tiling.tile_count} x {tiling.tile_shape}"
        digest = zlib.crc32(f"{description} {stream.name}".encode())
        self._first_notify = ((digest >> 2) + 1) * (NOTIFY_MAX + 1)  # Apart from users' own, and other contexts'.
        try:
            arrays = [empty((tiling.tile_count, *shape), tiling.dtype) for shape in _tile_shapes(tiling, self.size)]
            self.workspace: Array = empty(WORKSPACE_BYTES, np.uint8)
            own = [self._one_sided.register(array) for array in arrays]
        except Exception as error:
            queue_of(stream).refuse("alloc_com_resource_by_tiling", error)
            raise
        label = f"tiling {digest:08x}: {description}"[:150]
        self._windows = [self._one_sided.exchange(queue_of(stream), window, None, label) for window in own]
        # Every rank's, as NumPy views; None for ranks whose memory cannot be mapped from here.
        self.windows_in, self.windows_out = (
            [_view(window, like) for window in windows] for windows, like in zip(self._windows, arrays, strict=True)
        )
        self.windows_in[self.rank], self.windows_out[self.rank] = self._own_in, self._own_out = arrays

    def run(self, tile: int, *, timeout: float | None = None) -> Work[Any]:
        """Queues the collective, from that tile of this rank's in window to the same of its out window."""
        index = self._checked_tile(tile)
        options = {"op": self.tiling.reduction} if self.tiling.collective in REDUCING_OPS else {}
        collective = getattr(self._stream, self.tiling.collective)
        source, target = self._own_in[index, ...], self._own_out[index, ...]
        work: Work[Any] = collective(source, out=target, timeout=timeout, label=f"tile {index}", **options)
        return work

    def put(
        self,
        x: Any,
        rank: int,
        tile: int,
        *,
        window: str = "in",
        notify: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Writes `x` from the start of a tile of any rank's window, and then raises `notify` there."""
        tag = None if notify is None else self._first_notify + checked_notify(notify)
        self._one_sided.batch([Put(x, *self._locate(rank, tile, window))], timeout=timeout)
        if tag is not None:
            self._one_sided.signal(True, rank, tag, timeout)

    def get(self, out: Any, rank: int, tile: int, *, window: str = "out", timeout: float | None = None) -> Any:
        """Fills `out` from the start of a tile of any rank's window, and gives it back."""
        self._one_sided.batch([Get(out, *self._locate(rank, tile, window))], timeout=timeout)
        return out

    def notify(self, rank: int, notify: int, *, timeout: float | None = None) -> None:
        """As `OneSided.notify`, with numbers that belong to this context. It follows writes through a view, too."""
        self._one_sided.signal(True, rank, self._first_notify + checked_notify(notify), timeout)

    def wait(self, notify: int, src: int | None = None, *, timeout: float | None = None) -> int:
        return self._one_sided.signal(False, src, self._first_notify + checked_notify(notify), timeout)

    def _checked_tile(self, tile: Any) -> int:
        if not 0 <= (index := checked_integer(tile, "tile")) < self.tiling.tile_count:
            raise InvalidArgumentError(
                f"tile={index} is out of range: tiles run from 0 to {self.tiling.tile_count - 1}"
            )
        return index

    def _locate(self, rank: int, tile: int, side: str) -> tuple[Window, int]:
        if side not in _SIDES:
            raise InvalidArgumentError(f"window={side!r:.100} must be 'in' or 'out'")
        window = self._windows[_SIDES.index(side)][checked_rank(rank, "rank", self.size)]
        assert window
        return window, self._checked_tile(tile) * math.prod(window.shape[1:])


def _tile_shapes(tiling: Tiling, size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """In, and out."""
    shape = tiling.tile_shape
    if tiling.collective in (Op.REDUCE_SCATTER, Op.ALL_TO_ALL) and (not shape or shape[0] % size):
        raise InvalidArgumentError(f"tile_shape={shape} needs a first axis that divides among {size} ranks; pad it")
    if tiling.collective == Op.REDUCE_SCATTER:
        return shape, (shape[0] // size, *shape[1:])
    return shape, (size, *shape) if tiling.collective == Op.ALL_GATHER else shape


def _view(window: Window | None, like: Array) -> Array | None:
    data = window_state(window).data if window else None
    return None if data is None else data.view(like.dtype).reshape(like.shape)
