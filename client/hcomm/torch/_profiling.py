"""Shows calls in torch's profiler."""

from contextlib import AbstractContextManager, nullcontext

import torch

is_profiling = torch.autograd._profiler_enabled  # noqa: SLF001


def profiled(name: str) -> AbstractContextManager[object]:
    """A range in the profile, if one is being taken.

    It must end on the thread that began it, and never with a call in the background. torch writes to freed memory if
    another thread ends a range after the profile has stopped.
    """
    context: AbstractContextManager[object]
    context = torch.profiler.record_function(f"hcomm:{name}") if is_profiling() else nullcontext()
    return context
