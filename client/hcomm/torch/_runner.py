"""Runs the jobs of torch's calls on a communicator's default stream, and makes their `Work`."""

import datetime
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from hcomm._communicator import Communicator, state_of
from hcomm._ops import transfers
from hcomm._ops.jobs import Job
from hcomm._ops.outputs import run_all
from hcomm._streams import transfer_shortcuts
from hcomm._streams.events import event_after
from hcomm.torch._errors import for_torch, raising_for_torch
from hcomm.torch._operands import Operands
from hcomm.torch._pins import pin, unpin, unpin_all
from hcomm.torch._profiling import is_profiling, profiled
from hcomm.torch._reductions import reduction_of
from hcomm.torch._tensors import plain_view
from hcomm.torch._work import QueuedWork, TransferWork, Work
from hcomm_proto.config.settings import checked_timeout
from hcomm_proto.errors import HcommError, InvalidArgumentError

Tensors = Sequence[Any]

_UNSET = torch.distributed.AllreduceOptions().timeout


class Runner:
    """What one group's calls share.

    Attributes:
        comm: The group's communicator.
        timeout_s: What `set_timeout` has put in place of the communicator's own timeout.
        store: The store that recovery made for the group, if any. torch does not keep it alive.
    """

    def __init__(self, comm: Communicator) -> None:
        state = state_of(comm)
        self.comm, self.place, self._queue = comm, state.place, state.queue
        self.timeout_s: float | None = None
        self.store: Any = None
        # The name of each reduction that has needed no arithmetic of ours, by the op's number and the dtype.
        self._plain_reductions: dict[tuple[int, Any], str] = {}
        if sys.version_info[:2] == (3, 12):  # It starts no thread in an exit handler, so they must all be there.
            self._queue.submit(lambda _: None)
            state.session.mailbox()

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        with raising_for_torch():
            self.timeout_s = checked_timeout(timeout.total_seconds())

    def shutdown(self) -> None:
        self.comm.destroy()

    def abort(self) -> None:
        self.comm.abort("its process group was aborted")

    def start(self, name: str, opts: Any, results: Tensors, prepare: Callable[..., Job[Any]], *columns: Any) -> Work:
        """Runs a collective, or queues it if `opts` asks for an asynchronous call. Its `Work` gives `results`.

        torch can put several calls into one, by passing lists of equal length. Those lists are `columns`, inputs
        first, and `prepare(operands, timeout_s, *row)` makes the job for each row of them.
        """

        def start_jobs(operands: Operands) -> Work:
            try:
                if not columns[0] or any(len(column) != len(columns[0]) for column in columns):
                    lengths = list(map(len, columns))
                    raise InvalidArgumentError(f"the lists of tensors have lengths {lengths}; give as many of each")
                timeout_s, rows = self._timeout_of(opts), zip(*columns, strict=True)
                jobs = [operands.completed(prepare(operands, timeout_s, *row)) for row in rows]
            except Exception as error:
                self._queue.refuse(name, error)
                raise
            if not opts.asyncOp:
                run_all(partial(self._queue.run, job) for job in jobs)
                return Work(results)
            futures: list[Any] = []
            try:
                futures.extend(map(self._queue.submit, jobs))
            finally:  # If one could not be queued, the earlier ones still use their tensors.
                ended = futures[0] if len(futures) == 1 else event_after(futures, None)
                work = QueuedWork(results, ended, operands.take_storages())
            return work

        return self._with_operands(name, start_jobs)

    def transfer(self, is_send: bool, tensors: Tensors, peer: Any, tag: int) -> Work:
        def post(operands: Operands) -> Work:
            if len(tensors) != 1:
                raise InvalidArgumentError(f"a send or receive takes one tensor, not {len(tensors)}")
            prepare: Callable[..., transfers.Batch[Any]] = transfers.send if is_send else transfers.recv
            array = operands.read(tensors[0]) if is_send else operands.write(tensors[0])
            batch = operands.completed_batch(prepare(self.place, array, peer, tag=tag, timeout=self.timeout_s))
            return QueuedWork(tensors, self._queue.post(batch), operands.take_storages())

        return self._with_operands("send" if is_send else "recv", post)

    # These two take the commonest calls straight to compiled code. They give None for a call that is not plain.

    def all_reduce_plainly(self, tensors: Tensors, opts: Any) -> Work | None:
        if opts.asyncOp or len(tensors) != 1 or (array := plain_view(tensor := tensors[0])) is None or is_profiling():
            return None
        key = hash(opts.reduceOp), tensor.dtype  # The hash is the op's number, and the quickest way to it.
        if not (name := self._plain_reductions.get(key)):
            self._learn_reduction(key, opts.reduceOp)
            return None
        storage = pin(tensor.untyped_storage())
        try:
            self.comm.all_reduce(array, op=name, timeout=self._timeout_of(opts))
        except HcommError as error:
            raise for_torch(error) from None
        finally:
            unpin(storage)
        return Work(tensors)

    def transfer_plainly(self, is_send: bool, tensors: Tensors, peer: int | None, tag: int) -> Work | None:
        if len(tensors) != 1 or (array := plain_view(tensors[0])) is None or is_profiling():
            return None
        storages = [pin(tensors[0].untyped_storage())]
        if not (started := transfer_shortcuts.start(self._queue, is_send, array, peer, tag, self.timeout_s)):
            unpin_all(storages)
            return None
        return TransferWork(tensors, started, storages)

    def _learn_reduction(self, key: tuple[int, Any], op: Any) -> None:
        try:
            reduction = reduction_of(op, key[1])
        except HcommError:
            return  # The general way raises it again, and also uses up the call's place in the order.
        if reduction.factor is None and not reduction.divides:
            self._plain_reductions[key] = reduction.name

    def _timeout_of(self, opts: Any) -> float | None:
        timeout = opts.timeout
        return self.timeout_s if timeout == _UNSET else max(timeout.total_seconds(), 0) or self.timeout_s

    def _with_operands(self, name: str, start: Callable[[Operands], Work]) -> Work:
        """Calls `start`, and unpins what it has not handed to its `Work`."""
        operands = Operands(self.place.size)
        try:
            with profiled(name):
                return start(operands)
        except HcommError as error:
            raise for_torch(error) from error.__cause__
        finally:
            unpin_all(operands.take_storages())
