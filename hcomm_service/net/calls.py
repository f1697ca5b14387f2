"""Waiting for gRPC calls, and ending them, without leaking memory.

grpcio's asyncio API frees the buffers of a read or a write only if its task is not cancelled meanwhile. Every lost peer
and every new epoch cancels some. So here the operation has a task of its own, which goes on until the call ends.
It then fails, and `ControlLoop` sees to it that this does not leak either.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, TypeVar

import grpc

T = TypeVar("T")


async def shielded(operation: Awaitable[T]) -> T:
    """Awaits a read or a write. From Python 3.14, `asyncio.shield` would log an error that comes after a cancel."""
    task = asyncio.ensure_future(operation)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    try:
        await asyncio.wait([task])
        return task.result()
    finally:
        del task, operation  # An error's traceback holds this frame, and they hold the error.


def end_call(call: grpc.aio.Call) -> None:
    """Cancels a call, by a private method. `call.cancel()` would also cancel grpcio's task that sends the request."""
    getattr(call, "_cancel", lambda _: call.cancel())("its caller stopped waiting")


async def reply_to(call: "grpc.aio.UnaryUnaryCall[Any, T]") -> T:
    """Use it in place of `await call`."""
    try:
        return await shielded(call)
    finally:
        end_call(call)


async def replies_to(call: "grpc.aio.UnaryStreamCall[Any, T]") -> AsyncGenerator[T, None]:
    """Use it in place of iterating over `call`, and close it before the channel."""
    try:
        reply: Any
        while (reply := await shielded(call.read())) is not grpc.aio.EOF:
            yield reply
    finally:
        end_call(call)
