"""Makes the communicator of a group. Root info goes through Ray's key-value store, as for Ray's own Gloo backend."""

import dataclasses

import ray
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_exists, _internal_kv_get, _internal_kv_put

from hcomm._communicator import Communicator
from hcomm._init import api, key_value_store
from hcomm_proto.config.settings import Settings


class _Store:
    def set(self, key: str, value: bytes) -> None:
        _internal_kv_put(key, value)

    def check(self, keys: list[str]) -> bool:
        return all(map(_internal_kv_exists, keys))

    def get(self, key: str) -> bytes:
        return _internal_kv_get(key) or b""


def join(size: int, rank: int, group_name: str) -> Communicator:
    settings = dataclasses.replace(Settings.resolve(None), name=f"ray-{group_name}"[:100])
    key, host = f"hcomm/{ray.get_runtime_context().namespace}/{group_name}", ray.util.get_node_ip_address()
    try:
        comm = key_value_store.join(
            _Store(),
            key,
            settings.token.encode(),
            rank,
            host,
            settings,
            lambda root: api.join(root, rank, size, settings),
        )
    finally:
        if rank == 0:
            _internal_kv_del(key)
    comm.barrier()  # The key is gone before any rank can look for that of a later group with the same name.
    return comm
