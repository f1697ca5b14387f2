"""What may be passed as an array: any strides, read-only, shared, buffers and DLPack."""

import array
import ctypes
import gc
import mmap

import numpy as np

import hcomm
from harness import (
    LAYOUTS,
    Checker,
    Setup,
    assert_same,
    covering_setups,
    each_hosting,
    each_path,
    reduced,
    setups,
    values,
)
from harness.checker import MOVING

SMALLEST_BUFFER = {"buffer_size": 64 << 10}


def differ_in_layout(comm, shifts, shapes):
    layouts = list(LAYOUTS)
    for shift in shifts:
        own = comm.rank + shift
        layout, out_layout = layouts[own % len(layouts)], layouts[(2 * own + 1) % len(layouts)]
        with_out = (comm.rank // 2 + shift) % 2
        checker = Checker(comm, layout=layout, out_layout=out_layout if with_out else None, read_only=True, seed=shift)
        for shape in shapes:
            checker.check(shape, np.int32)


@covering_setups
def test_elements_are_matched_by_index_when_ranks_differ_in_layout(cluster, setup):
    cluster.run(differ_in_layout, setup, [1, 4], [(31, 17)], config=SMALLEST_BUFFER)


@each_hosting
def test_each_layout_works_as_input_and_as_out(cluster, setup):
    cluster.run(differ_in_layout, setup, range(2 * len(LAYOUTS)), [(23, 7, 13)], config=SMALLEST_BUFFER)


def stride_through_much(comm):
    layouts = ["column", "transposed", "reversed"]
    checker = Checker(comm, layout=layouts[comm.rank], out_layout=layouts[comm.rank - 1])
    checker.check((1201, 1001), np.float32, ["all_reduce", "broadcast", "send_recv"])
    checker.check((41, 9), np.dtype([("id", "i4"), ("at", "f8")]), MOVING)
    for shape in (1, 3, (0, 2)):
        checker.check(shape, np.float16)


@each_path
def test_strided_arrays_may_be_large_tiny_or_of_records(cluster, setup):
    cluster.run(stride_through_much, setup)


def repeat_one_value(comm):
    x = np.broadcast_to(np.float32(comm.rank + 1), (50, 100))
    assert_same(comm.all_reduce(x, out=np.empty((50, 100), np.float32)), np.full((50, 100), 6, np.float32))
    received = comm.broadcast(x if comm.rank == 2 else np.zeros((50, 100), np.float32), root=2)
    assert_same(received, np.full((50, 100), 3, np.float32))


@each_hosting
def test_an_input_may_have_strides_of_zero(cluster, setup):
    cluster.run(repeat_one_value, setup, config=SMALLEST_BUFFER)


def share_arrays(comm):
    Checker(comm, shared=True).check(3, np.int32)
    Checker(comm, shared=True, seed=1).check(150_001, np.int32, ["all_reduce", "reduce", "broadcast", "send_recv"])
    Checker(comm, shared=comm.rank % 2, out_layout="plain", seed=2).check(20_001, np.int32)
    Checker(comm, shared=True, layout=["reversed", "unaligned"][comm.rank % 2], seed=3).check(20_001, np.int32)


@setups(Setup(1, hosting="unix"), Setup(2), Setup(3, hosting="unix"), Setup(5, "mixed", "mixed"), Setup(8))
def test_arrays_from_empty_mix_with_ordinary_ones(cluster, setup):
    cluster.run(share_arrays, setup)


def reuse_a_shared_array(comm):
    x = comm.empty((300, 1000), "int64")
    assert (type(x), x.shape, x.dtype, x.flags.c_contiguous) == (np.ndarray, (300, 1000), np.int64, True)
    assert comm.empty(0, np.float32).shape == (0,)
    # Each turn overwrites what peers read in the last, so it shows a call that returns before its readers are done.
    for turn in range(40):
        x[:] = turn * (comm.rank + 1)
        assert (comm.all_reduce(x) == turn * 6).all()
        x[:] = turn + comm.rank
        assert (comm.broadcast(x, root=turn % 3) == turn + turn % 3).all()
    view = x[5:]
    del x
    comm.destroy()
    gc.collect()
    assert (view == 39).all()
    view[:] = 1
    assert view.sum() == view.size


@each_hosting
def test_an_array_from_empty_may_be_reused_at_once_and_outlives_its_communicator(cluster, setup):
    cluster.run(reuse_a_shared_array, setup)


class Tensor:
    """Offers DLPack and nothing else."""

    def __init__(self, content):
        self.__dlpack__ = content.__dlpack__
        self.__dlpack_device__ = content.__dlpack_device__


def pass_foreign_arrays(comm):
    rank, size = comm.rank, comm.size
    xs = [values(seed, 12, np.int32) for seed in range(size)]
    total = reduced(xs)

    for x in (
        array.array("i", xs[rank]),
        (ctypes.c_int32 * 12)(*xs[rank]),
        memoryview(bytearray(xs[rank].tobytes())).cast("i"),
        memoryview(np.repeat(xs[rank], 2))[::2],
    ):
        assert comm.all_reduce(x) is x
        assert list(x) == total.tolist()

    for content in (xs[rank].copy(), xs[rank][::-1].copy()[::-1], np.asfortranarray(xs[rank].reshape(3, 4))):
        tensor = Tensor(content)
        assert comm.all_reduce(tensor) is tensor
        assert_same(content.ravel(), total)

    gathered = np.zeros((size, 12), np.int32)
    out = Tensor(gathered)
    assert comm.all_gather(Tensor(xs[rank]), out=out) is out
    assert_same(gathered, np.stack(xs))

    assert comm.all_gather(b"rank%d" % rank).tobytes() == b"rank0rank1rank2"
    assert comm.broadcast(bytearray(b"rank%d" % rank), root=1) == bytearray(b"rank1")
    with mmap.mmap(-1, 5) as mapped:
        comm.batch_send_recv([hcomm.Send(b"rank%d" % rank, (rank + 1) % size), hcomm.Recv(mapped, (rank - 1) % size)])
        assert mapped[:] == b"rank%d" % ((rank - 1) % size)


@each_hosting
def test_buffers_and_dlpack_tensors_are_used_in_place(cluster, setup):
    cluster.run(pass_foreign_arrays, setup)
