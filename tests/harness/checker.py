"""Makes each call on new data, and holds its result to NumPy's."""

import functools
import itertools

import numpy as np

import hcomm
from harness.arrays import Framed, assert_same, reduced, rows_of, values

REDUCING = ("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_v", "scan", "exclusive_scan")
_UNEVEN = ("all_gather_v", "all_to_all_v", "gather_v", "scatter_v")
MOVING = ("broadcast", "all_gather", "gather", "scatter", "all_to_all", *_UNEVEN, "send_recv")
OPERATIONS = REDUCING + MOVING


class Checker:
    """Every rank must make the same checks, but each may have its own options.

    `via` is a stream to call instead of `comm`. With `out_layout=None`, calls get no `out` unless they need one. With
    `shared`, arrays are from `comm.empty`. With `read_only`, inputs are, unless the call is in place.
    """

    def __init__(self, comm, *, via=None, layout="plain", out_layout=None, shared=False, read_only=False, seed=0):
        self._comm = comm
        self._via = via or comm
        self._layout = layout
        self._out_layout = out_layout
        self._allocate = comm.empty if shared else np.empty
        self._read_only = read_only
        self._seeds = itertools.count(seed * 10_000)
        self._turns = itertools.count(seed)
        self._rank, self._size = comm.rank, comm.size

    def check(self, shape, dtype=np.float32, operations=OPERATIONS, op="sum"):
        """`shape` is that of one rank's part. The root, and which parts are uneven, change from call to call."""
        rows, row = rows_of(shape)
        for name in operations:
            self._turn = next(self._turns)
            self._root = self._turn % self._size
            self._new = functools.partial(self._values, row, dtype, op)
            self._inputs = []
            try:
                getattr(self, f"_{name}")(rows, **{"op": op} if name in REDUCING else {})
                for framed, content in self._inputs:
                    framed.assert_holds(content)
            except Exception as error:
                error.add_note(f"In {name} of {shape} {np.dtype(dtype)}, op {op}, root {self._root}")
                error.add_note(f"Layouts: {self._layout} in, {self._out_layout} out")
                raise

    def _all_reduce(self, rows, op):
        xs = self._one_each(rows)
        if self._out_layout:
            self._expect(reduced(xs, op), "all_reduce", self._input(xs[self._rank]), op=op)
        else:
            self._expect_in_place(xs[self._rank], reduced(xs, op), "all_reduce", op=op)

    def _reduce(self, rows, op):
        xs = self._one_each(rows)
        if self._rank != self._root:
            self._expect(None, "reduce", self._input(xs[self._rank]), root=self._root, op=op)
        elif self._out_layout:
            self._expect(reduced(xs, op), "reduce", self._input(xs[self._rank]), root=self._root, op=op)
        else:
            self._expect_in_place(xs[self._rank], reduced(xs, op), "reduce", root=self._root, op=op)

    def _reduce_scatter(self, rows, op):
        xs = self._one_each(rows * self._size)
        expected = np.split(reduced(xs, op), self._size)[self._rank]
        self._expect(expected, "reduce_scatter", self._input(xs[self._rank]), op=op)

    def _reduce_scatter_v(self, rows, op):
        counts = self._uneven(rows)
        xs = self._one_each(sum(counts))
        expected = np.split(reduced(xs, op), np.cumsum(counts))[self._rank]
        self._expect(expected, "reduce_scatter_v", self._input(xs[self._rank]), counts, op=op)

    def _scan(self, rows, op, exclusive=False):
        op = "sum" if op == "avg" else op  # A scan has no average.
        xs = self._one_each(rows)
        included = xs[: self._rank + (not exclusive)]
        expected = reduced(included, op) if included else _identity(xs[0], op)
        if self._out_layout:
            self._expect(expected, "scan", self._input(xs[self._rank]), op=op, exclusive=exclusive)
        else:
            self._expect_in_place(xs[self._rank], expected, "scan", op=op, exclusive=exclusive)

    def _exclusive_scan(self, rows, op):
        self._scan(rows, op, exclusive=True)

    def _broadcast(self, rows):
        xs = self._one_each(rows)
        self._expect_in_place(xs[self._rank], xs[self._root], "broadcast", root=self._root)

    def _all_gather(self, rows):
        xs = self._one_each(rows)
        self._expect(_stack(xs), "all_gather", self._input(xs[self._rank]))

    def _gather(self, rows):
        xs = self._one_each(rows)
        expected = _stack(xs) if self._rank == self._root else None
        self._expect(expected, "gather", self._input(xs[self._rank]), root=self._root)

    def _scatter(self, rows):
        whole = self._new(rows * self._size)
        x = self._input(whole) if self._rank == self._root else None
        self._expect(np.split(whole, self._size)[self._rank], "scatter", x, root=self._root, needs_out=True)

    def _all_to_all(self, rows):
        xs = self._one_each(rows * self._size)
        expected = _join([np.split(x, self._size)[self._rank] for x in xs])
        self._expect(expected, "all_to_all", self._input(xs[self._rank]))

    def _all_gather_v(self, rows):
        counts = self._uneven(rows)
        xs = [self._new(count) for count in counts]
        self._expect_list(xs, "all_gather_v", self._input(xs[self._rank]), counts=counts if self._coin(0) else None)

    def _all_to_all_v(self, rows):
        parts = [[self._new(count) for count in self._uneven(rows, 2 * sender)] for sender in range(self._size)]
        expected = [sent[self._rank] for sent in parts]
        counts = [len(part) for part in expected] if self._coin(0) else None
        self._expect_list(expected, "all_to_all_v", list(map(self._input, parts[self._rank])), recv_counts=counts)

    def _gather_v(self, rows):
        xs = [self._new(count) for count in self._uneven(rows)]
        if self._rank == self._root:
            self._expect_list(xs, "gather_v", self._input(xs[self._rank]), root=self._root)
        else:
            self._expect(None, "gather_v", self._input(xs[self._rank]), root=self._root)

    def _scatter_v(self, rows):
        xs = [self._new(count) for count in self._uneven(rows)]
        parts = list(map(self._input, xs)) if self._rank == self._root else None
        self._expect(xs[self._rank], "scatter_v", parts, root=self._root)

    def _send_recv(self, rows):
        xs = self._one_each(rows)
        source = (self._rank - 1) % self._size
        out = self._output(xs[source])
        send = hcomm.Send(self._input(xs[self._rank]), (self._rank + 1) % self._size, tag=self._turn)
        assert self._call("batch_send_recv", [send, hcomm.Recv(out.array, source, tag=self._turn)]) == [None, source]
        out.assert_holds(xs[source])

    def _expect(self, expected, name, *args, needs_out=False, **keywords):
        if expected is None:
            assert self._call(name, *args, **keywords) is None
        elif self._out_layout or needs_out:
            out = self._output(expected)
            assert self._call(name, *args, out=out.array, **keywords) is out.array
            out.assert_holds(expected)
        else:
            assert_same(self._call(name, *args, **keywords), expected)

    def _expect_in_place(self, content, expected, name, **keywords):
        x = Framed(content, self._layout, self._allocate)
        assert self._call(name, x.array, **keywords) is x.array
        x.assert_holds(expected)

    def _expect_list(self, expected, name, *args, **keywords):
        if not self._out_layout:
            for part, expected_part in zip(self._call(name, *args, **keywords), expected, strict=True):
                assert_same(part, expected_part)
        elif self._coin(1):
            packed = self._output(_join(expected))
            for part, expected_part in zip(
                self._call(name, *args, out=packed.array, **keywords), expected, strict=True
            ):
                assert_same(part, expected_part)
            packed.assert_holds(_join(expected))
        else:
            outs = list(map(self._output, expected))
            returned = self._call(name, *args, out=[out.array for out in outs], **keywords)
            for out, part, expected_part in zip(outs, returned, expected, strict=True):
                assert part is out.array
                out.assert_holds(expected_part)

    def _call(self, name, *args, **keywords):
        result = getattr(self._via, name)(*args, **keywords)
        return result if self._via is self._comm else result.wait()

    def _values(self, row, dtype, op, rows):
        return values(next(self._seeds), (rows, *row), dtype, op)

    def _one_each(self, rows):
        return [self._new(rows) for _ in range(self._size)]

    def _uneven(self, rows, shift=0):
        return [(rows, 0, rows // 2, rows + 1)[(rank + self._turn + shift) % 4] for rank in range(self._size)]

    def _coin(self, which):
        """The same on every rank, and not in step with any list of operations."""
        return np.random.default_rng([self._turn, which]).random() < 0.5

    def _input(self, content):
        framed = Framed(content, self._layout, self._allocate)
        self._inputs.append((framed, content))
        framed.array.flags.writeable = not self._read_only
        return framed.array

    def _output(self, like):
        stale = values(-1, like.shape, like.dtype)
        return Framed(stale, self._out_layout or self._layout, self._allocate)


def _identity(like, op):
    if op in ("sum", "prod", "bor", "bxor"):
        return np.full_like(like, op == "prod")
    if op == "band" or like.dtype == np.bool_:
        return np.zeros_like(like) if op == "max" else ~np.zeros_like(like)
    if like.dtype.kind in "iu":
        return np.full_like(like, np.iinfo(like.dtype).max if op == "min" else np.iinfo(like.dtype).min)
    return np.full_like(like, np.inf if op == "min" else -np.inf)


def _stack(arrays):
    return np.stack(arrays, dtype=arrays[0].dtype)


def _join(arrays):
    return np.concatenate(arrays, dtype=arrays[0].dtype)
