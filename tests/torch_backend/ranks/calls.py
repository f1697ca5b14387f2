"""A rank that makes every call over hcomm and over Gloo, on the same input, and compares the results."""

import datetime
import itertools
import threading
import time
import warnings

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.multiprocessing.reductions import StorageWeakRef

import hcomm
import hcomm.torch

warnings.simplefilter("ignore", FutureWarning)  # The coalesced forms are deprecated.
dist.init_process_group("gloo")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
GLOO, HCOMM = dist.group.WORLD, dist.new_group(backend="hcomm", timeout=datetime.timedelta(seconds=60))
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)


def data(*shape, dtype=torch.float32, rank=RANK, salt=0):
    """Small whole numbers, so that no order of reduction rounds."""
    return torch.randint(1, 6, shape, generator=torch.Generator().manual_seed(100 * salt + rank)).to(dtype)


def each_rank(make):
    return [make(rank) for rank in range(SIZE)]


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def compare(function, make_arguments, *, only_on=None, **keywords):
    """Blocking, and then through a Work and its future."""
    function(*(expected := make_arguments()), group=GLOO, **keywords)
    function(*(blocking := make_arguments()), group=HCOMM, **keywords)
    work = function(*(queued := make_arguments()), group=HCOMM, async_op=True, **keywords)
    if isinstance(work, dist.Work):
        work.get_future().wait()
        assert work.is_completed()
    work.wait()
    if only_on in (None, RANK):
        same(blocking, expected)
        same(queued, expected)


def raises(error_type, words, function, *args, **keywords):
    try:
        function(*args, **keywords)
    except error_type as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"{error_type.__name__} was not raised")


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


def tensors():
    whole, expected = data(6, 8, dtype=torch.bfloat16), data(6, 8, dtype=torch.bfloat16)
    expected[:, ::2] = sum(each_rank(lambda rank: data(6, 8, rank=rank)))[:, ::2]
    dist.all_reduce(whole[:, ::2].T, group=HCOMM)
    same(whole, expected)
    whole.untyped_storage().resize_(0)  # As FSDP does.

    dist.all_reduce(parameter := torch.nn.Parameter(data(3)), group=HCOMM)
    same(parameter.data, sum(each_rank(lambda rank: data(3, rank=rank))))
    raises(hcomm.NotSupportedError, "device meta", HCOMM.allreduce, [torch.ones(3, device="meta")])
    raises(
        hcomm.InvalidArgumentError, "one tensor for each rank", dist.all_gather, [torch.ones(2)], torch.ones(2), HCOMM
    )

    # The engine is handed the tensor's own memory.
    lane, seen, tensor = HCOMM._queue._lane, [], data(1000, dtype=torch.bfloat16)
    run = lane.run
    lane.run = lambda call, parts, timeout_s: (seen.extend(p.ctypes.data for p in parts), run(call, parts, timeout_s))
    dist.all_reduce(tensor, group=HCOMM)
    assert seen == [tensor.data_ptr()] * 2
    del lane.run


def held_back(queue_calls):
    """What `queue_calls` queues cannot start until it has returned on every rank."""
    gate = threading.Event()
    HCOMM._queue.submit(lambda _: gate.wait(60))
    queued = queue_calls()
    dist.barrier()
    gate.set()
    return queued


def lifetimes():
    tail = data(100)[10:]
    for size_bytes, part in itertools.product((200, 0), (tail, tail[::2])):
        tail.untyped_storage().resize_(size_bytes)
        raises(hcomm.InvalidArgumentError, "freed or shrunk", HCOMM.allreduce, [part])
    raises(hcomm.InvalidArgumentError, "empty lists", HCOMM.alltoall, [], [])

    def replace_and_resize():
        replaced, outputs = data(1 << 18), each_rank(lambda _: torch.zeros(3))
        storage = StorageWeakRef(replaced.untyped_storage())
        works = dist.all_reduce(replaced, group=HCOMM, async_op=True), dist.all_gather(outputs, data(3), HCOMM, True)
        replaced.data = torch.zeros(1)
        assert not storage.expired()
        outputs[1].resize_(1 << 18)
        return works

    replaced, resized = held_back(replace_and_resize)
    replaced.wait()
    raises(hcomm.InvalidArgumentError, "resized while its call was queued", resized.wait)
    compare(dist.all_reduce, lambda: [data(3)])


def callbacks():
    def chain():
        """Forty callbacks wait at once, as PowerSGD's do in a model of many buckets."""
        *firsts, last = (dist.all_reduce(torch.ones(1), group=HCOMM, async_op=True).get_future() for _ in range(41))
        return [first.then(lambda _: last.wait()[0].item()) for first in firsts]

    assert torch.futures.wait_all(held_back(chain)) == [SIZE] * 40


def after_the_main_thread():
    threading.main_thread().join()
    callbacks()
    # This one ends only while the interpreter exits.
    HCOMM._queue.submit(lambda _: time.sleep(1))
    dist.all_reduce(data(3), group=HCOMM, async_op=True).get_future().then(lambda _: None)
    print("all is well")


def overlapping_outputs():
    row = data(512)
    dist.all_reduce(row.expand(10_000, 512), group=HCOMM)
    same(row, sum(each_rank(lambda rank: data(512, rank=rank))))

    dist.all_gather([row] * SIZE, data(512, rank=0), group=HCOMM)
    same(row, data(512, rank=0))
    raises(hcomm.InvalidArgumentError, "overlap", lambda: dist.all_gather([row] * SIZE, data(512), group=HCOMM))
    expanded = row[:1].expand(SIZE * 9)
    raises(hcomm.InvalidArgumentError, "overlap", lambda: dist.all_to_all_single(expanded, data(SIZE * 9), group=HCOMM))

    # Rank 0 cannot store the first result, and the others still need it for the second.
    pair = [data(9) if RANK else row[:1].expand(9), data(9)]
    if RANK:
        dist.all_reduce_coalesced(pair, group=HCOMM)
    else:
        raises(hcomm.InvalidArgumentError, "overlap", lambda: dist.all_reduce_coalesced(pair, group=HCOMM))
    same(pair[1], sum(each_rank(lambda rank: data(9, rank=rank))))
    same(row, data(512, rank=0))


def properties():
    """torch 2.14 crashes on reading one that the backend does not override."""
    backend = HCOMM._get_backend(torch.device("cpu"))
    supported = {name for name in dir(backend) if "supports_" in name and getattr(backend, name) is True}
    assert supported <= {"supports_shrinking"}, supported
    if hasattr(type(backend), "options"):
        raises(RuntimeError, "options", lambda: backend.options)


def errors():
    group = dist.new_group(backend="hcomm")
    work = dist.all_reduce(data(4, dtype=torch.int32 if RANK == 1 else torch.float32), group=group, async_op=True)
    raises(hcomm.MismatchError, "rank 1: all_reduce(int32", work.wait)
    raises(RuntimeError, "rank 1: all_reduce(int32", work.get_future().wait)
    assert work.is_completed() and work.exception().ranks == (1,)

    group = dist.new_group([0, 2], backend="hcomm", timeout=datetime.timedelta(seconds=3))
    if RANK == 0:
        raises(hcomm.CommTimeoutError, "rank 1", dist.barrier, group)
    dist.barrier()


properties()
for check in (reductions, movements, objects, transfers, tensors, overlapping_outputs, lifetimes, callbacks, errors):
    check()
threading.Thread(target=after_the_main_thread).start()
