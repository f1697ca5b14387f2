"""`Config` as users write it, and `Settings`: the same with the environment and the defaults filled in."""

import dataclasses
import math
import numbers
import operator
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from hcomm_proto.config.hccl_variables import read as read_hccl_variables
from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.limits import BUFFER_BYTES_MIN, CONNECTIONS_PER_LINK_MAX, NAME_CHARS_MAX
from hcomm_proto.net.address import UNIX_SCHEME, Address
from hcomm_proto.net.tls import Tls
from hcomm_proto.ops import ALGORITHMS, LINKS, Op
from hcomm_proto.v1 import common_pb2

_TOKEN_CHARS_MAX = 4096
_SENT_FIELDS = set(common_pb2.Config.DESCRIPTOR.fields_by_name) - {"requires_tls"}


@dataclass(frozen=True, kw_only=True)
class Config:
    """A communicator's settings. It is frozen, and takes keyword arguments only.

    A field left `None` comes from the environment variable `HCOMM_<FIELD>` (`name` has none), or else from HCCL's
    variable of the same meaning, or else has its default. Times are in seconds, and may be `inf`. All ranks must agree
    on `name`, `algorithm`, `strict` and `buffer_size`, or joining raises `MismatchError`. A separate daemon has its own
    `listen`, `advertise` and `data_port`, and ignores a client's.

    Attributes:
        name: The communicator's name, of 1 to 127 printable characters. By default one is generated.
        daemon: `unix:PATH` or `HOST:PORT` of a separate daemon. By default the daemon is embedded in this process, and
            `""` embeds it whatever `HCOMM_DAEMON` says.
        link: `"shm"`, `"tcp"` or `"grpc"`. The default, `"auto"`, takes the fastest that works for each pair of ranks.
        algorithm: An algorithm's name, or one for each operation, as in `"all_reduce=ring,broadcast=tree"`. The default
            is `"auto"`.
        strict: Whether every floating-point element is reduced in one fixed order. The default is `False`.
        buffer_size: The most staging memory for one stream, in bytes. Larger messages run in rounds. The default is 32
            MiB, and the least is 64 KiB.
        connections: How many connections each `tcp` link has, from 1 to 16, for paths that limit each flow. A link
            takes the larger number of its two ranks. The default is 1, or up to 8 if links are long.
        round_trip: The longest round trip between two ranks. If any rank's is 0.002 or more, links count as long, and
            calls keep more in flight. No result changes. By default it is measured as ranks join.
        connect_timeout: How long joining may take. Root info that nobody uses for this long expires. The default is
            120.
        timeout: How long one operation may take, unless the call gives its own. The default is 1800.
        liveness_timeout: The silence after which a peer, or this client's daemon, counts as lost. The default is 10.
        reattach_timeout: How long a separate daemon keeps the place of a client that died between calls. The default is
            0.
        token: The secret where no root info carries one, and the password of a daemon reached over TCP.
            `HCOMM_TOKEN_FILE` may name a file that holds it. By default there is none.
        listen: `HOST` or `HOST:PORT` for an embedded daemon to bind. By default a rank binds the local address of its
            route to the root, and `get_root_info` binds loopback.
        advertise: `HOST` or `HOST:PORT` for other ranks to dial, if that is not the address bound.
        data_port: The port for `tcp` links. By default it is any free port.
        tls: A directory with `ca.crt`, `tls.crt` and `tls.key`, to turn on mutual TLS. It is off by default.

    Raises:
        InvalidArgumentError: A field has a bad value. The message names it.
    """

    name: str | None = None
    daemon: str | None = None
    link: str | None = None
    algorithm: str | None = None
    strict: bool | None = None
    buffer_size: int | None = None
    connections: int | None = None
    round_trip: float | None = None
    connect_timeout: float | None = None
    timeout: float | None = None
    liveness_timeout: float | None = None
    reattach_timeout: float | None = None
    token: str | None = field(default=None, repr=False)
    listen: str | None = None
    advertise: str | None = None
    data_port: int | None = None
    tls: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        _given_fields(self)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A `Config` with every field checked and filled in. Empty text and port 0 mean "none"."""

    name: str = ""
    daemon: str = ""
    link: str = "auto"
    algorithm: str = "auto"
    strict: bool = False
    buffer_size: int = 32 << 20
    # None leaves these two to the daemon.
    connections: int | None = None
    round_trip: float | None = None
    connect_timeout: float = 120.0
    timeout: float = 1800.0
    liveness_timeout: float = 10.0
    reattach_timeout: float = 0.0
    token: str = field(default="", repr=False)
    listen: Address | None = None
    advertise: Address | None = None
    data_port: int = 0
    tls: Tls | None = None
    # Only HCCL's variables set these. `interface` is like `listen`, except that no clients are served on it, and that
    # it is ignored when the root is on loopback.
    interface: Address | None = None
    base_port: int = 0
    prefers_ipv6: bool = False

    @classmethod
    def resolve(
        cls, config: Config | None, environment: Mapping[str, str] = os.environ, *, saved: Config | None = None
    ) -> Self:
        """Takes each field from `config`, or else from the environment, or else from `saved`, or else its default.

        `saved` is the config in a snapshot that is being restored.
        """
        given = _given_fields(config)
        for name in _FIELD_RULES.keys() - given.keys() - {"name"}:
            variable = f"HCOMM_{name.upper()}"
            if text := environment.get(variable, "").strip():
                given[name] = _checked(name, text, source=variable, from_text=True)
        if "token" not in given and (path := environment.get("HCOMM_TOKEN_FILE", "").strip()):
            given["token"] = read_token(Path(path), source="HCOMM_TOKEN_FILE")
        return cls(**_given_fields(saved) | given | read_hccl_variables(environment, given))

    def updated(self, config: Config | None) -> Self:
        """A copy with the fields that `config` gives."""
        return dataclasses.replace(self, **_given_fields(config))

    def to_proto(self) -> common_pb2.Config:
        """The fields that belong to a communicator rather than to its daemon."""
        return common_pb2.Config(**{name: getattr(self, name) for name in _SENT_FIELDS}, requires_tls=bool(self.tls))

    def updated_from_proto(self, message: common_pb2.Config) -> Self:
        """A daemon's settings, with the fields that a client has sent for its communicator."""
        if message.requires_tls and not self.tls:
            raise InvalidArgumentError("this client has `tls` set, but its daemon does not; start that with --tls")
        return self.updated(config_from_proto(message))


