"""The ranks of test_foreign_arrays.py. Each argument names a library whose arrays they check."""

import sys

import numpy as np

import hcomm

RANKS = (0, 1)


def check_arrives(comm, make, expected):
    """`make(rank)` is a library's array, and `expected(rank)` the NumPy array of the values that it shows."""
    wanted = np.stack([expected(rank) for rank in RANKS])
    for gathered in (comm.all_gather(make(comm.rank)), comm.stream().all_gather(make(comm.rank)).wait()):
        assert (gathered.dtype, gathered.tolist()) == (wanted.dtype, wanted.tolist()), (gathered, wanted)
    received, peer = np.empty_like(wanted[0]), 1 - comm.rank
    comm.batch_send_recv([hcomm.Send(make(comm.rank), peer), hcomm.Recv(received, peer)])
    assert received.tolist() == wanted[peer].tolist()


def check_refused(advice, call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except hcomm.HcommError as error:
        assert advice in str(error), error
    else:
        raise AssertionError(f"not refused with {advice!r}: {args}")


def check_immutable(comm, x):
    before = np.array(x)
    check_refused("np.array(x)", comm.all_reduce, x)
    check_refused("np.array(out)", comm.all_reduce, before, out=x)
    check_refused("np.array(out)", comm.recv, x, 1 - comm.rank)
    assert comm.all_reduce(x, out=np.empty_like(before)).tolist() == comm.all_gather(before).sum(0).tolist()
    assert np.array(x).tolist() == before.tolist()


def grid(rank, dtype=np.float32):
    return (np.arange(6).reshape(2, 3) + 10 * rank).astype(dtype)


def row(rank, dtype=np.int64):
    return grid(rank, dtype).ravel()


def check_torch(comm):
    import ml_dtypes
    import torch

    class Observed(torch.Tensor):
        """It sees each operation, and has its values in its own storage."""

        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            return super().__torch_dispatch__(function, types, args, kwargs or {})

    def halves(rank):
        return torch.from_numpy(grid(rank)).bfloat16()

    check_arrives(comm, lambda r: halves(r).T, lambda r: grid(r, ml_dtypes.bfloat16).T)
    check_arrives(comm, lambda r: halves(r)[1, 1], lambda r: grid(r, ml_dtypes.bfloat16)[1, 1])
    check_arrives(comm, lambda r: torch.tensor([r + 2j]).conj().resolve_conj(), lambda r: np.complex64([r - 2j]))
    check_arrives(comm, lambda r: torch.nn.Parameter(torch.from_numpy(grid(r)), requires_grad=False), grid)
    check_arrives(comm, lambda r: torch.from_numpy(grid(r)).as_subclass(Observed), grid)
    total = grid(0) + grid(1)
    for x, expected in [
        (halves(comm.rank), total),
        (halves(comm.rank).T, total.T),
        (halves(comm.rank)[1, 2], total[1, 2]),
        (torch.tensor(comm.rank + 1), np.array(3)),
    ]:
        assert comm.all_reduce(x) is x
        assert x.tolist() == expected.tolist()
    conjugate = torch.tensor([1 + 2j]).conj()
    for advice, x in [
        ("resolve_conj()", conjugate),
        ("resolve_neg()", conjugate.imag),
        ("detach()", torch.ones(2, requires_grad=True)),
        ("detach()", torch.ones(2, dtype=torch.bfloat16, requires_grad=True)),
        ("to_dense()", torch.eye(2).to_sparse()),
        ("cpu()", torch.ones(2, device="meta")),
        ("plain tensor", torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))),
        ("convert it", torch.ones(2, dtype=torch.float8_e5m2)),
    ]:
        check_refused(advice, comm.all_gather, x)
        check_refused(advice, comm.all_reduce, x)
    check_tensors_without_memory(comm)


