"""The collectives that send Python objects.

Each function pickles at once, and returns the job that runs the call. An object travels as one message of bytes,
which `object_messages` lays out. The call's preamble tells each receiver the size of the message.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from hcomm._ops.arrays import checked_rank
from hcomm._ops.jobs import COUNT, Job, Place, job, make_call, make_own_counts_call, make_preamble, or_refuse
from hcomm._ops.object_messages import Message, packed, unpacked
from hcomm._ops.pickling import pickled
from hcomm._ops.uneven import one_for_each
from hcomm_proto.collective.call import Call
from hcomm_proto.config.settings import checked_timeout
from hcomm_proto.dtypes import BYTE, Array
from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.ops import Op, part_counts
from hcomm_proto.session import Lane

T = TypeVar("T")


@dataclass(slots=True)
class ObjectJob(Generic[T]):
    """A job that moves `messages` as the parts of `preamble.op`, and gives what `result` makes of those that came."""

    place: Place
    preamble: Call
    messages: list[Message]
    timeout_s: float | None
    result: Callable[[list[Array]], T]

    def __call__(self, lane: Lane) -> T:
        output_count = part_counts(self.preamble.op, *self.place, self.preamble.root)[1]
        sizes = np.array([message.size_bytes for message in self.messages] + [0] * output_count, COUNT)
        lane.run(self.preamble, list(sizes[:, np.newaxis].view(BYTE)), self.timeout_s)
        moving = or_refuse(lane, lambda: self._moving(tuple(sizes[len(self.messages) :].tolist())))
        return self.result(moving(lane))

    def _moving(self, received_bytes: tuple[int, ...]) -> Job[list[Array]]:
        op, root, label = self.preamble.op, self.preamble.root, self.preamble.label
        received = [np.empty(size_bytes, BYTE) for size_bytes in received_bytes]
        sent_bytes = tuple(message.size_bytes for message in self.messages)
        if op is Op.BROADCAST:
            call = make_call(op, BYTE, (sent_bytes or received_bytes)[0], label, "", root)
        elif op is Op.ALL_GATHER:
            call = make_call(op, BYTE, 1, label, "", root, received_bytes)
        else:
            call = make_own_counts_call(op, BYTE, 1, label, root, sent_bytes, received_bytes)
        parts = [message.part for message in self.messages] + received
        return job(call, parts, self.timeout_s, received)


def detaching(prepare: Callable[..., ObjectJob[T]]) -> Callable[..., ObjectJob[T]]:
    """`prepare` for a queued call, whose caller may change the object's arrays before the job runs."""

    @functools.wraps(prepare)
    def prepare_and_detach(*args: Any, **kwargs: Any) -> ObjectJob[T]:
        prepared = prepare(*args, **kwargs)
        prepared.messages = [message.joined() for message in prepared.messages]
        return prepared

    return prepare_and_detach


def broadcast_object(
    place: Place, /, obj: Any, *, root: int = 0, timeout: float | None = None, label: str | None = None
) -> ObjectJob[Any]:
    """Gives the root's `obj`."""
    root, timeout_s = checked_rank(root, "root", place.size), checked_timeout(timeout)
    preamble = make_preamble(Op.BROADCAST, "broadcast_object", label, root)
    if place.rank == root:
        return ObjectJob(place, preamble, [packed(pickled(obj, "obj"))], timeout_s, lambda _: obj)
    return ObjectJob(place, preamble, [], timeout_s, lambda received: _load_or_raise_cause(received[0], root))


def all_gather_object(
    place: Place, /, obj: Any, *, timeout: float | None = None, label: str | None = None
) -> ObjectJob[list[Any]]:
    """Gives a list of every rank's `obj`."""

    def load_all(received: list[Array]) -> list[Any]:
        return [_load_or_raise_cause(each, sender) for sender, each in enumerate(received)]

    preamble = make_preamble(Op.ALL_GATHER, "all_gather_object", label)
    return ObjectJob(place, preamble, [packed(pickled(obj, "obj"))], checked_timeout(timeout), load_all)


def gather_object(
    place: Place, /, obj: Any, *, root: int = 0, timeout: float | None = None, label: str | None = None
) -> ObjectJob[Any]:
    """As `all_gather_object`, but only `root` gets the list. Other ranks get None."""
    root, timeout_s = checked_rank(root, "root", place.size), checked_timeout(timeout)
    preamble = make_preamble(Op.GATHER, "gather_object", label, root)
    return ObjectJob(
        place, preamble, [packed(pickled(obj, "obj"))], timeout_s, lambda received: _load_all(received) or None
    )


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
    preamble = make_preamble(Op.SCATTER, "scatter_object", label, root)
    messages = _messages_of(objs, place) if place.rank == root else []
    return ObjectJob(place, preamble, messages, timeout_s, lambda received: unpacked(received[0], root))


def all_to_all_object(
    place: Place, /, objs: Sequence[Any], *, timeout: float | None = None, label: str | None = None
) -> ObjectJob[list[Any]]:
    """Sends `objs[r]` to rank `r`, and gives a list of what each rank sent here."""
    preamble = make_preamble(Op.ALL_TO_ALL, "all_to_all_object", label)
    return ObjectJob(place, preamble, _messages_of(objs, place), checked_timeout(timeout), _load_all)


def _messages_of(objs: Any, place: Place) -> list[Message]:
    return [packed(pickled(obj, f"objs[{index}]")) for index, obj in enumerate(one_for_each(objs, "objs", place))]


def _load_all(received: list[Array]) -> list[Any]:
    return [unpacked(each, sender) for sender, each in enumerate(received)]


def _load_or_raise_cause(message: Array, sender: int) -> Any:
    """As `unpacked`, but it raises what pickle raised, which callers of the older collectives may be catching."""
    try:
        return unpacked(message, sender)
    except InvalidArgumentError as error:
        cause, explanation = error.__cause__ or error, str(error)
    cause.add_note(explanation)
    raise cause
