"""The "hcomm" backend of `torch.distributed`, for CPU tensors, and recovery for its groups.

torch finds the backend by itself, so a program needs to import this package only for the functions below. It may import
the rest of `hcomm`, and is the only part of it that needs torch.
"""

import hcomm_torch_plugin
from hcomm.torch._recovery import communicator, grow, join, shrink

__all__ = ["communicator", "grow", "join", "shrink"]

hcomm_torch_plugin.register()  # In case torch has been told not to load its plugins.
