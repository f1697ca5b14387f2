"""The sends and receives that return a `Work` at once. `queued_operations` says how they are declared."""

# mypy: disable-error-code="empty-body"

from collections.abc import Iterable
from typing import Any

from hcomm._ops import object_transfers, transfers
from hcomm._ops.jobs import Place
from hcomm._ops.object_transfers import Received
from hcomm._ops.transfers import Envelope, Recv, Send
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
    def recv(
        self, /, out: Any, src: int | None = None, *, tag: int | None = 0, timeout: float | None = None
    ) -> Work[int]:
        """Queues `Communicator.recv`, and returns at once.

        Receives the next message that has `tag` into `out`.

        Args:
            out: The array to fill. It needs the dtype and the number of elements that were sent.
            src: The rank to receive from, or None for any.
            tag: The number that the send gave, or None for any.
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

    @queued_batch(object_transfers.send_object)
    def send_object(self, /, obj: Any, dst: int, *, tag: int = 0, timeout: float | None = None) -> Work[None]:
        """Queues `Communicator.send_object`, and returns once `obj` is pickled.

        Sends a Python object to one rank.

        Args:
            obj: Anything that `pickle` takes. Its arrays must not change until the call is done.
            dst: The rank to send to, which may be this one.
            tag: A number that the receive must give too.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Returns:
            A `Work`. Its result: None.
        """

    @queued_batch(object_transfers.recv_object)
    def recv_object(
        self, /, src: int | None = None, *, tag: int | None = 0, timeout: float | None = None
    ) -> Work[Received]:
        """Queues `Communicator.recv_object`, and returns at once.

        Receives the next object that has `tag`. Cancelling the `await` withdraws the receive. If it has been matched
        already, the `await` gives the object, and the task is cancelled at its next one.

        Args:
            src: The rank to receive from, or None for any.
            tag: The number that the send gave, or None for any.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Returns:
            A `Work`. Its result: the object, with its sender and its tag.
        """

    @queued_batch(transfers.probe)
    def probe(
        self, /, src: int | None = None, *, tag: int | None = 0, wait: bool = True, timeout: float | None = None
    ) -> Work[Envelope | None]:
        """Queues `Communicator.probe`, and returns at once.

        Describes the next message that has `tag`, and leaves it where it is. Cancelling the `await` withdraws it.

        Args:
            src: The rank to receive from, or None for any.
            tag: The number that the send gave, or None for any.
            wait: Whether to wait for a message if none has come.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Returns:
            A `Work`. Its result: the message's `Envelope`, or None if there is none and `wait` is false.
        """
