"""The sends and receives that return when they are done. `blocking_operations` says how they are declared."""

# mypy: disable-error-code="empty-body"

from collections.abc import Iterable
from typing import Any

from hcomm._ops import object_transfers, transfers
from hcomm._ops.jobs import Place
from hcomm._ops.object_transfers import Received
from hcomm._ops.transfers import Envelope, Recv, Send
from hcomm._streams.forms import blocking_batch, blocking_object, blocking_probe
from hcomm._streams.queue import CallQueue


class BlockingTransfers:
    """A base of `BlockingOperations`, which sets these attributes."""

    _place: Place
    _queue: CallQueue

    @blocking_batch(transfers.send)
    def send(self, /, x: Any, dst: int, *, tag: int = 0, timeout: float | None = None) -> None:
        """Sends `x` to one rank, and returns when `x` may be reused.

        A small send usually returns before its receive, and a large one waits for it. Messages are matched by peer and
        tag, and in order within a tag. They do not wait behind collectives.

        Args:
            x: The array to send.
            dst: The rank to send to, which may be this one.
            tag: A number that the receive must give too.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Raises:
            InvalidArgumentError: An argument is wrong, such as a rank that is out of range.
            CommTimeoutError: No match came in time.
            PeerLostError: The peer has died, aborted or left.
        """

    @blocking_batch(transfers.recv)
    def recv(self, /, out: Any, src: int | None = None, *, tag: int | None = 0, timeout: float | None = None) -> int:
        """Receives the next message that has `tag` into `out`.

        A receive that times out unmatched does not break the communicator.

        Args:
            out: The array to fill. It needs the dtype and the number of elements that were sent.
            src: The rank to receive from, or None for any.
            tag: The number that the send gave, or None for any.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Returns:
            The sender's rank.

        Raises:
            InvalidArgumentError: An argument is wrong, such as a rank that is out of range.
            CommTimeoutError: No match came in time.
            PeerLostError: The peer has died, aborted or left.
            MismatchError: A message has another dtype or number of elements than its receive.
        """

    @blocking_batch(transfers.batch_send_recv)
    def batch_send_recv(self, /, ops: Iterable[Send | Recv], *, timeout: float | None = None) -> list[int | None]:
        """Runs several sends and receives together.

        Use it where separate calls could deadlock, as when every rank of a ring sends before it receives.

        Args:
            ops: The `Send` and `Recv` operations.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Returns:
            A list with the sender's rank for each `Recv`, and None for each `Send`.

        Raises:
            InvalidArgumentError: An argument is wrong, such as a rank that is out of range.
            CommTimeoutError: No match came in time.
            PeerLostError: The peer has died, aborted or left.
            MismatchError: A message has another dtype or number of elements than its receive.
        """

    @blocking_object(object_transfers.send_object)
    def send_object(self, /, obj: Any, dst: int, *, tag: int = 0, timeout: float | None = None) -> None:
        """Sends a Python object of any size to one rank, which takes it with `recv_object`.

        It is one message, matched and ordered as those of `send` are. Large contiguous arrays within it are sent from
        where they lie, and are not copied into the pickle.

        Args:
            obj: Anything that `pickle` takes. Its arrays must not change until the call is done.
            dst: The rank to send to, which may be this one.
            tag: A number that the receive must give too.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Raises:
            InvalidArgumentError: `obj` cannot be pickled, or another argument is wrong. Nothing has been sent.
            CommTimeoutError: No match came in time.
            PeerLostError: The peer has died, aborted or left.
        """

    @blocking_object(object_transfers.recv_object)
    def recv_object(self, /, src: int | None = None, *, tag: int | None = 0, timeout: float | None = None) -> Received:
        """Receives the next message that has `tag`, which must be from `send_object`.

        It unpickles, so the sender can run code here. A receive that times out unmatched does not break the
        communicator, and nor does an object that cannot be unpickled.

        Args:
            src: The rank to receive from, or None for any.
            tag: The number that the send gave, or None for any.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Returns:
            The object, with its sender and its tag.

        Raises:
            InvalidArgumentError: An argument is wrong, or the object cannot be unpickled and is dropped.
            CommTimeoutError: No match came in time.
            PeerLostError: The peer has died, aborted or left.
            MismatchError: The message is an array from `send`.
            ResourceError: The object does not fit in memory, and is dropped.
        """

    @blocking_probe(transfers.probe)
    def probe(
        self, /, src: int | None = None, *, tag: int | None = 0, wait: bool = True, timeout: float | None = None
    ) -> Envelope | None:
        """Describes the message that a receive with this `src` and `tag` would get, and leaves it where it is.

        It does not see a message that a posted receive has matched. Another thread may receive the message first.

        Args:
            src: The rank to receive from, or None for any.
            tag: The number that the send gave, or None for any.
            wait: Whether to wait for a message if none has come.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Returns:
            The message's sender, tag, dtype and number of elements. None if there is none and `wait` is false.

        Raises:
            InvalidArgumentError: An argument is wrong, such as a rank that is out of range.
            CommTimeoutError: No match came in time.
            PeerLostError: The peer has died, aborted or left.
        """
