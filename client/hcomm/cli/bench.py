"""`hcomm bench`: time one operation over a range of sizes, and check its results."""

import dataclasses
import functools
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import click
import numpy as np

import hcomm
from hcomm.cli.launcher import HCOMM_COMMAND, RANKS_MAX, launch
from hcomm.cli.workload import DTYPES, OPERATIONS, REDUCTIONS, SEND_RECV, UNEVEN, Workload
from hcomm_proto.config.settings import parse_size
from hcomm_proto.dtypes import find_dtype
from hcomm_proto.ops import ALGORITHMS, LINKS, REDUCING_OPS, ROOTED_OPS, SCAN_OPS, Op

SIZES_MAX = 10_000
_LINE = "{:>12}  {:>12}  {:>12}  {:>12}  {:<18}  {}"


class ByteSize(click.ParamType):  # type: ignore[type-arg]  # Before click 8.4, it takes no type argument.
    """A command-line size such as 8K or 128M."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return parse_size(str(value))
        except ValueError as error:
            self.fail(f"{value!r} {error}", param, ctx)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Options:
    operation: str
    minbytes: int
    maxbytes: int | None
    stepbytes: int | None
    stepfactor: float | None
    iters: int
    warmup_iters: int
    check: int
    op: str
    root: int
    datatype: str
    link: str | None
    algorithm: str | None
    shared: bool
    json: bool

    def arguments(self) -> list[str]:
        """The command line that gives these options."""
        options = dataclasses.asdict(self)
        operation = options.pop("operation")
        given = {name: value for name, value in options.items() if value is not None and value is not False}
        return [operation, *(f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items())]

    def sizes(self) -> list[int]:
        first = self.minbytes
        last = first if self.maxbytes is None else self.maxbytes
        if last < first:
            raise click.UsageError(f"--maxbytes {last} is less than --minbytes {first}. Give a smaller -b.")
        if self.stepfactor is not None and self.stepbytes is not None:
            raise click.UsageError("Give either --stepbytes or --stepfactor, not both.")
        if self.operation == Op.BARRIER:
            return [0]
        if self.stepbytes == 0:
            return [first]
        step = self.stepbytes or max(1, (last - first) // 10)
        sizes = [first]
        for _ in range(SIZES_MAX):
            following = max(sizes[-1] + 1, sizes[-1] * self.stepfactor) if self.stepfactor else sizes[-1] + step
            if following > last:
                return sizes
            sizes.append(int(following))
        raise click.UsageError(f"That is more than {SIZES_MAX} sizes. Give a larger step.")


@dataclasses.dataclass(frozen=True)
class _Row:
    """The measurement at one size."""

    size_bytes: int
    time_us: float
    algorithm_gb_per_s: float
    bus_gb_per_s: float
    algorithm: str
    check: str

    def line(self) -> str:
        figures = f"{self.time_us:.2f}", f"{self.algorithm_gb_per_s:.5f}", f"{self.bus_gb_per_s:.5f}"
        return _LINE.format(self.size_bytes, *figures, self.algorithm, self.check)


@click.command()
@click.argument("operation", type=click.Choice(OPERATIONS), default="all_reduce", metavar="[OPERATION]")
@click.option("-p", "--ranks", "--npus", type=click.IntRange(1, RANKS_MAX), help="Ranks to start.  [default: 2]")
@click.option("-b", "--minbytes", type=ByteSize(), default="64M", help="The first size, such as 8, 8K or 128M.")
@click.option("-e", "--maxbytes", type=ByteSize(), help="The last size.  [default: the first]")
@click.option("-i", "--stepbytes", type=ByteSize(), help="Add this at each step.  [default: a tenth of the range]")
@click.option("-f", "--stepfactor", type=click.FloatRange(1, min_open=True), help="Multiply by this at each step.")
@click.option("-n", "--iters", type=click.IntRange(1), default=20, help="Timed calls at each size.")
@click.option("-w", "--warmup_iters", type=click.IntRange(0), default=10, help="Calls before those.")
@click.option("-c", "--check", type=click.IntRange(0, 1), default=1, help="1 checks the results.")
@click.option("-o", "--op", type=click.Choice(list(REDUCTIONS)), default="sum", help="The reduction.")
@click.option("-r", "--root", type=click.IntRange(0), default=0, help="The root of a rooted operation.")
@click.option("-d", "--datatype", type=click.Choice(list(DTYPES)), default="fp32", metavar="TYPE", help="The dtype.")
@click.option("--link", type=click.Choice(["auto", *LINKS]), help="The link between ranks.")
@click.option("--algorithm", type=click.Choice(["auto", *ALGORITHMS]), metavar="NAME", help="Override the choice.")
@click.option("--daemons", is_flag=True, help="Give each rank a daemon process of its own.")
@click.option("--shared", is_flag=True, help="Use arrays from comm.empty().")
@click.option("--json", is_flag=True, help="Print one JSON document in place of the table.")
def bench(ranks: int | None, daemons: bool, **given: Any) -> None:
    """Time an operation, and check its results.

    OPERATION is all_reduce (the default), reduce, broadcast, all_gather, gather, scatter, reduce_scatter, all_to_all,
    barrier, scan, exclusive_scan, gather_v, scatter_v or send_recv. Where HCOMM_RANK is set and -p is not given, this
    process is one rank of that job.
    """
    options = _Options(**given)
    sizes = options.sizes()
    if ranks is None and "HCOMM_RANK" in os.environ:
        if daemons:
            raise click.UsageError("--daemons needs -p. As one rank of a job, name a daemon in HCOMM_DAEMON.")
        _run_as_rank(options, sizes)
    else:
        ranks = ranks or 2
        _check_fit(options, sizes, ranks, ranks_here=ranks)
        sys.exit(launch([*HCOMM_COMMAND, "bench", *options.arguments()], ranks, daemons=daemons, label_stdout=False))


def _check_fit(options: _Options, sizes: list[int], size: int, ranks_here: int) -> None:
    """Refuses a root that is not a rank, and arrays that this machine's memory cannot hold."""
    if options.root >= size:
        raise click.UsageError(f"--root {options.root} is not a rank: there are {size}, from 0.")
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if sizes[-1] * ranks_here > memory_bytes:
        raise click.UsageError(
            f"{ranks_here} arrays of {sizes[-1]} bytes exceed this machine's {memory_bytes}. Give a smaller size."
        )


