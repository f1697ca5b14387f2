"""Root info: all that a rank needs to join one communicator."""

import base64
import hashlib
import os
import re
import secrets
import struct
import zlib
from dataclasses import dataclass, field
from typing import Self

from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.net import auth
from hcomm_proto.net.address import Address
from hcomm_proto.v1 import daemon_pb2

_PREFIX = "hcomm1-"
_FIELDS = struct.Struct(f"<16s{auth.SECRET_BYTES}sH")  # Rendezvous id, secret, port. The host and a CRC follow.
# For a running communicator the port is 0, and a list of HOST:PORT stands for the host.
_CRC_BYTES = 4
_TEXT_CHARS_MAX = 8192
LISTED_MEMBERS_MAX = 16


@dataclass(frozen=True)
class Root:
    """The contents of root info: where the rendezvous is, and the communicator's secret.

    There are three kinds. One from `get_root_info` serves a single rendezvous. A `fixed` one is a `HOST:PORT` that the
    user chose. One with `members` lists ranks of a running communicator, for a new rank to join through.
    """

    address: Address
    rendezvous_id: str
    secret: bytes = field(repr=False)
    fixed: bool = False
    members: tuple[Address, ...] = ()

    def to_proto(self, key: bytes) -> daemon_pb2.RootInfo:
        """The message for a daemon, with the secret masked by `key`."""
        nonce = secrets.token_bytes(16)
        return daemon_pb2.RootInfo(
            host=self.address.host,
            port=self.address.port,
            rendezvous_id=self.rendezvous_id,
            fixed=self.fixed,
            masked_secret=auth.mask(self.secret, key, nonce),
            mask_nonce=nonce,
            members=map(str, self.members),
        )

    @classmethod
    def from_proto(cls, message: daemon_pb2.RootInfo, key: bytes) -> Self:
        address = _parse_address(str(Address(message.host, message.port)))
        if not re.fullmatch("[0-9a-f]{0,64}", message.rendezvous_id):
            raise InvalidArgumentError("rendezvous_id must be up to 64 lower-case hex digits")
        secret = auth.mask(message.masked_secret, key, message.mask_nonce)
        members = tuple(map(_parse_address, message.members[:LISTED_MEMBERS_MAX]))
        return cls(address, message.rendezvous_id, secret, message.fixed, members)


class RootInfo:
    """All that a rank needs to join one communicator: where to find it, and its secret.

    `hcomm.get_root_info` makes one. `str()` of it is one line of text, which is accepted wherever root info is. That
    text holds the secret, so keep it out of logs; `repr()` does not. Root info can be pickled, compared and hashed.

    Args:
        text: What `str()` of a `RootInfo` gave. White space around it is ignored.

    Raises:
        InvalidArgumentError: The text is damaged or cut short.
    """

    __slots__ = ("_root",)

    def __init__(self, text: str) -> None:
        self._root = _decode(text)

    def __str__(self) -> str:
        return encode(self._root)

    def __repr__(self) -> str:
        return f"<RootInfo at {self._root.address}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RootInfo) and self._root == other._root

    def __hash__(self) -> int:
        return hash(self._root)

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (str(self),)


def find_root(root_info: RootInfo | str, token: str, run_id: str) -> Root:
    """The `Root` that a user's argument stands for: a `RootInfo`, its text, or a fixed `HOST:PORT`.

    At a fixed address the secret comes from `token`, and only ranks with the same `run_id` join each other.
    """
    if not isinstance(root_info, RootInfo | str):
        raise InvalidArgumentError(f"root info must be a RootInfo or text, not {type(root_info).__name__}")
    text = str(root_info).strip()
    # Root info has no colon, and damaged root info must not be echoed as a bad address: most of its secret is in it.
    if ":" in text and _PREFIX not in text:
        rendezvous_id = hashlib.blake2b(os.fsencode(run_id), digest_size=16).hexdigest() if run_id else ""
        return Root(_parse_address(text), rendezvous_id, auth.secret_from_token(token), fixed=True)
    return _decode(text)


def encode(root: Root) -> str:
    """The text form of root info."""
    where, port = (",".join(map(str, root.members)), 0) if root.members else root.address
    body = _FIELDS.pack(bytes.fromhex(root.rendezvous_id), root.secret, port) + where.encode()
    return _PREFIX + base64.urlsafe_b64encode(body + zlib.crc32(body).to_bytes(_CRC_BYTES)).decode().rstrip("=")


def _decode(text: str) -> Root:
    text = text.strip()
    try:
        body = base64.urlsafe_b64decode(text[len(_PREFIX) : _TEXT_CHARS_MAX] + "==")[:-_CRC_BYTES]
        rendezvous_id, secret, port = _FIELDS.unpack_from(body)
        where = body[_FIELDS.size :].decode()
        if port:
            root = Root(Address.parse(str(Address(where, port)), needs_port=True), rendezvous_id.hex(), secret)
        else:
            members = tuple(Address.parse(member, needs_port=True) for member in where.split(","))
            # A job on loopback may have no secret, which is packed as zeros.
            root = Root(members[0], rendezvous_id.hex(), secret if any(secret) else b"", members=members)
        if encode(root) == text:  # Checks the prefix and the CRC.
            return root
    except (ValueError, struct.error):
        pass
    start = f"{text[:16]!r}... " if text.startswith(_PREFIX) else ""  # Cut elsewhere, it may start with the secret.
    shown = repr(text) if len(text) <= 24 else f"{start}({len(text)} characters)"
    raise InvalidArgumentError(
        f"root info {shown} is damaged or cut short; pass the whole of str(hcomm.get_root_info()), or HOST:PORT"
    )


def _parse_address(text: str) -> Address:
    try:
        return Address.parse(text, needs_port=True)
    except ValueError as error:
        raise InvalidArgumentError(f"root address {text[:300]!r} {error}") from None
