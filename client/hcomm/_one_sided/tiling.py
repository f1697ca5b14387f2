"""Windows for an operation that fuses compute and communication, a tile at a time."""

import math
import zlib
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from hcomm._one_sided.access import Get, OneSidedState, Put, checked_notify
from hcomm._one_sided.service import OneSided, one_sided_state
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
    """Describes an operation that computes one tile while it communicates another.

    Pass it to `alloc_com_resource_by_tiling`. A field that is not valid raises `InvalidArgumentError` or
    `NotSupportedError`.

    Attributes:
        collective: What to run on each tile: "all_reduce", "all_gather", "reduce_scatter" or "all_to_all".
        dtype: The type of the elements.
        tile_shape: The shape of one input tile.
        tile_count: The number of tiles.
        reduction: The reduction, for the collectives that have one.
    """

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


class _Owner(Protocol):
    """What a context needs from its communicator. Both `Communicator` and its state have it."""

    @property
    def one_sided(self) -> OneSided | OneSidedState: ...

    def empty(self, shape: Any, dtype: DTypeLike, /) -> Array: ...


class TilingContext:
    """The memory for a `Tiling`. Get one from `alloc_com_resource_by_tiling`.

    Each rank has an in window and an out window, whose first axis counts tiles. They last as long as the communicator.

    Attributes:
        rank: This rank.
        size: The number of ranks.
        tiling: The description that it was made from.
        windows_in: Each rank's in window as a NumPy view, or None where it cannot be mapped from here.
        windows_out: The same for the out windows.
        workspace: 16 MiB for this rank's own use, as bytes.
    """

    def __init__(self, comm: _Owner, tiling: Tiling, stream: Stream) -> None:
        one_sided = one_sided_state(comm.one_sided) if isinstance(comm.one_sided, OneSided) else comm.one_sided
        self.rank, self.size, self.tiling = one_sided.place.rank, one_sided.place.size, tiling
        self._one_sided, self._stream = one_sided, stream
        description = f"{tiling.collective} {tiling.reduction} {tiling.dtype} {tiling.tile_count} x {tiling.tile_shape}"
        digest = zlib.crc32(f"{description} {stream.name}".encode())
        self._first_notify = ((digest >> 2) + 1) * (NOTIFY_MAX + 1)  # Apart from users' own, and other contexts'.
        try:
            arrays = [comm.empty((tiling.tile_count, *each), tiling.dtype) for each in _tile_shapes(tiling, self.size)]
            self.workspace: Array = comm.empty(WORKSPACE_BYTES, np.uint8)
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
        """Queues the collective on one tile, from this rank's in window to its out window.

        Args:
            tile: The tile's index.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Returns:
            A `Work`, whose result is that tile of the out window.

        Raises:
            InvalidArgumentError: `tile` is out of range.
        """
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
        """Writes `x` at the start of a tile of any rank's window, and returns when it is there.

        Args:
            x: The array to write, with the window's dtype and any strides.
            rank: The rank to write to.
            tile: The tile's index.
            window: Which window: "in" or "out".
            notify: A notify to raise on the window's rank once the data is there.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Raises:
            InvalidArgumentError: `rank`, `tile` or `window` is not valid.
            HcommError: The access failed, as in `OneSided`.
        """
        tag = None if notify is None else self._first_notify + checked_notify(notify)
        self._one_sided.batch([Put(x, *self._locate(rank, tile, window))], timeout=timeout)
        if tag is not None:
            self._one_sided.signal(True, rank, tag, timeout)

    def get(self, out: Any, rank: int, tile: int, *, window: str = "out", timeout: float | None = None) -> Any:
        """Reads from the start of a tile of any rank's window into `out`.

        Args:
            out: The array to fill, with the window's dtype and any strides.
            rank: The rank to read from.
            tile: The tile's index.
            window: Which window: "in" or "out".
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Returns:
            `out`.

        Raises:
            InvalidArgumentError: `rank`, `tile` or `window` is not valid.
            HcommError: The access failed, as in `OneSided`.
        """
        self._one_sided.batch([Get(out, *self._locate(rank, tile, window))], timeout=timeout)
        return out

    def notify(self, rank: int, notify: int, *, timeout: float | None = None) -> None:
        """Raises one of this context's own notifies on a rank. It is seen after earlier writes, through views too.

        Args:
            rank: The rank to signal.
            notify: The number that it passes to `wait`.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
        """
        self._one_sided.signal(True, rank, self._first_notify + checked_notify(notify), timeout)

    def wait(self, notify: int, src: int | None = None, *, timeout: float | None = None) -> int:
        """Waits until one of this context's own notifies has been raised here, and takes one raising of it.

        Args:
            notify: The number to wait for.
            src: The rank that must have raised it, or None for any.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Returns:
            The rank that raised it. Whatever that rank wrote before is there.

        Raises:
            CommTimeoutError: It was not raised in time. The communicator goes on.
        """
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
    """The shapes of a tile of the in window, and of the out window."""
    shape = tiling.tile_shape
    if tiling.collective in (Op.REDUCE_SCATTER, Op.ALL_TO_ALL) and (not shape or shape[0] % size):
        raise InvalidArgumentError(f"tile_shape={shape} needs a first axis that divides among {size} ranks; pad it")
    if tiling.collective == Op.REDUCE_SCATTER:
        return shape, (shape[0] // size, *shape[1:])
    return shape, (size, *shape) if tiling.collective == Op.ALL_GATHER else shape


def _view(window: Window | None, like: Array) -> Array | None:
    data = window_state(window).data if window else None
    return None if data is None else data.view(like.dtype).reshape(like.shape)
