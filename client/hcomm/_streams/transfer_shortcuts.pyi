from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from typing_extensions import disjoint_base

from hcomm._ops.jobs import Place
from hcomm._ops.transfers import Batch

_P = ParamSpec("_P")
_T = TypeVar("_T")

@disjoint_base
class KnownDtype: ...

def blocking(prepare: Callable[Concatenate[Place, _P], Batch[_T]]) -> Callable[..., _T]: ...
