"""The awaitable that a join gives."""

from collections.abc import Generator
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Generic, TypeVar

from hcomm._streams.work import Work

_C = TypeVar("_C", bound=AbstractAsyncContextManager[Any] | None)


class Joining(Generic[_C]):
    """A join that has begun: `await` it, or use it in `async with`."""

    def __init__(self, work: Work[_C]) -> None:
        self._work = work

    def __await__(self) -> Generator[Any, None, _C]:
        return self._work.__await__()

    async def __aenter__(self) -> _C:
        return await self._work

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        comm: AbstractAsyncContextManager[Any] | None = self._work.wait()
        if comm:
            await comm.__aexit__(kind, error, traceback)