def check_tensors_without_memory(comm):
    """Reading one would give arbitrary values, or crash."""
    import torch
    from torch.testing._internal.two_tensor import TwoTensor

    from hcomm.torch._tensors import view as view_for_backend

    def resized(tensor, size_bytes):
        tensor.untyped_storage().resize_(size_bytes)
        return tensor

    for advice, x in [
        ("resize its storage", resized(torch.ones(4), 0)),
        ("freed or shrunk", resized(torch.ones(4)[1:], 0)),
        ("freed or shrunk", resized(torch.ones(4)[::3], 12)),
        ("plain tensor", TwoTensor(torch.ones(4), torch.ones(4))[1:]),
        ("plain tensor", torch._efficientzerotensor(4)),
    ]:
        check_refused(advice, comm.all_gather, x)
        check_refused(advice, view_for_backend, x)


def check_pandas(comm):
    import pandas as pd

    for make in (pd.Series, pd.Index, pd.array, lambda x: pd.Series(x, dtype="int64[pyarrow]")):
        check_arrives(comm, lambda r, make=make: make(row(r)), row)
        check_immutable(comm, make(row(comm.rank)))
    check_arrives(comm, lambda r: pd.DataFrame(grid(r)), grid)
    check_arrives(comm, lambda r: pd.DataFrame(grid(r), dtype="Int64"), lambda r: grid(r, np.int64))
    check_arrives(comm, lambda r: pd.Series(row(r, "M8[s]"))[::-1], lambda r: row(r, "M8[s]")[::-1])
    check_immutable(comm, pd.DataFrame(grid(comm.rank)))
    assert np.isnan(comm.all_gather(pd.Series([np.nan]))).all()
    for advice, x in [
        ("fillna", pd.Series([1, None], dtype="Int64")),
        ("fillna", pd.array([True, None])),
        ("fillna", pd.DataFrame({"a": [1.5, None]}, dtype="float64[pyarrow]")),
        ("to_numpy(dtype=...)", pd.DataFrame({"a": [2**60 + 1], "b": [0.5]})),
        ("object", pd.Series(["a"])),
        ("object", pd.Series([1, 2], dtype="category")),
        ("object", pd.date_range("2020", periods=2, tz="UTC")),
    ]:
        check_refused(advice, comm.all_gather, x)


def check_pyarrow(comm):
    import pyarrow as pa

    check_arrives(comm, lambda r: pa.array([None, *row(r)])[1:], row)
    check_arrives(comm, lambda r: pa.chunked_array([row(r)[:2], row(r)[2:]]), row)
    check_arrives(comm, lambda r: pa.array(row(r) % 3 == 0)[1:], lambda r: (row(r) % 3 == 0)[1:])
    check_arrives(comm, lambda r: pa.FixedShapeTensorArray.from_numpy_ndarray(grid(r))[1:], lambda r: grid(r)[1:])
    check_immutable(comm, pa.array(row(comm.rank)))
    check_immutable(comm, pa.chunked_array([[1], [comm.rank]]))
    for advice, x in [
        ("fill_null", pa.array([1, None])),
        ("fill_null", pa.chunked_array([[1.5], [None, 2.5]])),
        ("fill_null", pa.array([[1, None]], pa.fixed_shape_tensor(pa.int64(), [2]))),
        ("object", pa.array(["a"])),
        ("object", pa.DictionaryArray.from_arrays([0, 1], [1, None])),
        ("object", pa.array([1], pa.timestamp("s", "UTC"))),
        ("NumPy array", pa.table({"a": [1]})),
        ("NumPy array", pa.scalar(1)),
    ]:
        check_refused(advice, comm.all_gather, x)


def check_jax(comm):
    import jax
    import jax.numpy as jnp

    for dtype in (np.float32, jnp.bfloat16, np.complex64):
        check_arrives(comm, lambda r, dtype=dtype: jnp.array(grid(r, dtype)).T, lambda r, dtype=dtype: grid(r, dtype).T)
    check_arrives(comm, jnp.int32, np.int32)
    check_immutable(comm, jnp.array(grid(comm.rank)))
    check_immutable(comm, jnp.float32(comm.rank))
    check_refused("convert it", jax.jit(comm.all_gather), jnp.ones(2))
    check_refused("convert it", comm.all_gather, jax.random.key(0))


if __name__ == "__main__":
    with hcomm.init() as comm:
        for library in sys.argv[1:]:
            globals()[f"check_{library}"](comm)
            comm.barrier()
            print(library, "is well")
