"""hcomm as a torch `Backend`, and the process group around it. Both need torch 2.14 or later."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from hcomm._communicator import Communicator
from hcomm.torch import _ddp
from hcomm.torch._calls import Calls
from hcomm.torch._errors import raising_for_torch
from hcomm.torch._work import Work
from hcomm_proto.errors import PeerLostError, name_ranks
from hcomm_torch_plugin import BACKEND_NAME

# The calls that a backend and a group both have.
_CALLS = [name for name in vars(Calls) if not name.startswith("_") and name != "monitored_barrier"]
_count_dispatch_modes = torch._C._len_torch_dispatch_stack  # noqa: SLF001
_without_dispatch_on = torch._C._ExcludeDispatchKeyGuard  # noqa: SLF001
_keys, _Key = torch._C.DispatchKeySet, torch._C.DispatchKey  # noqa: SLF001
_LAZY_VIEWS = _keys(_Key.Conjugate) | _keys(_Key.Negative)

# Its `work` is what the backend last returned to this thread, during a call of a `ProcessGroup`.
_latest = threading.local()


class Backend(c10d.Backend):  # type: ignore[misc]
    """Passes the calls that torch dispatches to it on to `calls`."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm.rank, comm.size)
        self.calls = Calls(comm)
        for name in ("monitored_barrier", "set_timeout", "shutdown", "abort"):
            setattr(self, name, getattr(self.calls, name))
        for name in _CALLS:
            setattr(self, name, _noting_work(getattr(self.calls, name)))

    def getBackendName(self) -> str:
        return BACKEND_NAME

    # torch 2.14 crashes the process when it reads one of these from a backend that does not override it.
    supports_coalescing = supports_splitting = supports_time_estimate = property(lambda _: False)
    supports_reconfigure = supports_window = property(lambda _: False)

    @property
    def options(self) -> Any:
        raise RuntimeError("hcomm's backend has none of torch's options; see hcomm.torch.communicator")

    @property
    def supports_shrinking(self) -> bool:
        return True

    def shrink(self, ranks_to_exclude: Sequence[int], shrink_flags: int = 0, opts_override: Any = None) -> "Backend":
        """For `torch.distributed.shrink_group`, which assumes that every rank that it did not name goes on."""
        for group in torch.distributed.distributed_c10d._world.pg_map:  # noqa: SLF001
            if any(group._get_backend(device) is self for device in group._device_types):  # noqa: SLF001
                _ddp.abandon_steps(group)
        with raising_for_torch():
            comm = self.calls.comm.shrink(exclude=ranks_to_exclude, timeout=self.calls.timeout_s)
            if lost := sorted(set(range(self.size())) - {*ranks_to_exclude, *comm.previous_ranks}):
                comm.destroy()
                raise PeerLostError(
                    f"shrink_group was not told to exclude {name_ranks(lost)}, lost too, so the group is closed; "
                    "hcomm.torch.shrink finds the lost ranks by itself",
                    lost,
                )
            successor = Backend(comm)
        successor.calls.timeout_s, successor.calls.store = self.calls.timeout_s, self.calls.store
        return successor


class ProcessGroup(c10d.ProcessGroup):  # type: ignore[misc]
    """A group whose only backend is hcomm. It differs from torch's own in three ways.

    It returns hcomm's `Work`, and not torch's wrapper of it. The wrapper has no `exception`, and in torch 2.14 it never
    says that it is complete, or who sent a message.

    It lets lazy conjugates and negations reach the backend. torch would pass on copies, and so lose the results.

    And it hands plain blocking all-reduces, sends and receives straight to the backend, since torch's dispatch takes
    longer than a small one does.
    """

    def __init__(self, store: Any, backend: Backend) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self.calls, self._backend = backend.calls, backend
        # torch's check for NaNs, like a dispatch mode, sees only the calls that torch dispatches.
        self._must_dispatch = (lambda: 1) if os.environ.get("TORCH_DIST_NAN_CHECK") == "1" else _count_dispatch_modes
        self._register_backend(torch.device("cpu"), self.BackendType.CUSTOM, backend)
        self._set_default_backend(self.BackendType.CUSTOM)

    def getBackendName(self) -> str:
        return BACKEND_NAME

    def allreduce(self, /, *args: Any, **kwargs: Any) -> Any:
        is_long_form = len(args) == 2 and type(args[0]) is list and type(args[1]) is c10d.AllreduceOptions
        if is_long_form and not self._must_dispatch() and (work := self.calls.all_reduce_plainly(*args)):
            return work
        return _dispatched["allreduce"](self, *args, **kwargs)

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Any:
        work = None if self._must_dispatch() else self.calls.transfer_plainly(True, tensors, dstRank, tag)
        return work or _dispatched["send"](self, tensors, dstRank, tag)

    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> Any:
        work = None if self._must_dispatch() else self.calls.transfer_plainly(False, tensors, srcRank, tag)
        return work or _dispatched["recv"](self, tensors, srcRank, tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Any:
        return _dispatched["recv_anysource"](self, tensors, tag)


def _noting_work(call: Callable[..., Work]) -> Callable[..., Work]:
    def noting(*args: Any) -> Work:
        work = call(*args)
        if hasattr(_latest, "work"):
            _latest.work = work
        return work

    return noting


def _dispatching(name: str) -> Callable[..., Any]:
    """torch's method of that name, with all its overloads, but returning the backend's own `Work`."""
    torchs_method = getattr(c10d.ProcessGroup, name)

    def method(self: ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
        _latest.work = None
        try:
            with _without_dispatch_on(_LAZY_VIEWS):
                wrapper = torchs_method(self, *args, **kwargs)
            return getattr(_latest, "work", None) or wrapper
        finally:
            vars(_latest).clear()

    # torch's method would call this override again, unless it finds that a function of the same name has called it.
    method.__code__ = method.__code__.replace(co_name=name)
    return method


_dispatched = {name: _dispatching(name) for name in _CALLS if hasattr(c10d.ProcessGroup, name)}
for _name in _dispatched.keys() - vars(ProcessGroup).keys():
    setattr(ProcessGroup, _name, _dispatched[_name])
