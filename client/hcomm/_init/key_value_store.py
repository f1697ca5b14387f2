"""Hands root info from rank 0 to the others through a framework's key-value store."""

import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from hcomm._state.process import backend
from hcomm_proto import clock
from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import CommTimeoutError, ConnectError
from hcomm_proto.root_info import Root
from hcomm_proto.v1 import daemon_pb2

T = TypeVar("T")

POLL_S = 0.01


class Store(Protocol):
    """The part of torch's `Store` that joining needs."""

    def set(self, key: str, value: bytes, /) -> None: ...
    def check(self, keys: list[str], /) -> bool: ...
    def get(self, key: str, /) -> bytes: ...


def join(
    store: Store, key: str, mask_key: bytes, rank: int, root_host: str, settings: Settings, join_at: Callable[[Root], T]
) -> T:
    """Rank 0 opens a rendezvous and publishes it under `key`, and all ranks call `join_at`.

    `root_host` is the name by which the other ranks reach rank 0's host. Anyone can read a store, so the job's secret
    is masked with `mask_key`.
    """
    if rank == 0:
        root = backend(settings).get_root_info(settings, root_host)
        store.set(key, root.to_proto(mask_key).SerializeToString())
        return join_at(root)
    # A store outlives a restart, so the value may be a dead attempt's. Rank 0 then replaces it.
    failure: Exception = CommTimeoutError(f"rank 0 did not start to join within {settings.connect_timeout:g} s", [0])
    tried, deadline_s = b"", clock.running_s() + settings.connect_timeout
    while clock.running_s() < deadline_s:
        if store.check([key]) and (encoded := store.get(key)) not in (tried, b""):
            tried = encoded
            try:
                return join_at(Root.from_proto(daemon_pb2.RootInfo.FromString(encoded), mask_key))
            except ConnectError as error:
                if error.ranks:  # The rendezvous was open, and a member is at fault.
                    raise
                failure = error
        time.sleep(POLL_S)
    raise failure
