"""Sends and receives. Each function checks its arguments, and returns a `Batch` of transfers for the mailbox to run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from hcomm._ops.arrays import as_array, as_bytes, as_output, checked_integer, checked_rank
from hcomm._ops.jobs import Place
from hcomm._ops.outputs import BufferedPart, run_all, store, whole_output
from hcomm_proto.collective.parts import NO_MATCH, OBJECT_DTYPE, Action, Transfer
from hcomm_proto.config.settings import checked_timeout
from hcomm_proto.dtypes import BYTE, Array, DType, dtype_name, find_dtype
from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.limits import TAG_MAX

T = TypeVar("T")

NO_DATA: Array = np.empty(0, BYTE)


@dataclass(frozen=True, eq=False)
class Send:
    """One send in a call of `batch_send_recv`. Its fields are checked by that call.

    Attributes:
        x: The array to send. It must not change until the batch has ended.
        dst: The rank to send it to.
        tag: A signed 64-bit number. Only a receive with the same tag matches.
    """

    x: Any
    dst: int
    tag: int = 0


@dataclass(frozen=True, eq=False)
class Recv:
    """One receive in a call of `batch_send_recv`. Its fields are checked by that call.

    Attributes:
        out: The writable array to fill. It must have the dtype and the number of elements that are sent.
        src: The rank to receive from, or `None` for any rank.
        tag: A signed 64-bit number. Only a send with the same tag matches. None takes any tag.
    """

    out: Any
    src: int | None = None
    tag: int | None = 0


class Envelope(NamedTuple):
    """What `probe` tells of a message.

    Attributes:
        src: The sender's rank.
        tag: The tag that it was sent with.
        dtype: The type of its elements, or `object` if it is from `send_object`. It is None for a dtype whose name is
            longer than 16 characters, as those of structured dtypes are.
        count: The number of its elements. That is 1 for an object, and the number of bytes if `dtype` is None.
    """

    src: int
    tag: int
    dtype: DType | None
    count: int  # type: ignore[assignment]


class Batch(NamedTuple, Generic[T]):
    """The transfers of one call. Once they have all ended, `result()` returns what the user gets, or raises.

    `cancellable` is the call's only transfer, if that waits for a match and may be withdrawn meanwhile.
    """

    transfers: list[Transfer]
    result: Callable[[], T]
    cancellable: Transfer | None = None


def send(place: Place, /, x: Any, dst: int, *, tag: int = 0, timeout: float | None = None) -> Batch[None]:
    """Sends `x` to rank `dst`. It may wait for the matching `recv`."""
    transfer = _sending(place, x, dst, tag, checked_timeout(timeout))

    def result() -> None:
        transfer.outcome.result()

    return Batch([transfer], result)


def recv(
    place: Place, /, out: Any, src: int | None = None, *, tag: int | None = 0, timeout: float | None = None
) -> Batch[int]:
    """Fills `out` with the next message from `src` (None for any rank) that has `tag`. Gives the sender's rank."""
    transfer = _receiving(place, out, src, tag, checked_timeout(timeout))
    return Batch([transfer], partial(_finish, transfer), transfer)


def probe(
    place: Place, /, src: int | None = None, *, tag: int | None = 0, wait: bool = True, timeout: float | None = None
) -> Batch[Envelope | None]:
    """Describes the message that a receive with these arguments would get, and leaves it where it is."""
    peer, wanted_tag = checked_source(place, src, tag)
    action = Action.PROBE if wait else Action.POLL
    transfer = Transfer(False, peer, wanted_tag, "", 0, NO_DATA, checked_timeout(timeout), action=action)
    return Batch([transfer], partial(_envelope, transfer), transfer if wait else None)


def cancelling(receive: Transfer) -> Transfer:
    """The transfer that withdraws `receive`. Its outcome is `NO_MATCH` if it comes too late."""
    return Transfer(False, None, 0, "", 0, NO_DATA, None, action=Action.CANCEL, target=receive)


def batch_send_recv(
    place: Place, /, ops: Iterable[Send | Recv], *, timeout: float | None = None
) -> Batch[list[int | None]]:
    """Runs sends and receives together. Gives the sender's rank for each `Recv`, and None for each `Send`."""
    timeout_s, transfers = checked_timeout(timeout), []
    for op in ops if isinstance(ops, Iterable) else [None]:
        if isinstance(op, Send):
            transfers.append(_sending(place, op.x, op.dst, op.tag, timeout_s))
        elif isinstance(op, Recv):
            transfers.append(_receiving(place, op.out, op.src, op.tag, timeout_s))
        else:
            raise InvalidArgumentError(f"batch_send_recv takes a list of hcomm.Send and hcomm.Recv, not {ops!r:.200}")

    buffered = [transfer for transfer in transfers if type(transfer.part) is BufferedPart]

    def result() -> list[int | None]:
        # One that failed must not keep the others' data from their arrays.
        run_all(partial(store, transfer.part) for transfer in buffered if not transfer.outcome.exception())
        peers = [transfer.outcome.result() for transfer in transfers]
        return [None if transfer.sending else peer for transfer, peer in zip(transfers, peers, strict=True)]

    return Batch(transfers, result)


def _sending(place: Place, x: Any, dst: Any, tag: Any, timeout_s: float | None) -> Transfer:
    array = as_array(x, "x")
    dtype, part = as_bytes(array)
    return Transfer(True, checked_rank(dst, "dst", place.size), checked_tag(tag), dtype, array.nbytes, part, timeout_s)


def _receiving(place: Place, out: Any, src: Any, tag: Any, timeout_s: float | None) -> Transfer:
    array = as_output(out, "out")
    dtype, part = dtype_name(array.dtype), whole_output(array, BYTE)
    return Transfer(False, *checked_source(place, src, tag), dtype, array.nbytes, part, timeout_s)


def _finish(receive: Transfer) -> int:
    sender = receive.outcome.result()
    store(receive.part)
    return sender


def _envelope(found: Transfer) -> Envelope | None:
    if (sender := found.outcome.result()) == NO_MATCH:
        return None
    assert found.tag is not None
    if found.dtype == OBJECT_DTYPE:
        return Envelope(sender, found.tag, np.dtype(object), 1)
    try:
        dtype = find_dtype(found.dtype)
    except (TypeError, ValueError, SyntaxError):  # A header has room for only a digest of a long name.
        return Envelope(sender, found.tag, None, found.size_bytes)
    return Envelope(sender, found.tag, dtype, found.size_bytes // max(dtype.itemsize, 1))


def checked_source(place: Place, src: Any, tag: Any) -> tuple[int | None, int | None]:
    """The rank and the tag that a receive asks for. None is any."""
    return None if src is None else checked_rank(src, "src", place.size), None if tag is None else checked_tag(tag)


def checked_tag(value: Any) -> int:
    tag = checked_integer(value, "tag")
    if abs(tag) > TAG_MAX:
        raise InvalidArgumentError(f"tag={tag} must be from {-TAG_MAX} to {TAG_MAX}")
    return tag
