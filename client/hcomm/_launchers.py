"""Finds this process's place in its job from what the launcher left in the environment."""

import os
from typing import NamedTuple

from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.root_info import RootInfo


class Launch(NamedTuple):
    """A job of one rank needs no root."""

    rank: int
    size: int
    root: RootInfo | str | None


def find(rank: int | None, size: int | None, root: RootInfo | str | None) -> Launch:
    rank = _number("HCOMM_RANK") if rank is None else rank
    size = _number("HCOMM_SIZE") if size is None else size
    root = (_text("HCOMM_ROOT") or None) if root is None else root
    if rank is None and size is None and root is None:
        return Launch(0, 1, None)
    if rank is None or size is None or (root is None and size != 1):
        values = {"rank": rank, "size": size, "root": root}
        missing = " and ".join(f"HCOMM_{name.upper()} (or {name}=)" for name, value in values.items() if value is None)
        given = " and ".join(name for name, value in values.items() if value is not None)
        raise InvalidArgumentError(f"init() has its {given}, but also needs {missing}")
    return Launch(rank, size, root)


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _number(variable: str) -> int | None:
    try:
        return int(text) if (text := _text(variable)) else None
    except ValueError:
        raise InvalidArgumentError(f"{variable}={text!r} must be a whole number") from None
