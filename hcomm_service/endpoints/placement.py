"""Chooses where a rank listens, and the address that it tells the others to dial."""

import dataclasses

from hcomm_proto.config import routes
from hcomm_proto.config.hccl_variables import BASE_PORT_COUNT
from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import AuthError, ConnectError
from hcomm_proto.net.address import Address, ip_of
from hcomm_proto.root_info import Root
from hcomm_service.endpoints.endpoint import Endpoint, Endpoints
from hcomm_service.net.dialing import reason_of


def with_interface(settings: Settings, root: Address | None) -> Settings:
    """Applies `interface` as the default for `listen`, unless the root is on loopback, and so every rank is local."""
    return (
        settings
        if settings.listen or (root and root.is_loopback)
        else dataclasses.replace(settings, listen=settings.interface)
    )


async def listen_as_root(endpoints: Endpoints, address: Address, secret: bytes, settings: Settings) -> Endpoint:
    """Acquires the endpoint for a rendezvous. `address` is what the others will dial, and its port may be 0."""
    host, port = address
    if settings.listen and (not port or serves(settings, port)):
        return await _listen(endpoints, Address(settings.listen.host, settings.listen.port or port), secret, settings)
    # Other hosts may know a name, or an address before NAT, by a different address than we do.
    if not address.is_loopback and not (ip_of(host) and routes.is_local(host)):
        host = routes.wildcard()
    own_data_port = 0 if settings.listen else settings.data_port
    return await _listen(endpoints, Address(host, port), secret, dataclasses.replace(settings, data_port=own_data_port))


async def listen_as_joiner(endpoints: Endpoints, root: Root, root_ip: str, settings: Settings) -> tuple[Endpoint, str]:
    """Acquires a joining rank's endpoint, by default on the address from which it reaches the root.

    Also returns the host to advertise. That is empty if the others should use the root's.
    """
    try:
        host = routes.local_address_towards(root_ip)
    except OSError as error:
        raise ConnectError(
            f"this host has no route to {'rank 0' if root.fixed else 'the root'} at {root.address} "
            f"({reason_of(error)}); give the root an address that every host can reach",
            [0] if root.fixed else [],
        ) from None
    address = Address(host)
    if address.is_loopback and not root.address.is_loopback:  # The root is this host, by a name that others know.
        address, host = Address(routes.wildcard()), ""
    endpoint = await _listen(endpoints, settings.listen or address, root.secret, settings)
    return endpoint, host if endpoint.address.is_wildcard else endpoint.address.host


def serves(settings: Settings, port: int) -> bool:
    """Whether a rank with these settings can be reached at a root's `port`, and so needs none of its own."""
    return (
        not settings.listen
        or settings.listen.port in (0, port)
        or bool(settings.advertise and settings.advertise.port == port)
    )


def advertised(endpoint: Endpoint, host: str, settings: Settings) -> Address:
    """The address that other ranks are told to dial: `advertise` if it is set, else `host` and the endpoint's port."""
    advertise = settings.advertise or Address(host)
    return Address(advertise.host, advertise.port or endpoint.address.port)


def check_secret(address: Address, secret: bytes) -> None:
    """Raises AuthError if an address beyond loopback would be used with no secret."""
    if not secret and not address.is_loopback:
        raise AuthError(
            f"{address.host} is beyond loopback, which needs a secret: give every rank the same HCOMM_TOKEN or "
            "Config(token=...), such as the output of `openssl rand -hex 32`"
        )


async def _listen(endpoints: Endpoints, address: Address, secret: bytes, settings: Settings) -> Endpoint:
    try:
        address = Address(await routes.resolve(address.host, settings), address.port)
    except OSError as error:
        raise ConnectError(f"cannot listen on {address}: {reason_of(error)}") from None
    check_secret(address, secret)
    endpoint = await _acquire(endpoints, address, settings)
    try:
        check_secret(endpoint.address, secret)  # Another communicator may hold this port on every address.
    except AuthError:
        await endpoints.release(endpoint)
        raise
    return endpoint


async def _acquire(endpoints: Endpoints, address: Address, settings: Settings) -> Endpoint:
    """Acquires an endpoint. If `address` has no port and HCCL_IF_BASE_PORT is set, tries the ports from there up."""
    if address.port or not settings.base_port:
        return await endpoints.acquire(address, settings)
    ports = range(settings.base_port, min(settings.base_port + BASE_PORT_COUNT, 1 << 16))
    for port in ports:
        try:
            return await endpoints.acquire(Address(address.host, port), settings)
        except ConnectError as error:
            failure = error
    raise ConnectError(f"none of ports {ports[0]} to {ports[-1]} (HCCL_IF_BASE_PORT) would do: {failure}")