def _run_as_rank(options: _Options, sizes: list[int]) -> None:
    with hcomm.init(hcomm.Config(link=options.link, algorithm=options.algorithm)) as comm:
        _check_fit(options, sizes, comm.size, ranks_here=1)
        settings = {
            "operation": options.operation,
            "ranks": comm.size,
            "dtype": DTYPES[options.datatype],
            **({"reduction": options.op} if options.operation in REDUCING_OPS else {}),
            **({"root": options.root} if options.operation in {*ROOTED_OPS, *UNEVEN} else {}),
            "arrays": "shared" if options.shared else "ordinary",
            "iters": options.iters,
            "warmup_iters": options.warmup_iters,
        }
        prints_table = comm.rank == 0 and not options.json
        if prints_table:
            click.echo(", ".join(f"{name} {value}" for name, value in settings.items()))
            click.echo(_LINE.format("size (B)", "time (us)", "algbw (GB/s)", "busbw (GB/s)", "algorithm", "check"))
        rows = []
        for nbytes in sizes:
            rows.append(_measure(comm, options, nbytes))
            if prints_table:
                click.echo(rows[-1].line())
        if comm.rank == 0 and options.json:
            click.echo(json.dumps({**settings, "results": [dataclasses.asdict(row) for row in rows]}, indent=2))
    if wrong := [str(row.size_bytes) for row in rows if row.check == "failed"]:
        raise click.ClickException(f"{options.operation} gave a wrong result at {', '.join(wrong)} bytes")


def _measure(comm: hcomm.Communicator, options: _Options, nbytes: int) -> _Row:
    op, dtype = options.operation, find_dtype(DTYPES[options.datatype])
    allocate = comm.empty if options.shared else np.empty
    work = Workload(op, nbytes, dtype, comm.rank, comm.size, root=options.root, reduction=options.op, allocate=allocate)
    call = bind(comm, work)
    work.fill(seed=0)
    for _ in range(options.warmup_iters):
        call()
    work.fill(seed=1)  # Whatever the warm-up left in any buffer is now a wrong answer.
    comm.barrier()
    start = time.perf_counter()
    for _ in range(options.iters):
        call()
    mean_s = (time.perf_counter() - start) / options.iters
    comm.barrier()  # Checking must not take a core from a rank that is still being timed.
    is_wrong = bool(options.check) and not work.is_correct()
    slowest_s, any_wrong = comm.all_gather(np.array([mean_s, is_wrong])).max(axis=0).tolist()
    gb_per_s = work.nbytes / slowest_s / 1e9
    return _Row(
        size_bytes=work.nbytes,
        time_us=slowest_s * 1e6,
        algorithm_gb_per_s=gb_per_s,
        bus_gb_per_s=gb_per_s * _bus_factor(op, comm.size),
        algorithm=_algorithm(comm, work),
        check="skipped" if not options.check else "failed" if any_wrong else "success",
    )


def _algorithm(comm: hcomm.Communicator, work: Workload) -> str:
    if work.op == SEND_RECV:
        return "direct"
    return "mesh" if work.is_uneven else comm.explain(work.op, work.part_bytes, work.dtype).algorithm


def bind(comm: hcomm.Communicator, work: Workload) -> Callable[[], object]:
    """The call that carries out `work`, with its arguments settled so that they are not timed."""
    if work.op == Op.BARRIER:
        return comm.barrier
    if work.op == Op.BROADCAST:
        return functools.partial(comm.broadcast, work.input if work.rank == work.root else work.output, root=work.root)
    if work.op == SEND_RECV:
        send = hcomm.Send(work.input, (work.rank + 1) % work.size)
        return functools.partial(comm.batch_send_recv, [send, hcomm.Recv(work.output, (work.rank - 1) % work.size)])
    keywords: dict[str, object] = {}
    if work.output.size and work.output is not work.input:
        keywords["out"] = work.output
    if work.op in REDUCING_OPS:
        keywords["op"] = work.reduction
    if work.op in ROOTED_OPS:
        keywords["root"] = work.root
    name = work.op + "_v" * work.is_uneven
    x: object = work.input if work.input.size else None
    if name == Op.EXCLUSIVE_SCAN:
        name, keywords["exclusive"] = Op.SCAN, True
    if name == "scatter_v" and work.input.size:
        x = np.split(work.input, work.size)
    return functools.partial(getattr(comm, name), x, **keywords)


def _bus_factor(op: str, size: int) -> float:
    """The least share of the array that must pass through the busiest rank's link, one way."""
    if op == Op.ALL_REDUCE:
        return 2 * (size - 1) / size
    return 1.0 if op in (Op.BROADCAST, Op.REDUCE, *SCAN_OPS, SEND_RECV) else (size - 1) / size
