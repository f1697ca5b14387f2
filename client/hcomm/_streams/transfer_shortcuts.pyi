from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, TypeVar

from typing_extensions import disjoint_base

from hcomm._ops.jobs import Place
from hcomm._ops.transfers import Batch
from hcomm._streams.runner import Runner
from hcomm_proto.collective.parts import OBJECT_DTYPE as OBJECT_DTYPE
from hcomm_service.engine.p2p import transfer_lane

_P = ParamSpec("_P")
_T = TypeVar("_T")

@disjoint_base
class KnownDtype: ...

@disjoint_base
class StartedTransfer(transfer_lane.Batch):
    def done(self) -> bool: ...
    def result(self) -> int | None: ...
    def future(self) -> Future[int | None]: ...

def start(
    runner: Runner, is_send: bool, array: Any, peer: int | None, tag: int, timeout: float | None
) -> StartedTransfer | None: ...
def blocking_object(prepare: Callable[Concatenate[Place, _P], Batch[_T]]) -> Callable[..., _T]: ...
def blocking(prepare: Callable[Concatenate[Place, _P], Batch[_T]]) -> Callable[..., _T]: ...
