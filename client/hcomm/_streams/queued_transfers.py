"""The sends and receives that return a `Work` at once. `queued_operations` says how they are declared."""

# mypy: disable-error-code="empty-body"

from collections.abc import Iterable
from typing import Any

from hcomm._ops import transfers
from hcomm._ops.jobs import Place
from hcomm._ops.transfers import Recv, Send
from hcomm._streams.forms import queued_batch
from hcomm._streams.queue import CallQueue
from hcomm._streams.work import Work


class QueuedTransfers:
    """A base of `QueuedOperations`, which sets these attributes."""

    _place: Place
    _queue: CallQueue

    @queued_batch(transfers.send)
    def send(self, /, x: Any, dst: int, *, tag: int = 0, timeout: float | None = None) -> Work[None]:
        """Queues `Communicator.send`, and returns at once.

        Sends `x` to one rank.

        Args:
            x: The array to send.
            dst: The rank to send to, which may be this one.
            tag: A number that the receive must give too.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Returns:
            A `Work`. Its result: None.
        """

    @queued_batch(transfers.recv)
    def recv(self, /, out: Any, src: int | None = None, *, tag: int = 0, timeout: float | None = None) -> Work[int]:
        """Queues `Communicator.recv`, and returns at once.

        Receives the next message that has `tag` into `out`.

        Args:
            out: The array to fill. It needs the dtype and the number of elements that were sent.
            src: The rank to receive from, or None for any.
            tag: The number that the send gave.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Returns:
            A `Work`. Its result: the sender's rank.
        """

    @queued_batch(transfers.batch_send_recv)
    def batch_send_recv(self, /, ops: Iterable[Send | Recv], *, timeout: float | None = None) -> Work[list[int | None]]:
        """Queues `Communicator.batch_send_recv`, and returns at once.

        Runs several sends and receives together.

        Args:
            ops: The `Send` and `Recv` operations.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Returns:
            A `Work`. Its result: a list with the sender's rank for each `Recv`, and None for each `Send`.
        """
