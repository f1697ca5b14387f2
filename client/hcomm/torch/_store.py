"""The torch store of a group that recovery made. The first store's host may be dead, and newcomers never knew it."""

import datetime
import functools
import secrets
import socket
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from hcomm._communicator import Communicator, state_of
from hcomm.torch._errors import raising_for_torch
from hcomm_proto.config import routes
from hcomm_proto.errors import ConnectError
from hcomm_proto.net.address import Address

_METHODS = "set get add compare_set append multi_get multi_set wait delete_key num_keys has_extended_api"


class Store(dist.Store):  # type: ignore[misc]
    """A `TCPStore` on rank 0 of `comm`. It connects on first use, so that recovery never waits for it.

    Attributes:
        address: Where rank 0 serves it. None if the group broke before rank 0 could say.
        secret: Known only to the group's ranks. New groups mask their root info with it.
    """

    def __init__(self, comm: Communicator, timeout: datetime.timedelta) -> None:
        super().__init__()
        self.set_timeout(timeout)
        self.address: Address | None = None
        self.secret, self._comm = secrets.token_bytes(32), comm

    def serve(self) -> None:
        """Starts the server, at an address that is no more public than those of the communicator."""
        host = self._comm.describe()["ranks"][0]["address"]
        if not routes.is_local(host):  # It is that of a separate daemon.
            host = routes.default_address(state_of(self._comm).settings)
        listener = socket.create_server((host, 0), family=routes.family_of(host))
        port = listener.getsockname()[1]
        self._connected = dist.TCPStore(
            host, port, is_master=True, timeout=self.timeout, master_listen_fd=listener.detach()
        )
        self.address = Address(host, port)

    def check(self, keys: list[str]) -> bool:
        """`new_group` polls with this, and so stops waiting for the keys of a rank that is lost."""
        if not (are_set := bool(self._connected.check(keys))):
            self._raise_if_broken()
        return are_set

    def clone(self) -> "Store":
        return self

    @functools.cached_property
    def _connected(self) -> Any:
        self._raise_if_broken()
        with raising_for_torch():
            if not self.address:
                raise ConnectError("this group broke as it was made, and has no store; call hcomm.torch.shrink")
            host, port = self.address.host, self.address.port
            try:  # torch would retry until its timeout, but the server was up before its address was given out.
                socket.create_connection((host, port), state_of(self._comm).settings.liveness_timeout).close()
            except OSError as error:
                raise ConnectError(f"rank 0's store at {self.address} does not answer ({error})", [0]) from None
        return dist.TCPStore(host, port, is_master=False, timeout=self.timeout)

    def _raise_if_broken(self) -> None:
        if self._comm.status == "broken":
            with raising_for_torch():
                self._comm.barrier()  # Any call raises the error that broke it.


def _delegating(name: str) -> Callable[..., Any]:
    def call(self: Any, *args: Any) -> Any:
        # Overriding `set_timeout` would not do: the `PrefixStore` that torch puts in front calls only the base's.
        self._connected.set_timeout(self.timeout)
        return getattr(self._connected, name)(*args)

    return call


for _name in _METHODS.split():
    setattr(Store, _name, _delegating(_name))
