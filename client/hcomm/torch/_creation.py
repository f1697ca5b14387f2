"""Makes what torch asks for when a program names the backend: a communicator, and a backend or group around it."""

import dataclasses
import sys
import traceback
import warnings
from contextvars import ContextVar
from typing import Any

import torch.distributed as dist

from hcomm._communicator import Communicator
from hcomm._init import api, torch_store
from hcomm.torch import _backend, _group, _shrink_group
from hcomm.torch._errors import raising_for_torch
from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import NotSupportedError
from hcomm_torch_plugin import BACKEND_NAME

_HAS_PYTHON_BACKENDS = hasattr(dist.distributed_c10d._DistributedBackendOptions, "process_group")  # noqa: SLF001

# Recovery puts a communicator here, for the group that it is about to have torch make.
adopted: ContextVar[Communicator | None] = ContextVar("adopted", default=None)


def create(options: Any, config: Any) -> Any:
    """torch calls it on every rank of a new group, with the user's `pg_options` as `config`."""
    with raising_for_torch():
        others = _other_backends()
        if others and _HAS_PYTHON_BACKENDS and dist.get_debug_level() == dist.DebugLevel.DETAIL:
            raise NotSupportedError(
                f"with TORCH_DISTRIBUTED_DEBUG=DETAIL, torch cannot put hcomm in one group with {' or '.join(others)}; "
                "use INFO, or make a second group. hcomm always checks that the ranks' calls match"
            )
        comm = adopted.get() or _join(options, config)
        if _HAS_PYTHON_BACKENDS:
            _shrink_group.install()
            backend = _backend.Backend(comm)
            return backend if others else _backend.ProcessGroup(options.process_group.get_group_store(), backend)
        if others:
            warnings.warn(
                f"before torch 2.14, hcomm cannot share a group, so this one has no {' or '.join(others)}; "
                "upgrade torch, or make a second group",
                RuntimeWarning,
                stacklevel=2,
            )
        return _group.ProcessGroup(options.store, comm)


def _join(options: Any, config: Any) -> Communicator:
    timeout_s, rank, size = options.timeout.total_seconds(), options.group_rank, options.group_size
    if isinstance(config, dist.ProcessGroupGloo._Options.__base__):  # noqa: SLF001
        config = None  # They are for another of the group's backends.
    settings = dataclasses.replace(
        Settings.resolve(config), name=f"torch-{options.group_id}"[:100], connect_timeout=timeout_s, timeout=timeout_s
    ).updated(config)
    root_host = torch_store.root_host(options.store, rank, size, settings)
    return torch_store.join(
        options.store, "root", rank, root_host, settings, lambda root: api.join(root, rank, size, settings)
    )


def _other_backends() -> list[str]:
    """The new group's other backends, as in "cpu:hcomm,cuda:nccl". torch drops them if it is given a whole group.

    Only the function of torch's that is calling us knows them. If that cannot be found, we assume that there are some.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):  # noqa: SLF001
        if frame.f_code.co_name == "_new_process_group_helper" and (config := frame.f_locals.get("backend_config")):
            return sorted(set(config.get_device_backend_map().values()) - {BACKEND_NAME})
    return ["other backend"]
