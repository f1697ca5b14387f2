"""Reads hand-edited JSON, and checks its fields with error messages that say where in the file the fault is."""

import functools
import gc
import json
import os
import re
import reprlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from hcomm_proto.errors import InvalidArgumentError, printable
from hcomm_proto.topology.model import TABLE_BYTES_MAX, is_ip

_HOST_NAME = re.compile(r"(?:[a-z0-9_-]+\.)*[a-z][a-z0-9_-]*", re.IGNORECASE)
_REPEATED = object()
_brief = reprlib.Repr()
_brief.maxstring, _brief.maxlevel = 80, 1


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would walk the millions of objects in a large table again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_file(path: str | os.PathLike[str], argument: str) -> "Node":
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InvalidArgumentError(f"{argument} must be the path of a file, not {path!r:.100}")
    if os.fsdecode(path).lstrip().startswith("{") and not os.path.exists(path):
        raise InvalidArgumentError(f"{argument} is JSON and not a path; give it to RankTable.parse")
    source = printable(os.fsdecode(path))
    try:
        with open(path, "rb") as file:
            _check_size(os.fstat(file.fileno()).st_size, source)
            return read_text(file.read(TABLE_BYTES_MAX + 1), source)
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"{source} cannot be read: {getattr(error, 'strerror', error)}") from None


@collector_paused()
def read_text(text: str | bytes, source: str) -> "Node":
    _check_size(len(text), source)
    to_object = functools.partial(_object, set())
    try:
        value = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, object_pairs_hook=to_object)
    except json.JSONDecodeError as error:
        raise InvalidArgumentError(f"{source}, line {error.lineno}, column {error.colno}: {_explain(error)}") from None
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"{source} is not text in UTF-8 or UTF-16; save it as one of those") from None
    except (RecursionError, ValueError):
        raise InvalidArgumentError(f"{source} has nesting or a number far beyond any rank table's") from None
    if not isinstance(value, dict):
        raise InvalidArgumentError(f"{source} must be a JSON object, not {_brief.repr(value)}")
    return Node(value, None, source, None)


def _check_size(size_bytes: int, source: str) -> None:
    if size_bytes > TABLE_BYTES_MAX:
        raise InvalidArgumentError(f"{source} is over the limit of {TABLE_BYTES_MAX >> 20} MiB; is it the right file?")


def _object(tidy_keys: set[str], pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A table has the same few keys a million times, so `tidy_keys` remembers those that need no change."""
    fields = dict(pairs)
    if not tidy_keys.issuperset(fields):
        fields = {key.strip().lower(): value for key, value in pairs}
        tidy_keys.update(fields)
    if len(fields) < len(pairs):
        fields.update({name: _REPEATED for key, value in pairs if fields[name := key.strip().lower()] != value})
    return fields


def _explain(error: json.JSONDecodeError) -> str:
    rest, before = error.doc[error.pos : error.pos + 2], error.doc[max(error.pos - 200, 0) : error.pos].rstrip()
    if rest in ("//", "/*") or rest.startswith("#"):
        return f"JSON has no comments; remove this {rest.strip()} comment, which the manual's examples have"
    if not error.doc[error.pos :].strip():
        return "the file ends early; it is empty, or cut off"
    if before.endswith(",") and rest[0] in "]}":
        return "JSON allows no comma before a closing bracket; remove it"
    return f"not JSON: {error.msg}"


class Node:
    """A JSON object. A field that is null or blank counts as absent."""

    __slots__ = ("_index", "_key", "_parent", "fields")

    def __init__(self, fields: dict[str, Any], parent: "Node | None", key: str, index: int | None) -> None:
        self.fields = fields
        self._parent = parent
        self._key = key
        self._index = index

    @property
    def source(self) -> str:
        return self._parent.source if self._parent else self._key

    def path(self, key: str) -> str:
        if not self._parent:
            return key
        return self._parent.path(f"{self._key}{'' if self._index is None else f'[{self._index}]'}.{key}")

    def refuse(self, key: str, rule: str) -> NoReturn:
        """Raises `InvalidArgumentError` about the field `key`, which breaks `rule`."""
        value = self.fields.get(key)
        if value is _REPEATED:
            raise InvalidArgumentError(f"{self.source}: {self.path(key)} is given twice, differently; keep one")
        found = "is missing" if value is None else f"is {_brief.repr(value)}"
        raise InvalidArgumentError(f"{self.source}: {self.path(key)} {found}, but {rule}")

    def has(self, key: str) -> bool:
        value = self.fields.get(key)
        return value is not None and (type(value) is not str or bool(value.strip()))

    def text(self, key: str, chars_max: int = 1024) -> str:
        value = self.fields.get(key)
        text = value.strip() if type(value) is str else str(value) if type(value) in (int, float) else ""
        if not 0 < len(text) <= chars_max:
            self.refuse(key, f"must be text of 1 to {chars_max} characters")
        return text

    def integer(self, key: str, least: int, most: int) -> int:
        value = self.fields.get(key)
        if type(value) is str and len(digits := value.strip().removesuffix(".0")) < 20 and digits.isdecimal():
            value = int(digits)
        elif type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            self.refuse(key, f"must be a whole number from {least} to {most}")
        return value

    def port(self, key: str) -> int | None:
        return self.integer(key, 1, 65535) if self.has(key) else None

    def keyword(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.fields.get(key)
        word = value.strip().upper() if type(value) is str else value
        if word in (None, "") and default:
            return default
        if type(word) is not str or word not in choices:
            self.refuse(key, f"must be one of {', '.join(choices)}")
        return word

    def host(self, key: str) -> str:
        host = self.text(key).lower()
        if not is_ip(host) and not (len(host) < 254 and _HOST_NAME.fullmatch(host)):
            self.refuse(key, "must be an IP address or a host name")
        return host

    def words(self, key: str, count_max: int) -> tuple[str, ...]:
        """The field's list of words, sorted and without repeats."""
        value = self.fields.get(key)
        words = {word.strip() if type(word) is str else "" for word in value} if type(value) is list else set()
        if not 0 < len(words) <= count_max or "" in words:
            self.refuse(key, f"must be a list of 1 to {count_max} pieces of text")
        return tuple(sorted(words))

    def child(self, key: str) -> "Node":
        if type(self.fields.get(key)) is not dict:
            self.refuse(key, "must be an object")
        return Node(self.fields[key], self, key, None)

    def children(self, key: str, least: int, most: int) -> Iterator["Node"]:
        value = self.fields.get(key)
        if type(value) is not list or not least <= len(value) <= most:
            length = f", not {len(value)}" if type(value) is list else ""
            self.refuse(key, f"must be a list of {least} to {most} objects{length}")
        for index, fields in enumerate(value):
            if type(fields) is not dict:
                self.refuse(key, f"its entry {index} must be an object")
            yield Node(fields, self, key, index)

    def check_count(self, key: str, count: int, what: str) -> None:
        if self.has(key) and self.integer(key, 0, 1 << 32) != count:
            self.refuse(key, f"{what} has {count}; make the two agree")
