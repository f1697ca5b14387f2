"""Shrinking and growing a torch process group.

The communicator does the agreeing. Then torch is made to replace the group with a new one, around the successor.
"""

import datetime
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _new_process_group_helper, _world

import hcomm
from hcomm._communicator import Communicator, state_of
from hcomm._recovery.reconfiguration import checked_exclusions
from hcomm.torch import _creation, _ddp
from hcomm.torch._calls import Calls
from hcomm.torch._errors import raising_for_torch
from hcomm.torch._store import Store
from hcomm_proto.config.settings import Config, checked_timeout
from hcomm_proto.errors import HcommError, InvalidArgumentError
from hcomm_proto.net.address import Address
from hcomm_proto.root_info import RootInfo
from hcomm_torch_plugin import BACKEND_NAME

_NOTICE_DTYPE = "S1024"


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """Gives the communicator under a process group, for its `root_info`, `previous_ranks` or `describe`.

    Its calls share the group's order. Shrink and grow it only with the functions of this module.

    Args:
        group: The group. None is the default one.

    Returns:
        The communicator.

    Raises:
        InvalidArgumentError: This process has no such group, or the group does not use hcomm.
    """
    with raising_for_torch():
        return _calls_of(group).comm


def shrink(
    group: dist.ProcessGroup | None = None, *, exclude: Iterable[int] = (), timeout: float | None = None
) -> dist.ProcessGroup:
    """Goes on without the ranks that were lost, as `Communicator.shrink` does. Every survivor calls it.

    Shrinking the default group renumbers the ranks, so it first aborts every other group.

    Args:
        group: The group, which is destroyed. None is the default one.
        exclude: Ranks to leave out, by their number in the group. The survivor of two must name the other.
        timeout: Seconds to wait for a live rank before it is left out. None is the group's timeout.

    Returns:
        The survivors' group. If `group` was the default one, so is this.

    Raises:
        PeerLostError: There is no majority, and the call may be repeated; or this rank was left out.
        InvalidArgumentError: `group` is not a current hcomm group, or `exclude` names this rank or one that it lacks.
    """
    with raising_for_torch():
        calls, group = _calls_of(group), group or dist.group.WORLD
        ranks, timeout_s = checked_exclusions(exclude, calls.place.size), checked_timeout(timeout) or calls.timeout_s
        if calls.place.rank in ranks:  # The communicator would refuse it too, but only after the other groups are gone.
            raise InvalidArgumentError(f"rank {calls.place.rank} excludes itself; to leave, call destroy_process_group")
        _ddp.abandon_steps(group)
        if group is dist.group.WORLD:
            # First, since a survivor may be waiting for this rank in one of them, and would never come to shrink.
            for other in _world.pg_map.keys() - {group}:
                other.abort()
                dist.destroy_process_group(other)
        return _replace(group, calls, calls.comm.shrink(exclude=ranks, timeout=timeout_s))


def grow(
    count: int | None = None, group: dist.ProcessGroup | None = None, *, timeout: float | None = None
) -> dist.ProcessGroup:
    """Admits processes that are waiting in `hcomm.torch.join`, as `Communicator.grow` does. Every rank calls it.

    If the default group gains ranks, every other group is destroyed.

    Args:
        count: How many to wait for and admit. None admits whoever is waiting now.
        group: The group. None is the default one.
        timeout: Seconds to wait for `count` of them. None is the group's timeout.

    Returns:
        A group with the new ranks last, which replaces `group`; or `group` itself, if nobody was waiting.

    Raises:
        CommTimeoutError: Too few came in time. The group goes on as it was.
    """
    with raising_for_torch():
        calls, group = _calls_of(group), group or dist.group.WORLD
        successor = calls.comm.grow(count, timeout=calls.timeout_s if timeout is None else timeout)
        return group if successor is calls.comm else _replace(group, calls, successor)


