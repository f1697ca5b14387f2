"""What hcomm must know of `DistributedDataParallel`, so that a program can go on after a failure in a step."""

import gc
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def is_reducing(caller: FrameType | None) -> bool:
    """Whether a call comes from a wrapper during a backward pass: straight from its C++, or through a hook."""
    if torch._C._current_graph_task_id() == -1:  # noqa: SLF001
        return False  # No backward pass is running, so the stack need not be walked.
    hook = None
    while caller and caller.f_code.co_name != "_engine_run_backward":
        hook, caller = caller, caller.f_back
    return caller is not None and (hook is None or dist.GradBucket in map(type, hook.f_locals.values()))


def abandon_steps(group: Any) -> None:
    """Ends the unfinished step of each wrapper that uses `group`; or any group, if that is the default one.

    Such a wrapper still waits for gradients, and would fail the next backward pass through its parameters. The program
    cannot be relied on to free it, since the error's traceback holds it too. torch keeps no list of wrappers.
    """
    groups = dist.distributed_c10d._world.pg_map if group is dist.group.WORLD else [group]  # noqa: SLF001
    for holder in gc.get_referrers(*groups):
        # Which of an object and its dictionary holds its attributes depends on Python's version.
        attributes = vars(holder) if issubclass(type(holder), DistributedDataParallel) else holder
        if type(attributes) is dict and isinstance(reducer := attributes.get("reducer"), dist.Reducer):
            reducer._reset_state()  # noqa: SLF001
