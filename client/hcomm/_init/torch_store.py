"""Hands root info from rank 0 to the others through a torch store."""

import datetime
import os
import socket
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed

from hcomm._init import key_value_store
from hcomm_proto import clock
from hcomm_proto.config import routes
from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import CommTimeoutError, ConnectError, name_ranks
from hcomm_proto.net.address import Address
from hcomm_proto.root_info import Root

T = TypeVar("T")

_STORE_TIMEOUT_S_MAX = 86400.0


def connect(address: Address, settings: Settings) -> Any:
    timeout = datetime.timedelta(seconds=min(settings.connect_timeout, _STORE_TIMEOUT_S_MAX))
    try:
        return torch.distributed.TCPStore(address.host, address.port, is_master=False, timeout=timeout)
    except RuntimeError as error:
        complaint = f"torchrun's store at {address} does not answer ({error}); check MASTER_ADDR and MASTER_PORT"
        raise ConnectError(complaint) from None


def without_prefixes(store: Any) -> Any:
    while isinstance(store, torch.distributed.PrefixStore):
        store = store.underlying_store
    return store


def root_host(store: Any, rank: int, size: int, settings: Settings) -> str:
    """On rank 0, what the other ranks can call its host. Empty if they are all on it, or if the daemon knows best."""
    if isinstance(bare := without_prefixes(store), torch.distributed.TCPStore):
        launched_here = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
        if rank or launched_here or Address(bare.host).is_loopback:
            return ""
        own = routes.local_address_towards(str(socket.getaddrinfo(bare.host, None)[0][4][0]))
        return str(bare.host) if Address(own).is_loopback else own
    store.set(f"host/{rank}", here := routes.host_keys(None)[0])
    if rank or all(host == here for host in _hosts_of_ranks(store, size, settings.connect_timeout)):
        return ""
    return routes.default_address(settings)


def _hosts_of_ranks(store: Any, size: int, timeout_s: float) -> list[str]:
    """Polls for them, since `get` would wait for as long as the store's own timeout, and name no rank."""
    missing, deadline_s = list(range(size)), clock.running_s() + timeout_s
    while missing := [rank for rank in missing if not store.check([f"host/{rank}"])]:
        if clock.running_s() >= deadline_s:
            raise CommTimeoutError(f"{name_ranks(missing)} did not start to join within {timeout_s:g} s", missing)
        time.sleep(key_value_store.POLL_S)
    return [store.get(f"host/{rank}").decode() for rank in range(size)]


def join(store: Any, key: str, rank: int, root_host: str, settings: Settings, join_at: Callable[[Root], T]) -> T:
    """As `key_value_store.join`. A store that recovery made has a `secret`, since a newcomer may lack the token."""
    mask_key = getattr(without_prefixes(store), "secret", None) or settings.token.encode()
    return key_value_store.join(store, key, mask_key, rank, root_host, settings, join_at)
