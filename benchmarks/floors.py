"""Bare loops, with no checks and no framing: what bounds the cells in which hcomm is closest to a peer, or behind."""

import ctypes
import multiprocessing
import socket
import statistics
import time
from collections.abc import Callable

import numpy as np

from hcomm_proto.regions import Region
from hcomm_service.engine.plan import CHUNK_BYTES_MAX

_libc = ctypes.PyDLL(None)
_LINE_BYTES = 128


def median_us(size: int, calls: int, make_call: Callable[[int], Callable[[], None]]) -> float:
    """Of the slowest of `size` processes."""
    context = multiprocessing.get_context("fork")
    medians_s, start = context.Array("d", size), context.Barrier(size)

    def run(rank: int) -> None:
        call, times_s = make_call(rank), []
        start.wait()
        for _ in range(calls):
            start_s = time.perf_counter()
            call()
            times_s.append(time.perf_counter() - start_s)
        medians_s[rank] = statistics.median(times_s)

    processes = [context.Process(target=run, args=(rank,), daemon=True) for rank in range(size)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
        if process.exitcode != 0:
            raise RuntimeError("a bare loop failed")
    return max(medians_s) * 1e6


def swap_and_add_us() -> float:
    """Two processes exchange 8 bytes through shared memory and a semaphore each, and add them with NumPy."""
    memory = Region.create(6 * _LINE_BYTES)
    lines = memory.as_array().view(np.float32).reshape(6, -1)[:, :2]
    semaphores = [ctypes.byref(ctypes.c_char.from_address(memory.address + rank * _LINE_BYTES)) for rank in range(2)]
    for semaphore in semaphores:
        _libc.sem_init(semaphore, 1, 0)

    def make_call(rank: int) -> Callable[[], None]:
        x, ours, theirs = np.zeros(2, np.float32), list(lines[2 + rank :: 2]), list(lines[3 - rank :: 2])
        post, try_take, filled, awaited = _libc.sem_post, _libc.sem_trywait, semaphores[rank], semaphores[1 - rank]

        def call() -> None:
            ours[0][...] = x
            post(filled)
            while try_take(awaited):
                pass
            np.add(x, theirs[0], out=x)
            ours.reverse()
            theirs.reverse()

        return call

    return median_us(2, 50_000, make_call)


def add_and_copy_us(nbytes: int) -> float:
    """Each of two processes adds half of the other's shared array to its own and copies the rest, never waiting."""
    arrays = [Region.create(nbytes).as_array().view(np.float32).reshape(-1, 2, CHUNK_BYTES_MAX // 4) for _ in range(2)]

    def make_call(rank: int) -> Callable[[], None]:
        def call() -> None:
            for ours, theirs in zip(arrays[rank], arrays[1 - rank], strict=True):
                np.add(ours[rank], theirs[rank], out=ours[rank])
                ours[1 - rank] = theirs[1 - rank]

        return call

    return median_us(2, 300, make_call)


def socket_lap_us(size: int, nbytes: int) -> float:
    """A message goes once round `size` processes, over blocking TCP sockets."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        pairs = [(socket.create_connection(server.getsockname()), server.accept()[0]) for _ in range(size)]

    def make_call(rank: int) -> Callable[[], None]:
        x, out, onward, inward = (
            np.ones(nbytes, np.uint8),
            np.ones(nbytes, np.uint8),
            pairs[rank][0],
            pairs[rank - 1][1],
        )
        onward.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def call() -> None:
            if rank == 0:
                onward.sendall(x)
            inward.recv_into(out, 0, socket.MSG_WAITALL)
            if rank:
                onward.sendall(x)

        return call

    try:
        return median_us(size, min((1 << 29) // nbytes, 3000), make_call)
    finally:
        for end in (end for pair in pairs for end in pair):
            end.close()
