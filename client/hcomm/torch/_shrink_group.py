"""Has `torch.distributed.shrink_group` give hcomm's own kind of process group.

torch marks every shrunk group on the CPU as Gloo's. `DistributedDataParallel` then takes the backend for Gloo's C++
class, reads memory that is not there, and can crash. torch offers no hook for it, so one of its functions is wrapped.
"""

import functools
from typing import Any

from torch.distributed import distributed_c10d

from hcomm.torch._backend import Backend, ProcessGroup


@functools.cache
def install() -> None:
    create_torchs_group = distributed_c10d._create_shrunk_process_group  # noqa: SLF001

    def create_group(backend: Any, *args: Any, **kwargs: Any) -> Any:
        torchs = create_torchs_group(backend, *args, **kwargs)
        if not isinstance(backend, Backend):
            return torchs
        world = distributed_c10d._world  # noqa: SLF001
        world.pg_backend_config.pop(torchs, None)
        # After the default group, torch would number groups from 0 again. Its communicator still has that name.
        world.group_count = max(world.group_count, 1)
        group = ProcessGroup(torchs.get_group_store(), backend)
        group._set_group_name(torchs.group_name)  # noqa: SLF001
        group._set_group_desc(torchs.group_desc)  # noqa: SLF001
        return group

    distributed_c10d._create_shrunk_process_group = create_group  # noqa: SLF001
