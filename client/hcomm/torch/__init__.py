"""The "hcomm" backend of `torch.distributed`, for CPU tensors.

Importing this package registers the backend, so that `torch.distributed.init_process_group("hcomm")` works. It has no
public names. `_group` has the process group, `_tensors` views tensors as arrays, `_jobs` has what only torch's calls
need, and `_work` has the handle that a call returns. It may import the rest of `hcomm`, and is the only part of it that
needs torch.
"""

import torch.distributed

from hcomm.torch import _group

__all__: list[str] = []

torch.distributed.Backend.register_backend(_group.BACKEND_NAME, _group.create, extended_api=True, devices=["cpu"])
