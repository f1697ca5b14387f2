"""torch's collectives, sends and receives, each as a job of `hcomm._ops`. `_runner` runs the jobs."""

from collections.abc import Sequence
from typing import Any

from hcomm._ops import collectives, presized
from hcomm._ops.jobs import Job
from hcomm.torch import _sparse
from hcomm.torch._operands import Operands
from hcomm.torch._reductions import SUM, Reduction, reduction_of
from hcomm.torch._runner import Runner, Tensors
from hcomm.torch._work import Work
from hcomm_proto.ops import Op


class Calls(Runner):
    """The calls of one group, with the names and arguments that torch gives a backend's."""

    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        return self.all_reduce_plainly(tensors, opts) or self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        def prepare(operands: Operands, timeout_s: float | None, tensor: Any) -> Job[Any]:
            reduction = reduction_of(opts.reduceOp, tensor.dtype)
            if tensor.is_sparse:
                return _sparse.all_reduce(self.place, tensor, reduction, timeout_s)
            x, out = operands.read(tensor, reduction), operands.write(tensor, reduction)
            return collectives.all_reduce(self.place, x, out=out, timeout=timeout_s, **_keywords(reduction))

        return self.start("all_reduce", opts, tensors, prepare, tensors)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        def prepare(operands: Operands, timeout_s: float | None, tensor: Any) -> Job[Any]:
            reduction, root = reduction_of(opts.reduceOp, tensor.dtype), opts.rootRank
            x = operands.read(tensor, reduction)
            out = operands.write(tensor, reduction) if root == self.place.rank else None
            return collectives.reduce(self.place, x, root=root, out=out, timeout=timeout_s, **_keywords(reduction))

        return self.start("reduce", opts, tensors, prepare, tensors)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        def prepare(operands: Operands, timeout_s: float | None, tensor: Any) -> Job[Any]:
            x = operands.read(tensor) if opts.rootRank == self.place.rank else operands.write(tensor)
            return collectives.broadcast(self.place, x, root=opts.rootRank, timeout=timeout_s)

        return self.start("broadcast", opts, tensors, prepare, tensors)

    def barrier(self, opts: Any) -> Work:
        def prepare(_: Operands, timeout_s: float | None, __: None) -> Job[Any]:
            return collectives.barrier(self.place, timeout=timeout_s)

        return self.start("barrier", opts, [], prepare, [None])

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the late ranks, on every rank."""
        self.barrier(opts).wait()

    def allgather(self, output_lists: Sequence[Tensors], tensors: Tensors, opts: Any) -> Work:
        def prepare(operands: Operands, timeout_s: float | None, tensor: Any, outputs: Tensors) -> Job[Any]:
            return self._of_lists(operands, Op.ALL_GATHER, [tensor], outputs, timeout_s)

        results = [each for outputs in output_lists for each in outputs]
        return self.start("all_gather", opts, results, prepare, tensors, output_lists)

    def allgather_coalesced(self, outputs_by_rank: Sequence[Tensors], tensors: Tensors, opts: Any) -> Work:
        return self.allgather(list(zip(*outputs_by_rank, strict=False)), tensors, opts)

    def all_gather_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any) -> Work:
        def prepare(operands: Operands, timeout_s: float | None, tensor: Any, output: Any) -> Job[Any]:
            x, out = operands.read(tensor), operands.write(output)
            return collectives.all_gather(self.place, x, out=out, timeout=timeout_s)

        return self.start("all_gather", opts, outputs, prepare, tensors, outputs)

    def all_gather_single(self, output: Any, tensor: Any, opts: Any) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def gather(self, output_lists: Sequence[Tensors], tensors: Tensors, opts: Any) -> Work:
        def prepare(operands: Operands, timeout_s: float | None, tensor: Any, outputs: Tensors) -> Job[Any]:
            return self._of_lists(operands, Op.GATHER, [tensor], outputs, timeout_s, root=opts.rootRank)

        return self.start("gather", opts, list(*output_lists[:1]), prepare, tensors, output_lists or [[]])

    def gather_single(self, output: Any, tensor: Any, opts: Any) -> Work:
        def prepare(operands: Operands, timeout_s: float | None, source: Any) -> Job[Any]:
            out = operands.write(output) if opts.rootRank == self.place.rank else None
            return collectives.gather(self.place, operands.read(source), root=opts.rootRank, out=out, timeout=timeout_s)

        return self.start("gather", opts, [output], prepare, [tensor])

    def scatter(self, outputs: Tensors, input_lists: Sequence[Tensors], opts: Any) -> Work:
        def prepare(operands: Operands, timeout_s: float | None, inputs: Tensors, output: Any) -> Job[Any]:
            return self._of_lists(operands, Op.SCATTER, inputs, [output], timeout_s, root=opts.rootRank)

        return self.start("scatter", opts, outputs, prepare, input_lists or [[]], outputs)

    def reduce_scatter(self, outputs: Tensors, input_lists: Sequence[Tensors], opts: Any) -> Work:
        def prepare(operands: Operands, timeout_s: float | None, inputs: Tensors, output: Any) -> Job[Any]:
            reduction = reduction_of(opts.reduceOp, output.dtype)
            return self._of_lists(operands, Op.REDUCE_SCATTER, inputs, [output], timeout_s, reduction)

        return self.start("reduce_scatter", opts, outputs, prepare, input_lists, outputs)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any) -> Work:
        def prepare(operands: Operands, timeout_s: float | None, tensor: Any, output: Any) -> Job[Any]:
            reduction = reduction_of(opts.reduceOp, tensor.dtype)
            x, out = operands.read(tensor, reduction), operands.write(output, reduction)
            return collectives.reduce_scatter(self.place, x, out=out, timeout=timeout_s, **_keywords(reduction))

        return self.start("reduce_scatter", opts, outputs, prepare, tensors, outputs)

    def reduce_scatter_single(self, output: Any, tensor: Any, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Any) -> Work:
        def prepare(operands: Operands, timeout_s: float | None, inputs: Tensors) -> Job[Any]:
            return self._of_lists(operands, Op.ALL_TO_ALL, inputs, outputs, timeout_s)

        return self.start("all_to_all", opts, outputs, prepare, [tensors])

    def all_to_all_single(
        self, output: Any, tensor: Any, output_rows: Sequence[int], input_rows: Sequence[int], opts: Any
    ) -> Work:
        def prepare(operands: Operands, timeout_s: float | None, source: Any) -> Job[Any]:
            x, out = operands.read(source), operands.write(output)
            return presized.all_to_all_rows(self.place, x, out, input_rows, output_rows, timeout_s)

        return self.start("all_to_all", opts, [output], prepare, [tensor])

    def send(self, tensors: Tensors, dst: int, tag: int) -> Work:
        return self.transfer_plainly(True, tensors, dst, tag) or self.transfer(True, tensors, dst, tag)

    def recv(self, tensors: Tensors, src: int | None, tag: int) -> Work:
        return self.transfer_plainly(False, tensors, src, tag) or self.transfer(False, tensors, src, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def _of_lists(
        self,
        operands: Operands,
        op: Op,
        inputs: Tensors,
        outputs: Tensors,
        timeout_s: float | None,
        reduction: Reduction = SUM,
        root: int = 0,
    ) -> Job[None]:
        sources = [operands.read(tensor, reduction) for tensor in inputs]
        targets = [operands.write(tensor, reduction) for tensor in outputs]
        name = reduction.name if op is Op.REDUCE_SCATTER else ""
        return presized.of_lists(self.place, op, sources, targets, timeout_s, name, root, reduction.label)


def _keywords(reduction: Reduction) -> dict[str, Any]:
    return {"op": reduction.name, "label": reduction.label}
