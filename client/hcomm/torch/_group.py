"""hcomm as a `torch.distributed.ProcessGroup`."""

import dataclasses
import datetime
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hcomm._communicator import Communicator, state_of
from hcomm._init import api, torch_store
from hcomm._ops import collectives, presized, transfers
from hcomm._ops.jobs import Job, Place
from hcomm.torch import _jobs
from hcomm.torch._tensors import plain_address, reduction, view, view_at
from hcomm.torch._work import Work
from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import HcommError, InvalidArgumentError
from hcomm_proto.ops import Op

BACKEND_NAME = "hcomm"

Tensors = Sequence[Any]


def create(options: Any, config: Any) -> "ProcessGroup":
    """Makes a process group. torch calls it on every rank, with the user's `pg_options` as `config`."""
    timeout_s, rank, size = options.timeout.total_seconds(), options.group_rank, options.group_size
    settings = Settings.resolve(config)
    settings = dataclasses.replace(
        settings, name=f"torch-{options.group_id}"[:100], connect_timeout=timeout_s, timeout=timeout_s
    ).updated(config)
    root_host = torch_store.root_host(options.store, rank, size, settings)
    comm = torch_store.join(
        options.store, "root", rank, root_host, settings, lambda root: api.join(root, rank, size, settings)
    )
    return ProcessGroup(comm)


