"""Sends and receives. Each function checks its arguments, and returns a `Batch` of transfers for the mailbox to run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from hcomm._ops.arrays import as_array, as_bytes, as_output, checked_integer, checked_rank
from hcomm._ops.jobs import Place
from hcomm._ops.outputs import BufferedPart, run_all, store, whole_output
from hcomm_proto.collective.parts import Transfer
from hcomm_proto.config.settings import checked_timeout
from hcomm_proto.dtypes import BYTE, dtype_name
from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.limits import TAG_MAX

T = TypeVar("T")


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
        tag: A signed 64-bit number. Only a send with the same tag matches.
    """

    out: Any
    src: int | None = None
    tag: int = 0


class Batch(NamedTuple, Generic[T]):
    """The transfers of one call. Once they have all ended, `result()` returns what the user gets, or raises."""

    transfers: list[Transfer]
    result: Callable[[], T]


def send(place: Place, /, x: Any, dst: int, *, tag: int = 0, timeout: float | None = None) -> Batch[None]:
    """Sends `x` to rank `dst`. It may wait for the matching `recv`."""
    transfer = _sending(place, x, dst, tag, checked_timeout(timeout))

    def result() -> None:
        transfer.outcome.result()

    return Batch([transfer], result)


def recv(
    place: Place, /, out: Any, src: int | None = None, *, tag: int = 0, timeout: float | None = None
) -> Batch[int]:
    """Fills `out` with the next message from `src` (None for any rank) that has `tag`. Gives the sender's rank."""
    transfer = _receiving(place, out, src, tag, checked_timeout(timeout))
    return Batch([transfer], partial(_finish, transfer))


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
    return Transfer(True, checked_rank(dst, "dst", place.size), _checked_tag(tag), dtype, array.nbytes, part, timeout_s)


def _receiving(place: Place, out: Any, src: Any, tag: Any, timeout_s: float | None) -> Transfer:
    array = as_output(out, "out")
    dtype, part = dtype_name(array.dtype), whole_output(array, BYTE)
    peer = None if src is None else checked_rank(src, "src", place.size)
    return Transfer(False, peer, _checked_tag(tag), dtype, array.nbytes, part, timeout_s)


def _finish(receive: Transfer) -> int:
    sender = receive.outcome.result()
    store(receive.part)
    return sender


def _checked_tag(value: Any) -> int:
    tag = checked_integer(value, "tag")
    if abs(tag) > TAG_MAX:
        raise InvalidArgumentError(f"tag={tag} must fit in 64 bits, signed")
    return tag
