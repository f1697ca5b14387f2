"""Streams: the operations, in the background."""

from hcomm._ops.jobs import Place
from hcomm._streams.queue import CallQueue
from hcomm._streams.queued_operations import QueuedOperations
from hcomm._streams.work import Work, future_of
from hcomm_proto.config.settings import checked_timeout
from hcomm_proto.errors import InvalidArgumentError


class Event(Work[None]):
    """From `Stream.record`. It carries the error of whatever it was recorded after."""


class Stream(QueuedOperations):
    """From `Communicator.stream`. Collectives match across ranks by the stream's name and their order within it."""

    def __init__(self, name: str, place: Place, queue: CallQueue) -> None:
        super().__init__(place, queue)
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    def synchronize(self) -> None:
        """Waits for all that was queued here, and raises the first error among it."""
        self._queue.synchronize()

    def record(self) -> Event:
        """An event that happens once all that was queued here before has ended."""
        return Event(self._queue.record())

    def wait(self, event: Event, *, timeout: float | None = None) -> Work[None]:
        """Holds back what is queued here afterwards until `event`, of any stream or communicator, has happened."""
        if not isinstance(event, Event):
            raise InvalidArgumentError(f"event must come from a stream's `record`, not be {event!r:.100}")
        self._queue.check_room()
        return Work(self._queue.wait(future_of(event), checked_timeout(timeout)))

    def __repr__(self) -> str:
        return f"<hcomm.Stream {self._name!r}>"


def queue_of(stream: Stream) -> CallQueue:
    """The queue behind a stream, for the rest of hcomm."""
    return stream._queue  # noqa: SLF001
