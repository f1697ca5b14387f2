"""hcomm as a process group for torch 2.13, where a backend cannot be written in Python.

It supplies what later versions supply themselves: the overloads of the methods, and the group's attributes. The
parameters have torch's names, since callers may use them.
"""

import datetime
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from hcomm._communicator import Communicator
from hcomm.torch._calls import Calls
from hcomm.torch._work import Work
from hcomm_torch_plugin import BACKEND_NAME

# The parameters of each method's long form, which `Calls` takes, and the class of its options.
_LONG_FORMS = {
    "allreduce": ("tensors", c10d.AllreduceOptions),
    "allreduce_coalesced": ("tensors", c10d.AllreduceCoalescedOptions),
    "reduce": ("tensors", c10d.ReduceOptions),
    "broadcast": ("tensors", c10d.BroadcastOptions),
    "barrier": ("", c10d.BarrierOptions),
    "allgather": ("output_tensors input_tensors", c10d.AllgatherOptions),
    "allgather_coalesced": ("output_lists input_list", c10d.AllgatherOptions),
    "all_gather_single": ("output input", c10d.AllgatherOptions),
    "all_gather_single_coalesced": ("outputs inputs", c10d.AllgatherOptions),
    "gather": ("output_tensors input_tensors", c10d.GatherOptions),
    "scatter": ("output_tensors input_tensors", c10d.ScatterOptions),
    "reduce_scatter": ("output_tensors input_tensors", c10d.ReduceScatterOptions),
    "reduce_scatter_single": ("outputTensor inputTensor", c10d.ReduceScatterOptions),
    "reduce_scatter_single_coalesced": ("outputs inputs", c10d.ReduceScatterOptions),
    "alltoall": ("output_tensors input_tensors", c10d.AllToAllOptions),
    "all_to_all_single": ("output input output_split_sizes input_split_sizes", c10d.AllToAllOptions),
}
_OLD_NAMES = {
    "_allgather_base": "all_gather_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "_reduce_scatter_base": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
}
# The parameters of the short forms. They have one tensor, or one list, where the long form has a list of those.
_SHORT_FORMS = {
    "allreduce": ["tensor op timeout", "tensors op timeout"],
    "reduce": ["tensor root op timeout"],
    "broadcast": ["tensor root timeout"],
    "barrier": ["timeout"],
    "allgather": ["output_tensors input_tensor timeout"],
    "gather": ["output_tensors input_tensor root timeout"],
    "scatter": ["output_tensor input_tensors root timeout"],
    "reduce_scatter": ["output input op timeout"],
    "all_to_all_single": ["output input output_split_sizes input_split_sizes timeout"],
}
_OPTIONS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}
_TENSOR_NAMES = ("tensor", "input_tensor", "output_tensor", "output")


class ProcessGroup(c10d.ProcessGroup):  # type: ignore[misc]
    """torch calls its methods by name, from Python and from C++. Those of `_LONG_FORMS` are added below."""

    def __init__(self, store: Any, comm: Communicator) -> None:
        super().__init__(comm.rank, comm.size)
        self.calls, self._store = Calls(comm), store
        self._name = self._description = ""

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device("cpu")]

    def _get_backend(self, device: Any) -> "ProcessGroup":
        if torch.device(device).type != "cpu":
            raise RuntimeError(f"No backend type associated with device type {torch.device(device).type}")
        return self

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return BACKEND_NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self.calls.set_timeout(timeout)

    def shutdown(self) -> None:
        self.calls.shutdown()

    def abort(self) -> None:
        self.calls.abort()

    def monitored_barrier(self, timeout: datetime.timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self.barrier(timeout).wait()

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Work:
        return self.calls.send(tensors, dstRank, tag)

    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> Work:
        return self.calls.recv(tensors, srcRank, tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
        return self.calls.recv_anysource(tensors, tag)


def _overloaded(name: str) -> Callable[..., Work]:
    call: Callable[..., Work] = getattr(Calls, name)
    options_type = _LONG_FORMS[name][1]

    def method(self: ProcessGroup, /, *args: Any, **kwargs: Any) -> Work:
        if args and type(args[-1]) is options_type and not kwargs:
            return call(self.calls, *args)
        return call(self.calls, *_long_arguments(name, args, kwargs))

    return method


def _long_arguments(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Finds the form that the arguments fit, and gives those of the long form, with the options last."""
    long_form, options_type = _LONG_FORMS[name]
    for form in _SHORT_FORMS.get(name, []):
        if (given := _bound(form, args, kwargs)) is not None and _fits_short_form(given, options_type):
            options = options_type()
            for parameter, attribute in _OPTIONS.items():
                if (value := given.pop(parameter, None)) is not None:
                    setattr(options, attribute, value)
            is_nested = name != "all_to_all_single" and "tensors" not in given
            return [*([value] if is_nested else value for value in given.values()), options]
    if (given := _bound(f"{long_form} opts", args, kwargs)) is not None:
        options = given.pop("opts", None) or options_type()
        if type(options) is options_type:
            return [*given.values(), options]
    raise TypeError(f"{name}() takes ({'), or ('.join([f'{long_form} opts', *_SHORT_FORMS.get(name, [])])})")


def _bound(form: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments by name, in the form's order. None if one is missing, unknown or given twice."""
    parameters = form.split()
    given = dict(zip(parameters, args, strict=False)) | kwargs
    required = set(parameters) - {"op", "timeout", "opts"}
    if len(given) != len(args) + len(kwargs) or not required <= given.keys() <= set(parameters):
        return None
    return {parameter: given[parameter] for parameter in parameters if parameter in given}


def _fits_short_form(given: dict[str, Any], options_type: type) -> bool:
    has_options = any(type(value) is options_type for value in given.values())
    return not has_options and all(torch.is_tensor(given[name]) for name in _TENSOR_NAMES if name in given)


for _alias, _name in ({name: name for name in _LONG_FORMS} | _OLD_NAMES).items():
    setattr(ProcessGroup, _alias, _overloaded(_name))
