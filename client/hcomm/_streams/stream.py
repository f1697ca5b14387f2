"""`Stream` and `Event`. A stream's operations are inherited from `queued_operations`."""

from hcomm._ops.jobs import Place
from hcomm._streams.queue import CallQueue
from hcomm._streams.queued_operations import QueuedOperations
from hcomm._streams.work import Work, future_of
from hcomm_proto.config.settings import checked_timeout
from hcomm_proto.errors import InvalidArgumentError


class Event(Work[None]):
    """A point in a stream's order, from `Stream.record`, for which any stream can wait.

    It is a `Work` that ends when all that was queued before it has, and carries the first error among that.
    """


class Stream(QueuedOperations):
    """An ordered queue of operations that run in the background. Get one from `Communicator.stream`.

    Each operation checks its arguments, raises at once if they are wrong, and otherwise returns a `Work`. Collectives
    match across ranks by the stream's name and their order within it. Streams do not wait for each other. Calls are
    thread-safe, but give each thread its own stream, so that the order is the same on every rank.
    """

    def __init__(self, name: str, place: Place, queue: CallQueue) -> None:
        super().__init__(place, queue)
        self._name = name

    @property
    def name(self) -> str:
        """The name by which the stream is matched across ranks."""
        return self._name

    def synchronize(self) -> None:
        """Waits for all that was queued on this stream.

        Raises:
            HcommError: The first error since the last `synchronize`, even if its `Work` was dropped.
        """
        self._queue.synchronize()

    def record(self) -> Event:
        """Marks the present end of this stream's queue.

        Returns:
            An event that happens when all that was queued before has ended. It carries the first error since the last
            `synchronize`.

        Raises:
            ClosedError: The communicator is closed.
        """
        return Event(self._queue.record())

    def wait(self, event: Event, *, timeout: float | None = None) -> Work[None]:
        """Holds back what is queued here afterwards, sends and receives too, until an event has happened.

        If the event carries an error or does not come in time, the wait fails, and so does everything queued after it
        until `synchronize`.

        Args:
            event: From `record`, on any stream of any communicator.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.

        Returns:
            A `Work` that ends when the wait does.

        Raises:
            InvalidArgumentError: `event` is not an `Event`.
        """
        if not isinstance(event, Event):
            raise InvalidArgumentError(f"event must come from a stream's `record`, not be {event!r:.100}")
        self._queue.check_room()
        return Work(self._queue.wait(future_of(event), checked_timeout(timeout)))

    def __repr__(self) -> str:
        return f"<hcomm.Stream {self._name!r}>"


def queue_of(stream: Stream) -> CallQueue:
    """The queue behind a stream, for the rest of hcomm."""
    return stream._queue  # noqa: SLF001
