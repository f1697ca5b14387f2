"""Streams: the operations, in the background."""

from hcomm import _collectives, _transfers, _uneven
from hcomm._forms import queued, queued_batch
from hcomm._jobs import Place
from hcomm._queue import CallQueue
from hcomm._work import Work
from hcomm_proto.config.settings import checked_timeout
from hcomm_proto.errors import InvalidArgumentError


class Event(Work[None]):
    """From `Stream.record`. It carries the error of whatever it was recorded after."""


class QueuedOperations:
    """Each method checks its arguments, queues the call, and gives a `Work` at once."""

    def __init__(self, place: Place, queue: CallQueue) -> None:
        self._place = place
        self._queue = queue

    all_reduce = queued(_collectives.all_reduce)
    reduce = queued(_collectives.reduce)
    broadcast = queued(_collectives.broadcast)
    all_gather = queued(_collectives.all_gather)
    gather = queued(_collectives.gather)
    scatter = queued(_collectives.scatter)
    reduce_scatter = queued(_collectives.reduce_scatter)
    all_to_all = queued(_collectives.all_to_all)
    barrier = queued(_collectives.barrier)
    all_gather_v = queued(_uneven.all_gather_v)
    all_to_all_v = queued(_uneven.all_to_all_v)
    reduce_scatter_v = queued(_uneven.reduce_scatter_v)
    broadcast_object = queued(_uneven.broadcast_object)
    all_gather_object = queued(_uneven.all_gather_object)
    send = queued_batch(_transfers.send)
    recv = queued_batch(_transfers.recv)
    batch_send_recv = queued_batch(_transfers.batch_send_recv)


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
        return Work(self._queue.wait(event._future, checked_timeout(timeout)))

    def __repr__(self) -> str:
        return f"<hcomm.Stream {self._name!r}>"
