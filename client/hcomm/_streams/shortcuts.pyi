from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar, final

from hcomm._ops.jobs import Job, Place

_P = ParamSpec("_P")
_T = TypeVar("_T")

SHORTCUTS_MAX: int

@final
class Shortcut: ...

def blocking(prepare: Callable[Concatenate[Place, _P], Job[_T]]) -> Callable[..., _T]: ...
