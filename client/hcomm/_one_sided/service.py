"""`OneSided`, the class that users call. It documents the API, and leaves the work to `access`."""

from collections.abc import Iterable
from typing import Any

from hcomm._one_sided.access import Get, OneSidedState, Put, checked_notify
from hcomm._one_sided.windows import Window


class OneSided:
    def __init__(self, state: OneSidedState) -> None:
        self._state = state

    def register(self, array: Any, *, read_only: bool = False) -> Window:
        return self._state.register(array, read_only=read_only)

    def deregister(self, window: Window) -> None:
        self._state.deregister(window)

    def exchange(self, window: Window | None, *, timeout: float | None = None) -> list[Window | None]:
        return self._state.exchange(self._state.queue, window, timeout, "one_sided.exchange")

    def put(
        self, x: Any, window: Window, offset: int = 0, *, notify: int | None = None, timeout: float | None = None
    ) -> None:
        self._state.batch([Put(x, window, offset, notify)], timeout=timeout)

    def get(self, out: Any, window: Window, offset: int = 0, *, timeout: float | None = None) -> Any:
        self._state.batch([Get(out, window, offset)], timeout=timeout)
        return out

    def batch(self, ops: Iterable[Put | Get], *, timeout: float | None = None) -> None:
        self._state.batch(ops, timeout=timeout)

    def notify(self, rank: int, notify: int, *, timeout: float | None = None) -> None:
        self._state.signal(True, rank, checked_notify(notify), timeout)

    def wait(self, notify: int, src: int | None = None, *, timeout: float | None = None) -> int:
        return self._state.signal(False, src, checked_notify(notify), timeout)
