"""Translates HCCL's environment variables, in their own syntax, into hcomm's settings."""

import math
import re
import socket
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import psutil

from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.net.address import Address, ip_of
from hcomm_proto.ops import Op

BASE_PORT_COUNT = 32

_OPS = {op.replace("_", ""): op for op in Op if op not in (Op.GATHER, Op.BARRIER)}
# HCCL's algorithm names, each with hcomm's nearest, or None if hcomm has nothing like it.
_ALGORITHMS = {
    "ring": "two_level_ring",
    "pipeline": "two_level_ring",
    "nhr": "two_level_nhr",
    "h-d_r": "halving_doubling",
    "pairwise": "pairwise",
    "na": "auto",
    **dict.fromkeys(("nhr_v1", "nb", "ahc", "ahc_broke", "fullmesh")),
}
_HALVING_OPS = (Op.ALL_REDUCE, Op.ALL_GATHER, Op.REDUCE_SCATTER)
_OPS_WITH = {
    **dict.fromkeys(("two_level_ring", "two_level_nhr"), (*_HALVING_OPS, Op.BROADCAST, Op.REDUCE)),
    "halving_doubling": _HALVING_OPS,
    "pairwise": (Op.ALL_TO_ALL,),
}


def read(environment: Mapping[str, str], overridden: Collection[str]) -> dict[str, Any]:
    """The fields of `Settings` that HCCL's variables set. Those in `overridden` are neither read nor checked."""
    fields: dict[str, Any] = {}
    unwanted = {*overridden, *(("interface", "base_port") if "listen" in overridden else ())}
    rules: list[tuple[str, str, Callable[[str], Any]]] = [
        ("HCCL_CONNECT_TIMEOUT", "connect_timeout", lambda text: float(_whole_number(text, 1, 2**31 - 1))),
        ("HCCL_EXEC_TIMEOUT", "timeout", _exec_timeout),
        ("HCCL_BUFFSIZE", "buffer_size", lambda text: _whole_number(text, 1, 1 << 20) << 20),
        ("HCCL_DETERMINISTIC", "strict", lambda text: _keyword(text, "false", "true", "strict") == "strict"),
        ("HCCL_ALGO", "algorithm", _algorithms),
        ("HCCL_SOCKET_FAMILY", "prefers_ipv6", lambda text: _keyword(text, "AF_INET", "AF_INET6") == "AF_INET6"),
        ("HCCL_IF_IP", "interface", _ip),
        ("HCCL_SOCKET_IFNAME", "interface", lambda text: _interface(text, fields.get("prefers_ipv6", False))),
        ("HCCL_IF_BASE_PORT", "base_port", lambda text: _whole_number(text, 1024, 65520)),
    ]
    for variable, name, convert in rules:
        if name not in unwanted and name not in fields and (text := environment.get(variable, "").strip()):
            try:
                fields[name] = convert(text)
            except ValueError as error:
                raise InvalidArgumentError(f"{variable}={text!r:.300} {error}") from None
    return fields


def _whole_number(text: str, least: int, most: int) -> int:
    if not re.fullmatch(r"\d{1,10}", text) or not least <= int(text) <= most:
        raise ValueError(f"must be a whole number from {least} to {most}")
    return int(text)


def _exec_timeout(text: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise ValueError("must be a number of seconds, or 0 for never")
    return float(text) or math.inf


def _keyword(text: str, *choices: str) -> str:
    for choice in choices:
        if choice.lower() == text.lower():
            return choice
    raise ValueError(f"must be one of {', '.join(choices)}")


def _ip(text: str) -> Address:
    if not ip_of(text):
        raise ValueError("must be one IPv4 or IPv6 address")
    return Address(text)


def _interface(text: str, prefers_ipv6: bool) -> Address:
    """The address of the network interface that best matches `HCCL_SOCKET_IFNAME`."""
    match = re.fullmatch(r"(\^?)(=?)([^,^=]+(?:,[^,^=]+)*)", text.replace(" ", ""))
    if not match:
        raise ValueError("must be a list such as eth,enp (prefixes), ^eth (all but), =eth0 (exactly) or ^=eth0")
    excludes, exact, patterns = bool(match[1]), bool(match[2]), match[3].split(",")
    interfaces, states = psutil.net_if_addrs(), psutil.net_if_stats()
    candidates = []
    for name, entries in interfaces.items():
        hits = [index for index, word in enumerate(patterns) if (name == word if exact else name.startswith(word))]
        if bool(hits) != excludes and name in states and states[name].isup:
            for entry in entries:
                if (ip := ip_of(entry.address)) and not ip.is_link_local:
                    other_family = (entry.family == socket.AF_INET6) != prefers_ipv6
                    order = hits[:1], ip.is_loopback, name.startswith("docker"), other_family, name
                    candidates.append((order, entry.address))
    if not candidates:
        raise ValueError(f"matches no interface that is up and has an address; this host has {', '.join(interfaces)}")
    return Address(min(candidates)[1])


def _algorithms(text: str) -> str:
    """`HCCL_ALGO` as an `algorithm` setting. It warns of choices that hcomm cannot follow."""
    chosen: dict[str, str] = {}
    for clause in filter(None, text.lower().replace(" ", "").split("/")):
        op, _, levels = clause.rpartition("=")
        named = re.fullmatch(r"(?:level[0-3]:[\w-]+(?:;|$))+", levels) and dict(
            re.findall(r"level(.):([\w-]+)", levels)
        )
        op = op if op in _OPS else re.sub("vc?$", "", op)
        if (
            not named
            or (op not in _OPS if op else "/" in text.strip("/"))
            or not _ALGORITHMS.keys() >= {*named.values()}
        ):
            raise ValueError(
                "must be level0:NA;level1:NAME, or OP=level0:NA;level1:NAME for each op with / between; the names are "
                f"ring, H-D_R, NHR, NHR_V1, NB, AHC, pipeline and pairwise, and the ops {', '.join(_OPS)}"
            )
        for level, name in named.items():
            if name != "na" and (level != "1" or not _ALGORITHMS[name]):
                warnings.warn(f"HCCL_ALGO: hcomm has no {name} at level {level}, and chooses for itself", stacklevel=1)
        algorithm = _ALGORITHMS[named.get("1", "na")] or "auto"
        if op and algorithm != "auto" and _OPS[op] not in _OPS_WITH[algorithm]:
            warnings.warn(f"HCCL_ALGO: hcomm has no {named['1']} for {op}, and chooses for itself", stacklevel=1)
            algorithm = "auto"
        setting = f"{_OPS[op]}={algorithm}" if op else algorithm
        if chosen.setdefault(op, setting) != setting:
            raise ValueError(f"gives {op} two algorithms (its V forms count as {op}); keep one")
    if not chosen:
        raise ValueError("must name an algorithm, as in level0:NA;level1:ring")
    return ",".join(sorted(chosen.values()))
