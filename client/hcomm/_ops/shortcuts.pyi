from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, final

from hcomm._jobs import Job, Place

_P = ParamSpec("_P")
_T = TypeVar("_T")

@final
class Shortcut: ...

def blocking(prepare: Callable[Concatenate[Place, _P], Job[_T]]) -> Callable[Concatenate[Any, _P], _T]: ...
