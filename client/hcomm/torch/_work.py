"""The handle that torch's calls return, to wait for them with."""

import concurrent.futures
import datetime
import threading
from typing import Any

import torch

import hcomm


def _run_callbacks(ended: Any) -> None:
    """Completes the torch future `ended` on a new thread, which then runs its callbacks.

    A callback may wait for another collective, so it must not block the stream's thread, or one of a limited pool.
    """
    # Once exit has no thread left to wait for, a new one would be killed inside torch, which aborts the process.
    if any(thread.is_alive() and not thread.daemon for thread in threading.enumerate()):
        threading.Thread(target=ended.set_result, args=(None,), name="hcomm-torch-callback", daemon=False).start()


class Work(torch.distributed.Work):  # type: ignore[misc]
    """torch's `Work`, over the future of a queued hcomm call."""

    def __init__(self, future: concurrent.futures.Future[Any] | None, tensors: Any) -> None:
        """`future` is None for a call that has already succeeded. `tensors` are the call's result."""
        super().__init__()
        self._future = future
        self._tensors = tensors

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if self._future:
            hcomm.Work(self._future).wait(timeout.total_seconds() if timeout else None)
        return True

    def is_completed(self) -> bool:
        return not self._future or self._future.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return hcomm.Work(self._future).exception() if self._future else None

    def result(self) -> Any:
        self.wait()
        return self._tensors

    def get_future(self) -> Any:
        # Only an exception from a callback marks a future as failed where C++, and so DDP, can see it.
        ended = torch.futures.Future()
        outcome = ended.then(lambda _: self.result())
        if self._future and not self._future.done():
            self._future.add_done_callback(lambda _: _run_callbacks(ended))
        else:
            ended.set_result(None)
        return outcome

    def _source_rank(self) -> int:
        assert self._future
        return int(self._future.result())

    source_rank = _source_rank
