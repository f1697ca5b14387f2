"""The awaitable that a join gives."""

from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, TypeVar

from hcomm._streams.work import Work, future_of

_C = TypeVar("_C", bound=AbstractAsyncContextManager[Any] | None)


class Joining(Work[_C]):
    """A join that has begun: a `Work` that can also be used in `async with`."""

    def __init__(self, work: Work[_C]) -> None:
        super().__init__(future_of(work))

    async def __aenter__(self) -> _C:
        return await self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        comm: AbstractAsyncContextManager[Any] | None = self.wait()
        if comm:
            await comm.__aexit__(kind, error, traceback)
