"""The collectives that send Python objects.

Each function pickles at once, and returns the job that runs the call. An object travels as one *message* of bytes: the
sizes of its large arrays, those arrays, and then the pickle. The call's preamble tells each receiver the size of the
message and the number of arrays. The arrays are read where they lie, and arrive as views of the message.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from hcomm._ops.arrays import checked_rank
from hcomm._ops.jobs import COUNT, Job, Place, job, make_call, make_own_counts_call, make_preamble, or_refuse
from hcomm._ops.pickling import pickled, unpickled
from hcomm._ops.uneven import one_for_each
from hcomm_proto.collective.call import Call
from hcomm_proto.collective.parts import GatheredPart, Part, read_part
from hcomm_proto.config.settings import checked_timeout
from hcomm_proto.dtypes import BYTE, Array
from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.ops import Op, part_counts
from hcomm_proto.session import Lane

T = TypeVar("T")

_ALIGNMENT_BYTES = 64


class _Message(NamedTuple):
    """An object that is ready to be sent."""

    part: Part
    size_bytes: int
    array_count: int

    @classmethod
    def of(cls, obj: Any, name: str = "obj") -> "_Message":
        data, arrays = pickled(obj, name)
        if not arrays:
            return cls(np.frombuffer(data, BYTE), len(data), 0)
        pieces: list[bytes | memoryview] = []
        for memory in (np.array([len(array) for array in arrays], COUNT).data, *arrays):
            pieces += memory, bytes(-memory.nbytes % _ALIGNMENT_BYTES)
        part = GatheredPart([*pieces, data])
        return cls(part, part.size_bytes, len(arrays))

    def detached(self) -> "_Message":
        """The same message, sharing no memory with the object."""
        if not self.array_count:
            return self
        read_part(self.part, 0, joined := np.empty(self.size_bytes, BYTE))
        return self._replace(part=joined)


class _Received(NamedTuple):
    """A message that has come."""

    data: Array
    array_count: int

    def load(self, sender: int) -> Any:
        memory, arrays = self.data.data, []
        table_bytes = self.array_count * COUNT.itemsize
        start = _aligned(table_bytes)
        for size_bytes in np.frombuffer(memory[:table_bytes], COUNT).tolist() if table_bytes else ():
            arrays.append(memory[start : start + size_bytes])
            start += _aligned(size_bytes)
        return unpickled(memory[start:], arrays, sender)

    def load_or_raise_cause(self, sender: int) -> Any:
        """As `load`, but it raises what pickle raised, which callers of the older collectives may be catching."""
        try:
            return self.load(sender)
        except InvalidArgumentError as error:
            cause, explanation = error.__cause__ or error, str(error)
        cause.add_note(explanation)
        raise cause


@dataclass(slots=True)
class ObjectJob(Generic[T]):
    """A job that moves `messages` as the parts of `preamble.op`, and gives what `result` makes of those that came."""

    place: Place
    preamble: Call
    messages: list[_Message]
    timeout_s: float | None
    result: Callable[[list[_Received]], T]

    def __call__(self, lane: Lane) -> T:
        output_count = part_counts(self.preamble.op, *self.place, self.preamble.root)[1]
        sizes = np.array([message[1:] for message in self.messages] + [(0, 0)] * output_count, COUNT)
        lane.run(self.preamble, list(sizes.view(BYTE)), self.timeout_s)
        moving = or_refuse(lane, lambda: self._moving(sizes[len(self.messages) :].tolist()))
        return self.result(moving(lane))

    def _moving(self, found: list[list[int]]) -> Job[list[_Received]]:
        op, root, label = self.preamble.op, self.preamble.root, self.preamble.label
        received = [_Received(np.empty(size_bytes, BYTE), array_count) for size_bytes, array_count in found]
        sent_bytes = tuple(message.size_bytes for message in self.messages)
        received_bytes = tuple(size_bytes for size_bytes, _ in found)
        if op is Op.BROADCAST:
            call = make_call(op, BYTE, (sent_bytes or received_bytes)[0], label, "", root)
        elif op is Op.ALL_GATHER:
            call = make_call(op, BYTE, 1, label, "", root, received_bytes)
        else:
            call = make_own_counts_call(op, BYTE, 1, label, root, sent_bytes, received_bytes)
        parts = [message.part for message in self.messages] + [each.data for each in received]
        return job(call, parts, self.timeout_s, received)


def detaching(prepare: Callable[..., ObjectJob[T]]) -> Callable[..., ObjectJob[T]]:
    """`prepare` for a queued call, whose caller may change the object's arrays before the job runs."""

    @functools.wraps(prepare)
    def prepare_and_detach(*args: Any, **kwargs: Any) -> ObjectJob[T]:
        prepared = prepare(*args, **kwargs)
        prepared.messages = [message.detached() for message in prepared.messages]
        return prepared

    return prepare_and_detach