class ProcessGroup(torch.distributed.ProcessGroup):  # type: ignore[misc]
    """Runs torch's collectives on one communicator's default stream.

    torch calls these methods by name, from Python and from C++. Each views its tensors as arrays, and has `hcomm._ops`
    make the job.
    """

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm.rank, comm.size)
        self._comm = comm
        state = state_of(comm)
        self._place, self._queue = state.place, state.queue
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return BACKEND_NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def shutdown(self) -> None:
        self._comm.destroy()

    def abort(self) -> None:
        self._comm.abort("its process group was aborted")

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        # A blocking call on one contiguous tensor is the commonest, so its job is cached.
        if opts and not opts.asyncOp and len(tensors) == 1 and (address := plain_address(tensor := tensors[0])):
            try:
                job = _all_reduce_at(
                    self._place, address, tensor.dtype, tensor.numel(), reduction(opts, tensor), opts.timeout
                )
            except HcommError:
                pass  # The general path below raises it again, and also uses up the call's sequence number.
            else:
                self._queue.run(job)
                return Work(None, tensors)
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        def prepare(timeout_s: float | None, tensor: Any) -> Job[Any]:
            if tensor.is_sparse:
                return _jobs.sparse_all_reduce(self._place, tensor, reduction(opts, tensor), timeout_s)
            return collectives.all_reduce(self._place, view(tensor), op=reduction(opts, tensor), timeout=timeout_s)

        return self._start(opts, tensors, prepare, tensors)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        def prepare(timeout_s: float | None, tensor: Any) -> Job[Any]:
            op = reduction(opts, tensor)
            return collectives.reduce(self._place, view(tensor), root=opts.rootRank, op=op, timeout=timeout_s)

        return self._start(opts, tensors, prepare, tensors)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        def prepare(timeout_s: float | None, tensor: Any) -> Job[Any]:
            return collectives.broadcast(
                self._place, view(tensor), root=opts.rootRank if opts else 0, timeout=timeout_s
            )

        return self._start(opts, tensors, prepare, tensors)

    def barrier(self, opts: Any = None) -> Work:
        return self._start(opts, [], lambda timeout_s, _: collectives.barrier(self._place, timeout=timeout_s), [None])

    def allgather(self, output_lists: Sequence[Tensors], tensors: Tensors, opts: Any = None) -> Work:
        def prepare(timeout_s: float | None, outputs: Tensors, tensor: Any) -> Job[Any]:
            return self._of_lists(Op.ALL_GATHER, [tensor], outputs, timeout_s)

        return self._start(opts, [each for outputs in output_lists for each in outputs], prepare, output_lists, tensors)

    def allgather_coalesced(self, outputs_by_rank: Sequence[Tensors], tensors: Tensors, opts: Any = None) -> Work:
        return self.allgather(list(zip(*outputs_by_rank, strict=False)), tensors, opts)

    def all_gather_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Work:
        def prepare(timeout_s: float | None, output: Any, tensor: Any) -> Job[Any]:
            return collectives.all_gather(self._place, view(tensor), out=view(output), timeout=timeout_s)

        return self._start(opts, outputs, prepare, outputs, tensors)

    def all_gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def gather(self, output_lists: Sequence[Tensors], tensors: Tensors, opts: Any) -> Work:
        def prepare(timeout_s: float | None, outputs: Tensors, tensor: Any) -> Job[Any]:
            return self._of_lists(Op.GATHER, [tensor], outputs, timeout_s, root=opts.rootRank)

        return self._start(opts, list(*output_lists[:1]), prepare, output_lists or [[]], tensors)

    def scatter(self, outputs: Tensors, input_lists: Sequence[Tensors], opts: Any) -> Work:
        def prepare(timeout_s: float | None, output: Any, inputs: Tensors) -> Job[Any]:
            return self._of_lists(Op.SCATTER, inputs, [output], timeout_s, root=opts.rootRank)

        return self._start(opts, outputs, prepare, outputs, input_lists or [[]])

    def reduce_scatter(self, outputs: Tensors, input_lists: Sequence[Tensors], opts: Any = None) -> Work:
        def prepare(timeout_s: float | None, output: Any, inputs: Tensors) -> Job[Any]:
            return self._of_lists(Op.REDUCE_SCATTER, inputs, [output], timeout_s, reduction(opts, output))

        return self._start(opts, outputs, prepare, outputs, input_lists)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Work:
        def prepare(timeout_s: float | None, output: Any, tensor: Any) -> Job[Any]:
            op = reduction(opts, tensor)
            return collectives.reduce_scatter(self._place, view(tensor), op=op, out=view(output), timeout=timeout_s)

        return self._start(opts, outputs, prepare, outputs, tensors)

    def reduce_scatter_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Work:
        def prepare(timeout_s: float | None, inputs: Tensors) -> Job[Any]:
            return self._of_lists(Op.ALL_TO_ALL, inputs, outputs, timeout_s)

        return self._start(opts, outputs, prepare, [tensors])

    def all_to_all_single(
        self, output: Any, tensor: Any, output_rows: Sequence[int], input_rows: Sequence[int], opts: Any = None
    ) -> Work:
        def prepare(timeout_s: float | None, source: Any) -> Job[Any]:
            return presized.all_to_all_rows(self._place, view(source), view(output), input_rows, output_rows, timeout_s)

        return self._start(opts, [output], prepare, [tensor])

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> Work:
        return Work(self._queue.post(transfers.send(self._place, view(_only(tensors)), dst, tag=tag)), tensors)

    def recv(self, tensors: Tensors, src: int | None, tag: int = 0) -> Work:
        return Work(self._queue.post(transfers.recv(self._place, view(_only(tensors)), src, tag=tag)), tensors)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    def _of_lists(
        self, op: Op, inputs: Tensors, outputs: Tensors, timeout_s: float | None, reduction: str = "", root: int = 0
    ) -> Job[None]:
        sources, targets = [view(tensor) for tensor in inputs], [view(tensor) for tensor in outputs]
        return presized.of_lists(self._place, op, sources, targets, timeout_s, reduction, root)

    def _start(self, opts: Any, results: Tensors, prepare: Callable[..., Job[Any]], *columns: Sequence[Any]) -> Work:
        """Runs a collective, or queues it if `opts` asks for an asynchronous call. Its `Work` gives `results`.

        torch can put several calls into one, by passing lists of equal length. Those lists are `columns`, and
        `prepare(timeout_s, *row)` makes the job for each row of them.
        """
        try:
            timeout_s = _seconds(opts.timeout) if opts else None
            if not columns[0] or any(len(column) != len(columns[0]) for column in columns):
                raise InvalidArgumentError(
                    f"the lists of tensors have lengths {list(map(len, columns))}; give as many of each"
                )
            job = _jobs.in_turn([prepare(timeout_s, *row) for row in zip(*columns, strict=True)])
        except Exception as error:
            self._queue.refuse("a torch collective", error)
            raise
        if getattr(opts, "asyncOp", True):
            return Work(self._queue.submit(_jobs.unless_resized(job, [results, columns])), results)
        self._queue.run(job)
        return Work(None, results)


@functools.lru_cache(maxsize=256)
def _all_reduce_at(
    place: Place, address: int, dtype: Any, count: int, op: str, timeout: datetime.timedelta
) -> Job[Any]:
    """A cached job. Programs reduce the same tensors again and again, and making a small job costs more than running
    it.
    """
    return collectives.all_reduce(place, view_at(address, dtype, count), op=op, timeout=_seconds(timeout))


def _seconds(timeout: datetime.timedelta) -> float | None:
    """A call's timeout, or None for the group's own, which torch writes as a negative time."""
    return max(timeout.total_seconds(), 0) or None


def _only(tensors: Tensors) -> Any:
    if len(tensors) != 1:
        raise InvalidArgumentError(f"a send or receive takes one tensor, not {len(tensors)}")
    return tensors[0]
