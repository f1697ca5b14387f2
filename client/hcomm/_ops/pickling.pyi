from collections.abc import Sequence
from typing import Any

from typing_extensions import CapsuleType

__pyx_capi__: dict[str, CapsuleType]

def pickled(obj: Any, name: str) -> bytes | list[bytes | memoryview]: ...
def unpickled(data: Any, apart: Sequence[Any] | None, sender: int) -> Any: ...