def join(root_info: RootInfo | str, config: Config | None = None) -> dist.ProcessGroup:
    """Joins a running group as a new rank, once its members call `hcomm.torch.grow`.

    Call it in place of `init_process_group`.

    Args:
        root_info: A member's `hcomm.torch.communicator().root_info`, or its `str`.
        config: Settings, as for `hcomm.join`. Calls take the members' timeout, unless it sets one.

    Returns:
        This process's default group.

    Raises:
        InvalidArgumentError: This process has a default group already.
        CommTimeoutError: It was not admitted within `connect_timeout`.
    """
    with raising_for_torch():
        if dist.is_initialized():
            raise InvalidArgumentError("this process has a default group already; call destroy_process_group first")
        comm = hcomm.join(root_info, config)
        with _aborting_on_error(comm):
            backend, timeout_s, store = _agree_on_group(comm, BACKEND_NAME, state_of(comm).settings.timeout)
            return _adopt(comm, backend, (config and config.timeout) or timeout_s, store, None)


def _calls_of(group: Any) -> Calls:
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup) or group not in _world.pg_map:
        raise InvalidArgumentError(
            "this process has no such group; call init_process_group first, or use the group that shrink or grow gave"
        )
    is_on_cpu = torch.device("cpu") in group._device_types  # noqa: SLF001
    backend = group._get_backend(torch.device("cpu")) if is_on_cpu else None  # noqa: SLF001
    if not isinstance(calls := getattr(backend, "calls", None), Calls):
        raise InvalidArgumentError(f"this group uses {dist.get_backend(group)}; make it with backend={BACKEND_NAME!r}")
    return calls


def _replace(group: Any, calls: Calls, successor: Communicator) -> Any:
    own_timeout_s = calls.timeout_s or state_of(successor).settings.timeout
    backend, global_ranks = dist.get_backend(group), None
    if group is not dist.group.WORLD:
        # A newcomer is not in the default group, so it gets a number past that group's.
        earlier = dist.get_process_group_ranks(group)
        unused = iter(range(max(dist.get_world_size(), max(earlier) + 1), sys.maxsize))
        global_ranks = [next(unused) if rank is None else earlier[rank] for rank in successor.previous_ranks]
    with _aborting_on_error(successor):
        backend, _, store = _agree_on_group(successor, backend, own_timeout_s)
        dist.destroy_process_group(group)
        return _adopt(successor, backend, own_timeout_s, store, global_ranks)


@contextmanager
def _aborting_on_error(comm: Communicator) -> Iterator[None]:
    """The program cannot reach a communicator that has no group yet, so the other ranks would wait for it in vain."""
    try:
        yield
    except BaseException as error:
        comm.abort(f"it could not make its process group: {error!r:.200}")
        raise


def _agree_on_group(comm: Communicator, backend: str, timeout_s: float) -> tuple[str, float, Store]:
    """Rank 0 starts a store. Returns its backend, its timeout and that store, on every rank.

    If a rank dies meanwhile, the group must still be made, so that the program can shrink it.
    """
    store = Store(comm, _as_timedelta(timeout_s))
    notice = np.zeros(1, _NOTICE_DTYPE)
    with suppress(HcommError):
        if comm.rank == 0:
            store.serve()
            notice[0] = json.dumps([backend, timeout_s, store.address, store.secret.hex()])
        backend, timeout_s, address, secret = json.loads(comm.broadcast(notice, label="torch group")[0])
        store.address, store.secret = Address(*address), bytes.fromhex(secret)
    return backend, timeout_s, store


def _adopt(comm: Communicator, backend: str, timeout_s: float, store: Store, global_ranks: list[int] | None) -> Any:
    """Has torch make a group around `comm`: the default one, unless there are `global_ranks`."""
    timeout, excepthook, token = _as_timedelta(timeout_s), sys.excepthook, _creation.adopted.set(comm)
    try:
        if global_ranks is None:
            dist.init_process_group(backend, store=store, rank=comm.rank, world_size=comm.size, timeout=timeout)
            group = dist.group.WORLD
        else:
            # `new_group` would count it, and the ranks outside it would then give later groups other names.
            name = f"{comm.name}-epoch-{comm.describe()['epoch']}"
            group, _ = _new_process_group_helper(
                comm.size, comm.rank, global_ranks, backend, store, name, timeout=timeout
            )
            _world.pg_group_ranks[group] = {global_rank: rank for rank, global_rank in enumerate(global_ranks)}
    finally:
        _creation.adopted.reset(token)
        sys.excepthook = excepthook  # torch wraps it once more for each default group.
    calls = _calls_of(group)
    calls.timeout_s, calls.store = timeout_s, store
    return group


def _as_timedelta(timeout_s: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=min(timeout_s, 1e9))  # It may be infinite.