def config_from_proto(message: common_pb2.Config) -> Config:
    fields = ((spec.name, value) for spec, value in message.ListFields())
    return Config(**{name: value for name, value in fields if name in _SENT_FIELDS and value != ""})


def read_token(path: Path, *, source: str) -> str:
    """The secret in a token file. `source` is the option or variable that named it, for error messages."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            token = file.read(_TOKEN_CHARS_MAX + 1)
    except OSError as error:
        raise InvalidArgumentError(f"{source} names {path}, which cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"{source} names {path}, which is not UTF-8 text; save it as that") from None
    if not token.strip() or len(token) > _TOKEN_CHARS_MAX:
        raise InvalidArgumentError(
            f"{source} names {path}, which is empty or over {_TOKEN_CHARS_MAX} characters; put just a secret in it"
        )
    return token.strip()


def parse_size(text: str) -> int:
    """Bytes from such text as "4096", "8K" or "32 MiB". K is 1024."""
    match = re.fullmatch(r"\s*(\d+)\s*(?:([KMGT])i?)?B?\s*", text, re.IGNORECASE)
    if not match:
        raise ValueError("must be a whole number of bytes, with K, M or G if you like")
    return int(match[1]) << 10 * " KMGT".index((match[2] or " ").upper())


def _seconds(value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not value > 0:
        raise ValueError("must be a positive number of seconds, or inf for never")
    return math.inf if value > sys.float_info.max else float(value)


def _seconds_or_zero(value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not value >= 0:
        raise ValueError("must be 0 or more seconds, or inf for ever")
    return _seconds(value) if value else 0.0


def _finite_seconds(value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 <= value <= sys.float_info.max:
        raise ValueError("must be 0 or more seconds, such as 0.1")
    return float(value)


def _short_text(value: Any) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= NAME_CHARS_MAX or not value.isprintable():
        raise ValueError(f"must be text of 1 to {NAME_CHARS_MAX} printable characters")
    return value


def checked_timeout(value: Any) -> float | None:
    return None if value is None else float(_checked("timeout", value, source="timeout"))


def checked_name(value: Any, source: str) -> str:
    return str(_checked("name", value, source=source))


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("must be text")
    value.encode()
    return value


def _daemon(value: Any) -> str:
    if _text(value) and not (value.startswith(UNIX_SCHEME) and value != UNIX_SCHEME):
        try:
            Address.parse(value, needs_port=True)
        except ValueError:
            raise ValueError("must be unix:PATH or HOST:PORT") from None
    return str(value)


def _address(value: Any) -> Address | None:
    return Address.parse(value) if _text(value) else None


def _tls(value: Any) -> Tls | None:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("must be the path of a directory")
    return Tls.load(Path(value)) if value else None


def _one_of(*choices: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return str(value)

    return check


def _algorithm(value: Any) -> str:
    clauses = [clause.rpartition("=") for clause in _text(value).replace(" ", "").split(",")]
    if not all(name in ("auto", *ALGORITHMS) and (op in list(Op) or not equals) for op, equals, name in clauses):
        raise ValueError(f"must be one of auto, {', '.join(ALGORITHMS)}; or a list such as all_reduce=ring,reduce=tree")
    return ",".join(sorted(map("".join, clauses)))


def _whole_number(least: int, most: int) -> Callable[[Any], int]:
    def check(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
            raise ValueError(f"must be a whole number from {least} to {most}")
        return operator.index(value)

    return check


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("must be true or false")
    return value


def _flag_from_text(text: str) -> bool | None:
    return {
        "1": True,
        "true": True,
        "yes": True,
        "on": True,
        "0": False,
        "false": False,
        "no": False,
        "off": False,
    }.get(text.lower())


def _number_from_text(text: str) -> float:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return math.nan


# For each field: how to read a variable's text, and how to check a value.
_FIELD_RULES: dict[str, tuple[Callable[[str], Any], Callable[[Any], Any]]] = {
    "name": (str, _short_text),
    "daemon": (str, _daemon),
    "link": (str.lower, _one_of("auto", *LINKS)),
    "algorithm": (str.lower, _algorithm),
    "strict": (_flag_from_text, _flag),
    "buffer_size": (parse_size, _whole_number(BUFFER_BYTES_MIN, 1 << 40)),
    "connections": (_number_from_text, _whole_number(1, CONNECTIONS_PER_LINK_MAX)),
    "round_trip": (_number_from_text, _finite_seconds),
    "connect_timeout": (_number_from_text, _seconds),
    "timeout": (_number_from_text, _seconds),
    "liveness_timeout": (_number_from_text, _seconds),
    "reattach_timeout": (_number_from_text, _seconds_or_zero),
    "token": (str, _text),
    "listen": (str, _address),
    "advertise": (str, _address),
    "tls": (str, _tls),
    "data_port": (_number_from_text, _whole_number(0, 65535)),
}


def _checked(name: str, value: Any, *, source: str, from_text: bool = False) -> Any:
    read, check = _FIELD_RULES[name]
    try:
        return check(read(value) if from_text else value)
    except ValueError as error:
        complaint = f"{source} must be UTF-8 text" if name == "token" else f"{source}={value!r} {error}"
        raise InvalidArgumentError(complaint) from None


def _given_fields(config: Config | None) -> dict[str, Any]:
    """The fields of `config` that are not None, checked and converted for `Settings`."""
    if config is None:
        return {}
    if not isinstance(config, Config):
        raise InvalidArgumentError(f"config must be an hcomm.Config, not {type(config).__name__}")
    given = {name: value for name in _FIELD_RULES if (value := getattr(config, name)) is not None}
    return {name: _checked(name, value, source=f"Config {name}") for name, value in given.items()}
