"""Makes the communicator of a group. Root info goes through Ray's key-value store, as for Ray's own Gloo backend."""

import dataclasses
import time

import ray
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put

from hcomm._communicator import Communicator
from hcomm._init import api
from hcomm._state.process import backend
from hcomm_proto import clock
from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import CommTimeoutError
from hcomm_proto.root_info import Root
from hcomm_proto.v1 import daemon_pb2

_POLL_S = 0.01


def join(size: int, rank: int, group_name: str) -> Communicator:
    settings = dataclasses.replace(Settings.resolve(None), name=f"ray-{group_name}"[:100])
    key, mask_key = f"hcomm/{ray.get_runtime_context().namespace}/{group_name}", settings.token.encode()
    if rank == 0:
        root = backend(settings).get_root_info(settings, ray.util.get_node_ip_address())
        _internal_kv_put(key, root.to_proto(mask_key).SerializeToString())
    else:
        root = Root.from_proto(daemon_pb2.RootInfo.FromString(_wait_for(key, settings.connect_timeout)), mask_key)
    try:
        comm = api.join(root, rank, size, settings)
    finally:
        if rank == 0:
            _internal_kv_del(key)
    comm.barrier()  # The key is gone before any rank can look for that of a later group with the same name.
    return comm


def _wait_for(key: str, timeout_s: float) -> bytes:
    deadline_s = clock.running_s() + timeout_s
    while (value := _internal_kv_get(key)) is None:
        if clock.running_s() >= deadline_s:
            raise CommTimeoutError(f"rank 0 did not start to join within {timeout_s:g} s", [0])
        time.sleep(_POLL_S)
    return bytes(value)
