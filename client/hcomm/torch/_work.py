"""The handles that torch's calls return, to wait for them with."""

import concurrent.futures
import datetime
import sys
import threading
from typing import Any

import torch

import hcomm
from hcomm._state import process
from hcomm._streams.transfer_shortcuts import StartedTransfer
from hcomm.torch import _ddp
from hcomm.torch._errors import for_torch, raising_for_torch
from hcomm.torch._pins import unpin_all
from hcomm.torch._profiling import profiled
from hcomm_proto.errors import HcommError

_CALLBACK_THREAD = "hcomm-torch-callback"
_init_work = torch.distributed.Work.__init__


class Work(torch.distributed.Work):  # type: ignore[misc]
    """torch's `Work`. This class is that of a call that has already succeeded, and `tensors` are its result."""

    def __init__(self, tensors: Any) -> None:
        _init_work(self)
        self._tensors = tensors

    def future(self) -> concurrent.futures.Future[Any] | None:
        """hcomm's future of the call, unless it had succeeded when the `Work` was made."""
        return None

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        if (future := self.future()) and not future.done():
            return False
        self._unpin()
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return for_torch(hcomm.Work(future).exception()) if (future := self.future()) else None

    def result(self) -> Any:
        self.wait()
        return self._tensors

    def get_future(self) -> Any:
        # Only an exception from a callback marks a future as failed where C++, and so DDP, can see it.
        ended = torch.futures.Future()
        outcome = ended.then(lambda _: self.result())
        if (future := self.future()) and not future.done():
            future.add_done_callback(lambda _: _run_callbacks(ended))
        else:
            ended.set_result(None)
        # torch turns the error of a future into plain text. DDP waits for its futures as the backward pass ends.
        # Waiting there first lets `backward` raise the error itself, with its `ranks`.
        if _ddp.is_reducing(sys._getframe().f_back):  # noqa: SLF001
            torch.autograd.Variable._execution_engine.queue_callback(self.wait)  # noqa: SLF001
        return outcome

    def _unpin(self) -> None:
        pass


class QueuedWork(Work):
    """A call that runs in the background. `storages` stay pinned until it has ended."""

    def __init__(self, tensors: Any, future: concurrent.futures.Future[Any], storages: list[Any]) -> None:
        super().__init__(tensors)
        self._future, self._storages = future, storages
        future.add_done_callback(lambda _: unpin_all(storages))

    def future(self) -> concurrent.futures.Future[Any]:
        return self._future

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        try:
            with profiled("wait"), raising_for_torch():
                hcomm.Work(self.future()).wait(timeout.total_seconds() if timeout else None)
        finally:
            self.is_completed()  # A future wakes its waiters before it runs its callbacks, so this unpins too.
        return True

    def source_rank(self) -> int:
        self.wait()
        return int(self.future().result())

    def _source_rank(self) -> int:
        return self.source_rank()

    def _unpin(self) -> None:
        unpin_all(self._storages)


class TransferWork(QueuedWork):
    """A send or receive that has no future until it needs one. `dist.send` and `dist.recv` never do."""

    def __init__(self, tensors: Any, started: StartedTransfer, storages: list[Any]) -> None:
        _init_work(self)
        self._tensors, self._started, self._storages = tensors, started, storages

    def future(self) -> concurrent.futures.Future[Any]:
        return self._started.future()

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if timeout:
            self._unpin_when_ended()
            return super().wait(timeout)
        try:
            self._started.result()
        except HcommError as error:
            raise for_torch(error) from None
        finally:
            if self._started.done():
                unpin_all(self._storages)
        return True

    def __del__(self) -> None:
        if self._storages:
            self._unpin_when_ended()

    def _unpin_when_ended(self) -> None:
        storages = self._storages
        self.future().add_done_callback(lambda _: unpin_all(storages))


def _run_callbacks(ended: Any) -> None:
    """Completes the torch future `ended` on a new thread, which then runs its callbacks.

    A callback may wait for another collective, so it must not block the stream's thread, or one of a limited pool.
    """
    try:
        threading.Thread(target=ended.set_result, args=(None,), name=_CALLBACK_THREAD, daemon=False).start()
    except RuntimeError:  # The process is out of threads, or is Python 3.12 at its exit.
        ended.set_result(None)


def _join_callback_threads() -> None:
    """Python does not wait for threads that start during its exit, and killing one inside torch aborts the process."""
    for thread in threading.enumerate():
        if thread.name == _CALLBACK_THREAD and thread.is_alive():
            thread.join()


process.after_leaving.append(_join_callback_threads)
