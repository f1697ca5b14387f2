"""The ways in which each fault could leave memory behind. `make chaos` checks the sum over many faults."""

import asyncio
import ctypes
import gc
import mmap
import platform
import socket
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from types import SimpleNamespace

import grpc
import numpy as np
import psutil
import pytest

from hcomm_proto import garbage
from hcomm_proto.v1.daemon_pb2 import CollectiveReply
from hcomm_service.frontend.attachments import TransferServer
from hcomm_service.frontend.errors import ClientGoneError
from hcomm_service.frontend.pipes import StreamPipe
from hcomm_service.loop import ControlLoop
from hcomm_service.net.calls import replies_to, reply_to, shielded

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators keep freed pages")

MIB = 1 << 20
METHOD = "/Test/Call"
OPTIONS = [("grpc.max_metadata_size", MIB), ("grpc.enable_http_proxy", 0)]


def private_bytes():
    """From `smaps`, which is exact, unlike the kernel's running count."""
    return sum(each.anonymous for each in psutil.Process().memory_maps())


def release_after_another_thread():
    """Returns how many bytes were released, and whether the blocks that are still in use kept their contents."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    small_bytes, large_bytes = 900, 60_000

    def filled(size_bytes):
        return ctypes.memset(libc.malloc(size_bytes), 7, size_bytes)

    def read_a_burst():
        handed_over, kept = filled(small_bytes), [filled(large_bytes) for _ in range(8)]
        burst = [filled(large_bytes) for _ in range(30)]
        for block in burst + kept[1:4]:
            libc.free(block)
        return handed_over, burst, kept[:1] + kept[4:]

    def resident_bytes(blocks):
        """Of these blocks' own pages, so that what else the process allocates meanwhile does not count."""
        flags, total = ctypes.create_string_buffer(large_bytes // mmap.PAGESIZE), 0
        for block in blocks:
            start = ctypes.c_void_p(block - block % mmap.PAGESIZE)
            assert libc.mincore(start, ctypes.c_size_t(len(flags) * mmap.PAGESIZE), flags) == 0
            total += sum(flag & 1 for flag in flags.raw) * mmap.PAGESIZE
        return total

    libc.free(libc.malloc(16 * MIB))  # After any large array, glibc stops trimming arenas by itself.
    with ThreadPoolExecutor(1) as pool:
        handed_over, burst, kept = pool.submit(read_a_burst).result()
        libc.malloc_trim(0)
        before = resident_bytes(burst)
        for _ in range(7):  # Makes room in this thread's cache.
            libc.malloc(small_bytes)
        libc.free(handed_over)
        garbage.release_free_pages()
        released_bytes = before - resident_bytes(burst)
    return released_bytes, all(ctypes.string_at(block, large_bytes) == b"\7" * large_bytes for block in kept)


def test_pages_that_another_thread_has_freed_are_released_and_no_others(cluster):
    released_bytes, is_intact = cluster.call(release_after_another_thread, fresh=True)
    assert released_bytes > MIB
    assert is_intact


async def growth_bytes(handler, make_call, count):
    """How much this process grows in `count` runs of `make_call(channel)`, with `handler` serving METHOD."""
    server = grpc.aio.server(options=OPTIONS)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", {"Call": handler})])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    levels_bytes = []
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", OPTIONS) as channel:
        for calls in (10, count):
            for _ in range(calls):
                await make_call(channel)
            gc.collect()
            garbage.release_free_pages()
            levels_bytes.append(private_bytes())
    await server.stop(None)
    return levels_bytes[1] - levels_bytes[0]


def run_in_a_loop(function):
    with asyncio.Runner(loop_factory=ControlLoop) as runner:
        return runner.run(function())


async def abandon_calls():
    """Makes calls with 64 KiB of metadata, and cancels each while the server has it."""
    events = asyncio.Queue()

    async def never_answer(request, context):
        try:
            events.put_nowait("began")
            await asyncio.Event().wait()
        finally:
            events.put_nowait("ended")

    async def make_call(channel):
        call = channel.unary_unary(METHOD)(b"", metadata=[("padding", "x" * (MIB // 16))])
        waiting = asyncio.create_task(reply_to(call))
        assert await events.get() == "began"
        waiting.cancel()
        await asyncio.wait([waiting])
        assert waiting.cancelled()
        assert await events.get() == "ended"

    return await growth_bytes(grpc.unary_unary_rpc_method_handler(never_answer), make_call, 200)


def test_a_cancelled_call_ends_at_its_callee_and_leaves_no_buffer(cluster):
    assert cluster.call(run_in_a_loop, abandon_calls, fresh=True) < 5 * MIB


async def abandon_requests_to_a_silent_callee():
    """Each write is still waiting when its call is cancelled, and then fails."""

    async def make_call(_):
        with socket.create_server(("127.0.0.1", 0)) as silent:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{silent.getsockname()[1]}", OPTIONS) as channel:
                call = channel.unary_stream(METHOD)(b"", metadata=[("padding", "x" * MIB)])
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(anext(replies_to(call)), 0.02)

    return await growth_bytes(None, make_call, 20)


def test_a_request_that_cannot_be_written_is_freed(cluster):
    assert cluster.call(run_in_a_loop, abandon_requests_to_a_silent_callee, fresh=True) < 5 * MIB


async def fail_a_write():
    async def write(message):
        raise grpc.aio.UsageError

    gc.disable()
    message = np.zeros(1)
    is_kept = weakref.ref(message)
    with suppress(grpc.aio.UsageError):
        await shielded(write(message))
    del message
    await asyncio.sleep(0)
    return is_kept() is not None


def test_a_failed_write_is_freed_without_a_collection(cluster):
    assert not cluster.call(run_in_a_loop, fail_a_write, fresh=True)


async def reply_to_clients_that_have_gone():
    pipes = asyncio.Queue()

    async def serve(requests, context):
        with closing(StreamPipe(context)) as pipe:
            await context.write(CollectiveReply())
            pipes.put_nowait(pipe)
            await asyncio.Event().wait()

    async def make_call(channel):
        call = channel.stream_stream(METHOD)()
        await call.read()
        call.cancel()
        await asyncio.sleep(0.01)  # For the server to end the call.
        await asyncio.to_thread((await pipes.get()).send, CollectiveReply(data=b"x" * MIB))

    handler = grpc.stream_stream_rpc_method_handler(serve, response_serializer=CollectiveReply.SerializeToString)
    return await growth_bytes(handler, make_call, 20)


async def stop_receiving_as_requests_come():
    events = asyncio.Queue()

    async def serve(requests, context):
        pipe = StreamPipe(context)
        receiving = asyncio.create_task(asyncio.to_thread(pipe.receive, CollectiveReply))
        await asyncio.sleep(0.01)  # For the read to begin.
        pipe.stop_receiving()
        events.put_nowait(await receiving)
        await asyncio.sleep(0.02)  # For the request to arrive.
        pipe.close()

    async def make_call(channel):
        call = channel.stream_stream(METHOD)()
        assert await events.get() is None
        with suppress(asyncio.InvalidStateError, grpc.RpcError):  # On a busy machine, the call may end first.
            await call.write(b"x" * MIB)
        await call.code()

    return await growth_bytes(grpc.stream_stream_rpc_method_handler(serve), make_call, 20)


@pytest.mark.parametrize("function", [reply_to_clients_that_have_gone, stop_receiving_as_requests_come])
def test_the_last_message_of_a_client_on_tcp_is_freed(cluster, function):
    assert cluster.call(run_in_a_loop, function, fresh=True) < 5 * MIB


def ask_twice_after_the_client_has_gone():
    server = TransferServer(None, SimpleNamespace(receive=lambda _: None, send=lambda _: None), None)
    server.serve()
    for ask in (server.fetch, server.store):
        with pytest.raises(ClientGoneError):
            ask(1, 0, np.zeros(8, np.uint8))


def test_no_transfer_waits_for_a_client_that_has_gone(cluster):
    cluster.call(ask_twice_after_the_client_has_gone)
