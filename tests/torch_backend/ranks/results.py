"""Checks that every call gives what Gloo gives, or what NCCL would where Gloo refuses it."""

import datetime
import itertools

import torch
import torch.distributed as dist
from comparing import GLOO, HCOMM, RANK, SIZE, compare, data, each_rank, raises, same, total
from torch.distributed import ReduceOp

import hcomm

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)


def reductions():
    arithmetic, bitwise = (
        (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX),
        (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR),
    )
    pairs = [
        *itertools.product(FLOATS + INTEGERS, arithmetic),
        *itertools.product(INTEGERS, bitwise),
        (torch.complex64, ReduceOp.SUM),
    ]
    for dtype, op in pairs:
        compare(dist.all_reduce, lambda dtype=dtype: [data(7, 5, dtype=dtype)], op=op)
        compare(dist.reduce, lambda dtype=dtype: [data(7, 5, dtype=dtype)], op=op, dst=1, only_on=1)
    for op, fold in ((ReduceOp.SUM, torch.any), (ReduceOp.PRODUCT, torch.all), (ReduceOp.MAX, torch.any)):
        dist.all_reduce(flags := data(50) > 2, op, HCOMM)
        same(flags, fold(torch.stack(each_rank(lambda rank: data(50, rank=rank) > 2)), 0))
    dist.all_reduce(mean := data(9), ReduceOp.AVG, HCOMM)
    same(mean, sum(each_rank(lambda rank: data(9, rank=rank))) / SIZE)
    compare(dist.all_reduce, lambda: [data(700_001)])
    compare(dist.all_reduce, lambda: [data()])
    compare(dist.all_reduce_coalesced, lambda: [[data(3), data(0), data(2, 2)]])
    compare(dist.all_reduce, lambda: [(data(6, 3) * (data(6, 1) > 3)).to_sparse(1)])
    compare(dist.reduce_scatter_single, lambda: [torch.zeros(2, 3), data(2 * SIZE, 3)])
    compare(dist.reduce_scatter, lambda: [torch.zeros(4), each_rank(lambda part: data(4, salt=part))])
    dist.reduce_scatter(own := torch.zeros(RANK), each_rank(lambda part: data(part, salt=part)), group=HCOMM)
    same(own, sum(each_rank(lambda rank: data(RANK, rank=rank, salt=RANK))))


def movements():
    for dtype in (torch.bool, torch.bfloat16, torch.int64, torch.complex128):
        compare(dist.broadcast, lambda dtype=dtype: [(data(5, 2) - 1).to(dtype)], src=SIZE - 1)
        compare(dist.all_gather, lambda t=dtype: [each_rank(lambda _: torch.zeros(3, dtype=t)), (data(3) - 1).to(t)])
    dist.broadcast(tiny := data(5, dtype=torch.float8_e4m3fn), 0, HCOMM)
    same(tiny.float(), data(5, rank=0))
    compare(dist.all_gather_single, lambda: [torch.zeros(2 * SIZE, 3), data(2, 3)])
    compare(
        dist.all_gather_coalesced,
        lambda: [each_rank(lambda _: [torch.zeros(2), torch.zeros(3, 1)]), [data(2), data(3, 1)]],
    )
    dist.all_gather(uneven := each_rank(lambda rank: torch.zeros(rank, 2)), data(RANK, 2), HCOMM)
    same(uneven, each_rank(lambda rank: data(rank, 2, rank=rank)))
    compare(dist.gather, lambda: [data(4), each_rank(lambda _: torch.zeros(4)) if RANK == 1 else None], dst=1)
    compare(dist.scatter, lambda: [torch.zeros(4), each_rank(lambda r: data(4, salt=r)) if RANK == 1 else None], src=1)
    compare(dist.all_to_all_single, lambda: [torch.zeros(2 * SIZE, 3), data(2 * SIZE, 3)])
    rows = each_rank(lambda rank: rank + RANK)
    compare(dist.all_to_all_single, lambda: [torch.zeros(sum(rows), 2), data(sum(rows), 2), rows, rows])
    dist.all_to_all(taken := [torch.zeros(count) for count in rows], each_rank(lambda r: data(rows[r], salt=r)), HCOMM)
    same(taken, each_rank(lambda rank: data(rows[rank], rank=rank, salt=RANK)))
    compare(dist.barrier, list)
    with dist._coalescing_manager(HCOMM):
        dist.all_gather_single(first := torch.zeros(SIZE), data(1), HCOMM)
        dist.all_gather_single(second := torch.zeros(2 * SIZE), data(2), HCOMM)
    same([first, second], [torch.cat(each_rank(lambda rank, n=n: data(n, rank=rank))) for n in (1, 2)])


def objects():
    dist.all_gather_object(everyone := [None] * SIZE, {"rank": RANK}, HCOMM)
    dist.broadcast_object_list(told := [RANK, "x" * RANK], 1, HCOMM)
    dist.gather_object("y" * RANK, gathered := [None] * SIZE if RANK == 0 else None, 0, HCOMM)
    dist.scatter_object_list(own := [None], each_rank(str) if RANK == 0 else None, 0, HCOMM)
    assert (everyone, told, own) == (each_rank(lambda rank: {"rank": rank}), [1, "x"], [str(RANK)])
    assert RANK or gathered == each_rank(lambda rank: "y" * rank)


