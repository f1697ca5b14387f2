"""The one timing loop, which runs in every rank of every library.

A turn starts from new values and ends with a check of every bit of the result; neither is timed. In between, the calls
run back to back with no pause. The clock is read once after each sample, which is one call, or several if they are so
short that reading the clock would show. So the samples add up to the whole of the turn's wall time.
"""

import functools
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

from benchmarks import arrays, libraries
from benchmarks.contenders import Cell, Contender

# Takes the `x` of each call in each sample. Gives the clock before the first sample, and after each.
Loop = Callable[[Sequence[Sequence[Any]]], list[float]]

_LOOP_SOURCE = """
def loop(samples, clock, {names}):
    stamps_s = [clock()]
    for sample in samples:
        for x in sample:
            {statement}
        stamps_s.append(clock())
    return stamps_s
"""

# Arrays are kept from turn to turn, since mapping the pages of a large one takes longer than a call.
_kept_arrays: dict[Cell, arrays.Arrays] = {}


@dataclass
class Turn:
    """What one rank measured."""

    times_s: Sequence[float]  # For each sample, the time of one call.
    cpu_s: float = 0.0  # Of all its threads, and of its daemon.
    correct: bool = True
    calls_per_sample: int = 1


def take_turn(
    contender: Contender, cell: Cell, warmup_calls: int, samples: int, seed: int, calls_per_sample: int = 1
) -> Turn:
    library = libraries.joined(contender)
    if cell not in _kept_arrays:
        _kept_arrays[cell] = arrays.for_cell(library, cell)
    data = _kept_arrays[cell]
    loop = compile_loop(library, cell.op, data.names)
    inputs = data.fill(seed, warmup_calls + samples * calls_per_sample)
    first_timed = len(inputs) - samples * calls_per_sample
    warmup = inputs[:first_timed]
    timed = [inputs[start : start + calls_per_sample] for start in range(first_timed, len(inputs), calls_per_sample)]
    own_processes()  # Finding the daemon is slow the first time, and must not hold a rank back after the barrier.
    library.barrier()
    loop([warmup])
    cpu_start_s = _cpu_s()
    stamps_s = loop(timed)
    cpu_s = _cpu_s() - cpu_start_s
    library.barrier()  # Checking must not take a core from a rank that is still being timed.
    return Turn(np.diff(stamps_s) / calls_per_sample, cpu_s, data.is_correct(), calls_per_sample)


def free_arrays(_: Contender) -> None:
    _kept_arrays.clear()


def compile_loop(library: libraries.Library, op: str, names: libraries.Names) -> Loop:
    """Every name in the library's statement is a local variable of the loop."""
    statement, own_names = library.statement(op, names)
    names = names | own_names
    loop = _compiled(_LOOP_SOURCE.format(names=", ".join(names), statement=statement))
    return functools.partial(loop, clock=time.perf_counter, **names)


@functools.cache
def _compiled(source: str) -> Callable[..., list[float]]:
    scope: dict[str, Any] = {}
    exec(source, scope)
    return scope["loop"]


@functools.cache
def own_processes() -> list[psutil.Process]:
    """This rank, and then its daemon if the launcher started one."""
    rank = psutil.Process()
    if "HCOMM_DAEMON" not in os.environ:
        return [rank]
    socket_path = os.environ["HCOMM_DAEMON"].removeprefix("unix:")
    return [rank, next(sibling for sibling in rank.parent().children() if socket_path in sibling.cmdline())]


def _cpu_s() -> float:
    return sum(cpu_s_of(process.pid) for process in own_processes())


def cpu_s_of(pid: int) -> float:
    # The id is what clock_getcpuclockid gives on Linux. psutil's figures come in ticks of 10 ms.
    return time.clock_gettime(~pid << 3 | 2)