def broadcast_object(
    place: Place, /, obj: Any, *, root: int = 0, timeout: float | None = None, label: str | None = None
) -> ObjectJob[Any]:
    """Gives the root's `obj`."""
    root, timeout_s = checked_rank(root, "root", place.size), checked_timeout(timeout)
    preamble = _preamble(Op.BROADCAST, "broadcast_object", label, root)
    if place.rank == root:
        return ObjectJob(place, preamble, [_Message.of(obj)], timeout_s, lambda _: obj)
    return ObjectJob(place, preamble, [], timeout_s, lambda received: received[0].load_or_raise_cause(root))


def all_gather_object(
    place: Place, /, obj: Any, *, timeout: float | None = None, label: str | None = None
) -> ObjectJob[list[Any]]:
    """Gives a list of every rank's `obj`."""

    def load_all(received: list[_Received]) -> list[Any]:
        return [each.load_or_raise_cause(sender) for sender, each in enumerate(received)]

    preamble = _preamble(Op.ALL_GATHER, "all_gather_object", label)
    return ObjectJob(place, preamble, [_Message.of(obj)], checked_timeout(timeout), load_all)


def gather_object(
    place: Place, /, obj: Any, *, root: int = 0, timeout: float | None = None, label: str | None = None
) -> ObjectJob[Any]:
    """As `all_gather_object`, but only `root` gets the list. Other ranks get None."""
    root, timeout_s = checked_rank(root, "root", place.size), checked_timeout(timeout)
    preamble = _preamble(Op.GATHER, "gather_object", label, root)
    return ObjectJob(place, preamble, [_Message.of(obj)], timeout_s, lambda received: _load_all(received) or None)


def scatter_object(
    place: Place,
    /,
    objs: Sequence[Any] | None,
    *,
    root: int = 0,
    timeout: float | None = None,
    label: str | None = None,
) -> ObjectJob[Any]:
    """Gives `objs[rank]` of the root. Other ranks pass None."""
    root, timeout_s = checked_rank(root, "root", place.size), checked_timeout(timeout)
    preamble = _preamble(Op.SCATTER, "scatter_object", label, root)
    messages = _messages_of(objs, place) if place.rank == root else []
    return ObjectJob(place, preamble, messages, timeout_s, lambda received: received[0].load(root))


def all_to_all_object(
    place: Place, /, objs: Sequence[Any], *, timeout: float | None = None, label: str | None = None
) -> ObjectJob[list[Any]]:
    """Sends `objs[r]` to rank `r`, and gives a list of what each rank sent here."""
    preamble = _preamble(Op.ALL_TO_ALL, "all_to_all_object", label)
    return ObjectJob(place, preamble, _messages_of(objs, place), checked_timeout(timeout), _load_all)


def _preamble(op: Op, name: str, label: str | None, root: int = 0) -> Call:
    return make_preamble(op, name, label, root, count=2)


def _messages_of(objs: Any, place: Place) -> list[_Message]:
    return [_Message.of(obj, f"objs[{index}]") for index, obj in enumerate(one_for_each(objs, "objs", place))]


def _load_all(received: list[_Received]) -> list[Any]:
    return [each.load(sender) for sender, each in enumerate(received)]


def _aligned(size_bytes: int) -> int:
    return size_bytes + -size_bytes % _ALIGNMENT_BYTES
