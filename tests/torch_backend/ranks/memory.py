"""Checks of tensors that are views, or whose memory is replaced while hcomm uses it."""

import ctypes
import itertools
import os
import sys

import torch
import torch.distributed as dist
from comparing import HAS_PYTHON_BACKENDS, HCOMM, RANK, SIZE, compare, data, each_rank, held_back, raises, same, total
from torch.multiprocessing.reductions import StorageWeakRef

import hcomm
from hcomm.torch._tensors import view

AFTER, BEFORE = (RANK + 1) % SIZE, (RANK - 1) % SIZE


def views():
    whole, expected = data(6, 8, dtype=torch.bfloat16), data(6, 8, dtype=torch.bfloat16)
    expected[:, ::2] = total(6, 8)[:, ::2]
    dist.all_reduce(whole[:, ::2].T, group=HCOMM)
    same(whole, expected)
    assert view(whole[1:]).ctypes.data == whole[1:].data_ptr()  # The engine is handed the tensor's own memory.
    whole.untyped_storage().resize_(0)  # As FSDP does.

    dist.all_reduce(parameter := torch.nn.Parameter(data(3)), group=HCOMM)
    same(parameter.data, total(3))
    if not HAS_PYTHON_BACKENDS:  # Later versions answer such a call themselves, for every backend.
        raises(RuntimeError, "meta", dist.send, torch.ones(3, device="meta"), AFTER, HCOMM)
    raises(
        hcomm.InvalidArgumentError, "one tensor for each rank", dist.all_gather, [torch.ones(2)], torch.ones(2), HCOMM
    )

    dist.all_gather_single(gathered := torch.zeros(SIZE * 4, 3), data(3).expand(4, 3), HCOMM)
    same(gathered, torch.cat(each_rank(lambda rank: data(3, rank=rank).expand(4, 3))))


def lazy_views():
    """Conjugates and negations, whose memory holds other values than they show."""

    def numbers(rank=RANK):
        return torch.complex(data(4, rank=rank), data(4, rank=rank, salt=1))

    for lazy, async_op in itertools.product((torch.conj, lambda z: z.conj().imag, torch._neg_view), (False, True)):
        shown = each_rank(lambda rank, lazy=lazy: lazy(numbers(rank)).clone())
        summed, told, received, *gathered = (lazy(numbers()) for _ in range(3 + SIZE))
        works = [
            HCOMM.allreduce([summed]),
            HCOMM.broadcast(told, 1),
            HCOMM.allgather(gathered, lazy(numbers())),
            HCOMM.send([lazy(numbers())], AFTER, 0),
            HCOMM.recv([received], BEFORE, 0),
        ]
        for work in works:
            work.get_future().wait() if async_op else work.wait()
        same([summed, told, received, gathered], [sum(shown), shown[1], shown[BEFORE], shown])


def inference_mode():
    with torch.inference_mode():
        compare(dist.all_reduce, lambda: [data(5)])
        compare(dist.all_gather, lambda: [each_rank(lambda _: torch.zeros(2, 3).T), data(3, 2)])
        for async_op in (False, True):
            if work := dist.all_reduce(sparse := (data(6, 3) - 1).to_sparse(1), group=HCOMM, async_op=async_op):
                work.wait()
            same(sparse.to_dense(), total(6, 3) - SIZE)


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


def freed_storage():
    tail = data(100)[10:]
    for size_bytes, part in itertools.product((200, 0), (tail, tail[::2])):
        tail.untyped_storage().resize_(size_bytes)
        raises(RuntimeError, "resize", HCOMM.allreduce, [part])
    compare(dist.all_reduce, lambda: [data(3)])


def resizing_during_a_call():
    count = 1 << 20  # Memory of this size goes back to the system when it is freed, so touching it would crash.

    def replace_and_resize():
        replaced, outputs, received = data(count), each_rank(lambda _: torch.zeros(count)), torch.zeros(count)
        storage = StorageWeakRef(replaced.untyped_storage())
        works = [
            dist.all_reduce(replaced, group=HCOMM, async_op=True),
            dist.all_gather(outputs, data(count), HCOMM, True),
            dist.irecv(received, BEFORE, HCOMM),
        ]
        replaced.data = torch.zeros(1)
        assert not storage.expired()
        for tensor in (outputs[1], received):
            raises(RuntimeError, "not resizable", tensor.untyped_storage().resize_, 0)
            raises(RuntimeError, "not resizable", tensor.new_empty(0).set_(tensor.untyped_storage()).resize_, 2 * count)
        dist.irecv(torch.zeros(count), BEFORE, HCOMM, tag=1)  # Neither the tensor nor the Work is kept.
        return works, outputs, received

    works, outputs, received = held_back(replace_and_resize)
    for work in [*works, dist.isend(data(count), AFTER, HCOMM, tag=1), dist.isend(data(count), AFTER, HCOMM)][::-1]:
        work.wait()
    same([outputs, received], [each_rank(lambda rank: data(count, rank=rank)), data(count, rank=BEFORE)])
    for tensor in (outputs[1], received):
        assert tensor.resize_(2 * count).numel() == 2 * count


def sharing_memory_during_a_call():
    """As a queue of torch.multiprocessing does. It frees the old memory, even if the storage cannot be resized."""
    count = 1 << 24
    message = torch.full((count,), RANK + 1.0)
    message.numpy()
    send = HCOMM.send([message], AFTER)
    message.share_memory_()
    dist.barrier()
    HCOMM.recv([received := torch.zeros(count)], BEFORE).wait()
    send.wait()
    assert received.eq(BEFORE + 1).all() and message.is_shared() and message.eq(RANK + 1).all()


def progress_without_the_gil():
    """Rank 0 holds the GIL until rank 1 has finished two calls that need all of rank 0's data."""
    tensor, message, path = data(1 << 22), data(1 << 22), os.path.join(sys.argv[1], "finished")
    if RANK == 0:
        os.mkfifo(path)
        finished = os.open(path, os.O_RDWR)
    dist.barrier()
    works = [dist.all_reduce(tensor, group=HCOMM, async_op=True)]
    if RANK == 0:
        works.append(dist.isend(message, 1, HCOMM))
        assert ctypes.PyDLL(None).read(finished, ctypes.create_string_buffer(1), 1) == 1
    if RANK == 1:
        dist.recv(message, 0, HCOMM)
        same(message, data(1 << 22, rank=0))
    for work in works:
        work.wait()
    if RANK == 1:
        os.write(os.open(path, os.O_WRONLY), b".")
    same(tensor, total(1 << 22))


CHECKS = (
    views,
    lazy_views,
    inference_mode,
    overlapping_outputs,
    freed_storage,
    resizing_during_a_call,
    sharing_memory_during_a_call,
    progress_without_the_gil,
)