def transfers():
    after, before = (RANK + 1) % SIZE, (RANK - 1) % SIZE
    sends = [dist.isend(data(100_000, salt=tag), after, HCOMM, tag) for tag in (1, 2)]
    second = torch.zeros(100_000)
    assert dist.recv(second, None, HCOMM, tag=2) == before
    dist.irecv(first := torch.zeros(100_000), before, HCOMM, tag=1).wait()
    pair = [
        dist.P2POp(dist.irecv, third := torch.zeros(3), before, HCOMM),
        dist.P2POp(dist.isend, data(3), after, HCOMM),
    ]
    for work in sends + dist.batch_isend_irecv(pair):
        work.wait()
    same(
        [first, second, third],
        [data(100_000, rank=before, salt=1), data(100_000, rank=before, salt=2), data(3, rank=before)],
    )


def reduced_in_every_way(op, own):
    """The result of each kind of reduction of `own`, blocking and queued, on every rank."""
    for async_op in (False, True):
        keywords = {"op": op, "group": HCOMM, "async_op": async_op}
        whole, rooted, source, parts = own.clone(), own.clone(), own.clone(), own.new_zeros(2, len(own) // SIZE)
        works = [
            dist.all_reduce(whole, **keywords),
            dist.reduce(rooted, 1, **keywords),
            dist.reduce_scatter_single(parts[0], source, **keywords),
            dist.reduce_scatter(parts[1], list(source.chunk(SIZE)), **keywords),
        ]
        for work in filter(None, works):
            work.wait()
        same([source, *parts, rooted], [own, *[whole.chunk(SIZE)[RANK]] * 2, whole if RANK == 1 else own])
        yield whole


def integer_averages():
    for dtype in INTEGERS:
        inputs = each_rank(lambda rank, t=dtype: (data(7 * SIZE, rank=rank) - 4 * t.is_signed).to(t))
        for mean in reduced_in_every_way(ReduceOp.AVG, inputs[RANK]):
            same(mean, torch.div(sum(inputs), SIZE, rounding_mode="trunc"))
    group, op = dist.new_group(backend="hcomm"), ReduceOp.AVG if RANK else ReduceOp.SUM
    raises(hcomm.MismatchError, "avg", dist.all_reduce, data(3, dtype=torch.int64), op, group)


def premultiplied_sums():
    for dtype, wrap in itertools.product(FLOATS, (float, lambda factor: torch.tensor([factor]))):
        op = dist._make_nccl_premul_sum(wrap(0.5 + RANK))
        for result in reduced_in_every_way(op, data(2 * SIZE, dtype=dtype)):
            same(result, sum(each_rank(lambda rank, t=dtype: (0.5 + rank) * data(2 * SIZE, dtype=t, rank=rank))))
    raises(hcomm.NotSupportedError, "PREMUL_SUM", dist.all_reduce, data(2, dtype=torch.int32), op, HCOMM)


def short_forms():
    def parts(salt=0):
        return each_rank(lambda part: data(2, salt=salt + part))

    wait = datetime.timedelta(seconds=30)
    forms = [
        ("allreduce", lambda: [data(3)], {}),
        ("allreduce", lambda: [[data(3)]], {}),
        ("allreduce", lambda: [data(3), ReduceOp.MAX], {}),
        ("allreduce", lambda: [[data(3)], ReduceOp.MIN, wait], {}),
        ("allreduce", lambda: [data(3)], {"op": ReduceOp.PRODUCT, "timeout": wait}),
        ("allreduce_coalesced", lambda: [[data(3), data(2)]], {}),
        ("broadcast", lambda: [data(3), 1], {}),
        ("broadcast", lambda: [[data(3)]], {}),
        ("broadcast", lambda: [data(3)], {"root": 2, "timeout": wait}),
        ("allgather", lambda: [parts(), data(2)], {}),
        ("allgather", lambda: [parts(), data(2), wait], {}),
        ("allgather", lambda: [[parts()], [data(2)]], {}),
        ("_allgather_base", lambda: [torch.zeros(2 * SIZE), data(2)], {}),
        ("gather", lambda: [parts() if RANK == 1 else [], data(2), 1], {}),
        ("scatter", lambda: [data(2), parts(5) if RANK == 2 else [], 2], {}),
        ("reduce_scatter", lambda: [data(2), parts(5)], {}),
        ("reduce_scatter", lambda: [data(2), parts(5), ReduceOp.MAX], {}),
        ("_reduce_scatter_base", lambda: [data(2), data(2 * SIZE)], {}),
        ("alltoall_base", lambda: [torch.zeros(2 * SIZE), data(2 * SIZE), [], []], {}),
        ("alltoall_base", lambda: [torch.zeros(2 * SIZE), data(2 * SIZE), [], [], wait], {}),
        ("barrier", list, {}),
        ("barrier", list, {"timeout": wait}),
    ]
    for name, make_arguments, keywords in forms:
        getattr(GLOO, name)(*(expected := make_arguments()), **keywords).wait()
        getattr(HCOMM, name)(*(actual := make_arguments()), **keywords).wait()
        same(*([each for each in given if isinstance(each, torch.Tensor | list)] for given in (actual, expected)))
    HCOMM.reduce(rooted := data(3), 1, ReduceOp.SUM).wait()
    same(rooted, total(3) if RANK == 1 else data(3))
    raises(TypeError, "allgather", HCOMM.allgather, data(2))


CHECKS = reductions, movements, objects, transfers, integer_averages, premultiplied_sums, short_forms
