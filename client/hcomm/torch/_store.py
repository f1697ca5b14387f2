"""The torch store of a group that recovery made. The first store's host may be dead, and newcomers never knew it."""

import datetime
import functools
import socket
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from hcomm._communicator import Communicator, state_of
from hcomm.torch._errors import for_torch
from hcomm_proto.config import routes
from hcomm_proto.errors import ConnectError
from hcomm_proto.net.address import Address

_METHODS = "set get add compare_set append multi_get multi_set check wait delete_key num_keys has_extended_api"


class Store(dist.Store):  # type: ignore[misc]
    """A `TCPStore` that connects on first use, so that recovery never waits for it.

    Attributes:
        address: Where rank 0 serves it. None if rank 0 could not say.
        secret: Known only to the group's ranks. New groups mask their root info with it.
    """

    def __init__(self, address: Address | None, secret: bytes, timeout: datetime.timedelta) -> None:
        super().__init__()
        self.address, self.secret, self._timeout = address, secret, timeout

    @functools.cached_property
    def _connected(self) -> Any:
        if not self.address:
            raise for_torch(ConnectError("this group broke as it was made, and has no store; call hcomm.torch.shrink"))
        return dist.TCPStore(self.address.host, self.address.port, is_master=False, timeout=self._timeout)

    def serve(self, comm: Communicator) -> None:
        """Starts the server, at an address that is no more public than those of the communicator."""
        host, settings = comm.describe()["ranks"][0]["address"], state_of(comm).settings
        if not routes.is_local(host):  # It is that of a separate daemon.
            host = routes.default_address(settings)
        listener = socket.create_server((host, 0), family=routes.family_of(host))
        port = listener.getsockname()[1]
        self._connected = dist.TCPStore(
            host, port, is_master=True, timeout=self._timeout, master_listen_fd=listener.detach()
        )
        self.address = Address(host, port)

    def clone(self) -> "Store":
        return self


def _delegating(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self._connected, name)(*args)  # noqa: SLF001


for _name in _METHODS.split():
    setattr(Store, _name, _delegating(_name))
