"""Pairs messages with receives: by peer and tag, and the earliest of each first."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

from hcomm_proto.parts import Transfer

M = TypeVar("M")
T = TypeVar("T")
# By tag, then by peer. Entries are numbered, to find the earliest among peers.
_Lines = dict[int, dict[int | None, deque[tuple[int, T]]]]


class Matcher(Generic[M]):
    def __init__(self) -> None:
        self._receives: _Lines[Transfer] = {}
        self._messages: _Lines[M] = {}
        self._numbers = itertools.count()

    def take_receive(self, peer: int, tag: int) -> Transfer | None:
        return _take_earliest(self._receives, tag, (peer, None))

    def take_message(self, peer: int | None, tag: int) -> M | None:
        return _take_earliest(self._messages, tag, tuple(self._messages.get(tag, ())) if peer is None else (peer,))

    def keep_receive(self, receive: Transfer) -> None:
        self._keep(self._receives, receive.key, receive.peer, receive)

    def keep_message(self, peer: int, tag: int, message: M) -> None:
        self._keep(self._messages, tag, peer, message)

    def withdraw(self, receive: Transfer) -> bool:
        """False if it is not waiting here."""
        line = self._receives.get(receive.key, {}).get(receive.peer, deque())
        for entry in line:
            if entry[1] is receive:
                line.remove(entry)
                _prune(self._receives, receive.key, receive.peer)
                return True
        return False

    def receives(self) -> list[Transfer]:
        return list(_entries(self._receives))

    def take_all_messages(self) -> list[M]:
        messages, self._messages = self._messages, {}
        return list(_entries(messages))

    def _keep(self, lines: _Lines[T], tag: int, peer: int | None, entry: T) -> None:
        lines.setdefault(tag, {}).setdefault(peer, deque()).append((next(self._numbers), entry))


def _take_earliest(lines: _Lines[T], tag: int, peers: tuple[int | None, ...]) -> T | None:
    by_peer = lines.get(tag)
    if not by_peer:
        return None
    firsts = [(by_peer[peer][0][0], peer) for peer in peers if peer in by_peer]
    if not firsts:
        return None
    _, peer = min(firsts)
    _, entry = by_peer[peer].popleft()
    _prune(lines, tag, peer)
    return entry


def _prune(lines: _Lines[T], tag: int, peer: int | None) -> None:
    if not lines[tag][peer]:
        del lines[tag][peer]
        if not lines[tag]:
            del lines[tag]


def _entries(lines: _Lines[T]) -> Iterator[T]:
    return (entry for by_peer in lines.values() for line in by_peer.values() for _, entry in line)
