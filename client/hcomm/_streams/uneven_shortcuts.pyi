from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar, final

from hcomm._ops.jobs import JobWithPreamble, Place

_P = ParamSpec("_P")
_T = TypeVar("_T")

@final
class Preamble: ...

@final
class Shortcut: ...

def blocking(prepare: Callable[Concatenate[Place, _P], JobWithPreamble[_T]]) -> Callable[..., _T]: ...
