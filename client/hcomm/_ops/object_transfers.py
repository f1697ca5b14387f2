"""The send and the receive of an object. It is one message, so it is matched, ordered and withdrawn as an array is."""

from typing import Any, NamedTuple

import numpy as np

from hcomm._ops.arrays import checked_rank
from hcomm._ops.jobs import Place
from hcomm._ops.object_messages import packed, unpacked
from hcomm._ops.pickling import pickled
from hcomm._ops.transfers import NO_DATA, Batch, checked_source, checked_tag
from hcomm_proto.collective.parts import OBJECT_DTYPE, Transfer
from hcomm_proto.config.settings import checked_timeout
from hcomm_proto.errors import ResourceError
from hcomm_proto.limits import EAGER_BYTES_MAX
from hcomm_proto.resources import resource_error, shortage_behind


class Received(NamedTuple):
    """What `recv_object` gives.

    Attributes:
        value: The object.
        src: The sender's rank.
        tag: The tag that it was sent with.
    """

    value: Any
    src: int
    tag: int


def send_object(place: Place, /, obj: Any, dst: int, *, tag: int = 0, timeout: float | None = None) -> Batch[None]:
    """Sends `obj` to rank `dst`. It may wait for the matching `recv_object`."""
    peer, tag, timeout_s = checked_rank(dst, "dst", place.size), checked_tag(tag), checked_timeout(timeout)
    return send_pickled(pickled(obj, "obj"), peer, tag, timeout_s)


def send_pickled(parts: bytes | list[bytes | memoryview], peer: int, tag: int, timeout_s: float | None) -> Batch[None]:
    """The rest of `send_object`, once its arguments are checked and its object is pickled."""
    message = packed(parts)
    part, size_bytes = message if message.size_bytes > EAGER_BYTES_MAX else message.joined()
    transfer = Transfer(True, peer, tag, OBJECT_DTYPE, size_bytes, part, timeout_s)

    def result() -> None:
        transfer.outcome.result()

    return Batch([transfer], result)


def recv_object(
    place: Place, /, src: int | None = None, *, tag: int | None = 0, timeout: float | None = None
) -> Batch[Received]:
    """Receives the next object from `src` (None for any rank) that has `tag` (None for any)."""
    peer, wanted_tag = checked_source(place, src, tag)
    transfer = Transfer(False, peer, wanted_tag, OBJECT_DTYPE, 0, NO_DATA, checked_timeout(timeout), is_any_size=True)

    def result() -> Received:
        sender, message = transfer.outcome.result(), transfer.part
        assert isinstance(message, np.ndarray) and transfer.tag is not None
        if len(message) != transfer.size_bytes:
            raise dropped_error(place, sender, transfer.size_bytes)
        value = unpacked(message, sender)
        transfer.part = NO_DATA  # A `Work` keeps the transfer, but need not keep the pickle.
        return Received(value, sender, transfer.tag)

    return Batch([transfer], result, transfer)


def dropped_error(place: Place, sender: int, size_bytes: int) -> ResourceError:
    """The error for an object that the mailbox has read and dropped, since there was no memory for it."""
    loss = f"dropped an object of {size_bytes} bytes from rank {sender}, having {shortage_behind(MemoryError())}"
    return resource_error(loss, place.rank)
