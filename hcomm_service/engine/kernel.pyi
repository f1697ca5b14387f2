from collections.abc import Iterable
from typing import Self

from _typeshed import ReadableBuffer, WriteableBuffer
from typing_extensions import disjoint_base

def instruction_sets() -> list[str]: ...

@disjoint_base
class Kernel:
    def __new__(cls, dtype_name: str, reduction: str, instruction_set: str | None = None) -> Self: ...
    @property
    def dtype_name(self) -> str: ...
    @property
    def reduction(self) -> str: ...
    @property
    def instruction_set(self) -> str: ...
    def reduce_buffers(
        self,
        target: WriteableBuffer,
        sources: Iterable[ReadableBuffer],
        *,
        second_target: WriteableBuffer | None = None,
        streams_second: bool = False,
    ) -> None: ...
    def average_buffers(
        self,
        target: WriteableBuffer,
        sources: Iterable[ReadableBuffer],
        is_scaled: Iterable[bool],
        rank_count: int,
        *,
        is_last: bool,
        second_target: WriteableBuffer | None = None,
        streams_second: bool = False,
    ) -> bool: ...
