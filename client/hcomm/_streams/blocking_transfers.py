"""The sends and receives that return when they are done. `blocking_operations` says how they are declared."""

# mypy: disable-error-code="empty-body"

from collections.abc import Iterable
from typing import Any

from hcomm._ops import transfers
from hcomm._ops.jobs import Place
from hcomm._ops.transfers import Recv, Send
from hcomm._streams.forms import blocking_batch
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
    def recv(self, /, out: Any, src: int | None = None, *, tag: int = 0, timeout: float | None = None) -> int:
        """Receives the next message that has `tag` into `out`.

        A receive that times out unmatched does not break the communicator.

        Args:
            out: The array to fill. It needs the dtype and the number of elements that were sent.
            src: The rank to receive from, or None for any.
            tag: The number that the send gave.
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
