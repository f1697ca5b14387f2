"""`OneSided`, the class that users call. It documents the API, and leaves the work to `access`."""

from collections.abc import Iterable
from typing import Any

from hcomm._one_sided.access import Get, OneSidedState, Put, checked_notify
from hcomm._one_sided.windows import Window


class OneSided:
    """Reads and writes other ranks' arrays while their code takes no part. Get it from `Communicator.one_sided`.

    Calls block, and are thread-safe. Accesses that overlap in time and place are not ordered. Order them with notifies,
    which are numbered signals between ranks.
    """

    def __init__(self, state: OneSidedState) -> None:
        self._state = state

    def register(self, array: Any, *, read_only: bool = False) -> Window:
        """Opens an array to the ranks that are given its window.

        Ranks on this host map an array from `Communicator.empty`, and could then reach all of it for as long as it
        lives. For ranks that you do not trust so far, register an ordinary array.

        Args:
            array: A C-contiguous array.
            read_only: Whether to refuse puts.

        Returns:
            The window, to pass to `exchange`.

        Raises:
            InvalidArgumentError: The array is not contiguous, or too many are registered.
        """
        return self._state.register(array, read_only=read_only)

    def deregister(self, window: Window) -> None:
        """Refuses later accesses to an array, and waits for those under way. It is safe to repeat.

        Args:
            window: What `register` gave on this rank.

        Raises:
            InvalidArgumentError: The window is another rank's.
            CommTimeoutError: A rank on this host is stuck in the middle of an access.
        """
        self._state.deregister(window)

    def exchange(self, window: Window | None, *, timeout: float | None = None) -> list[Window | None]:
        """Gives every rank the windows of all ranks. It is a collective on the default stream.

        Args:
            window: One of this rank's windows, or None.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Returns:
            A list with each rank's window, or None where a rank passed that.

        Raises:
            InvalidArgumentError: The window is not this rank's.
        """
        return self._state.exchange(self._state.queue, window, timeout, "one_sided.exchange")

    def put(
        self, x: Any, window: Window, offset: int = 0, *, notify: int | None = None, timeout: float | None = None
    ) -> None:
        """Writes `x` into a window, and returns when it is there.

        Args:
            x: The array to write, with the window's dtype and any strides.
            window: A window from `exchange` or `register`.
            offset: The element of the window at which to start, in C order.
            notify: A notify to raise on the window's rank once the data is there.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Raises:
            InvalidArgumentError: The access is out of bounds, has another dtype, or writes a read-only window.
            NotFoundError: The window has been deregistered.
            PeerLostError: The window's rank has died or left.
            CommTimeoutError: The window's rank did not answer in time. This rank has then aborted.
        """
        self._state.batch([Put(x, window, offset, notify)], timeout=timeout)

    def get(self, out: Any, window: Window, offset: int = 0, *, timeout: float | None = None) -> Any:
        """Reads from a window into `out`.

        Args:
            out: The array to fill, with the window's dtype and any strides.
            window: A window from `exchange` or `register`.
            offset: The element of the window at which to start, in C order.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Returns:
            `out`.

        Raises:
            InvalidArgumentError: The access is out of bounds, has another dtype, or writes a read-only window.
            NotFoundError: The window has been deregistered.
            PeerLostError: The window's rank has died or left.
            CommTimeoutError: The window's rank did not answer in time. This rank has then aborted.
        """
        self._state.batch([Get(out, window, offset)], timeout=timeout)
        return out

    def batch(self, ops: Iterable[Put | Get], *, timeout: float | None = None) -> None:
        """Runs several puts and gets together, in no order. If one is refused, the rest are done before it raises.

        Args:
            ops: The `Put` and `Get` operations.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Raises:
            InvalidArgumentError: The access is out of bounds, has another dtype, or writes a read-only window.
            NotFoundError: The window has been deregistered.
            PeerLostError: The window's rank has died or left.
            CommTimeoutError: The window's rank did not answer in time. This rank has then aborted.
        """
        self._state.batch(ops, timeout=timeout)

    def notify(self, rank: int, notify: int, *, timeout: float | None = None) -> None:
        """Raises a notify on a rank, with no data. It is seen after all that this thread wrote before.

        Args:
            rank: The rank to signal.
            notify: The number that it passes to `wait`.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Raises:
            InvalidArgumentError: `rank` or `notify` is out of range.
        """
        self._state.signal(True, rank, checked_notify(notify), timeout)

    def wait(self, notify: int, src: int | None = None, *, timeout: float | None = None) -> int:
        """Waits until a notify has been raised on this rank, and takes one raising of it.

        Args:
            notify: The number to wait for.
            src: The rank that must have raised it, or None for any.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Returns:
            The rank that raised it. Whatever that rank wrote before is there.

        Raises:
            CommTimeoutError: It was not raised in time. The communicator goes on.
        """
        return self._state.signal(False, src, checked_notify(notify), timeout)


def one_sided_state(one_sided: OneSided) -> OneSidedState:
    """For the rest of the client. It is no method, so that users do not see it."""
    return one_sided._state  # noqa: SLF001
